import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

import kit
from kit.config import Config
from kit.rollout import State
from kit.train.experience import Experience, Group, Scored
from kit.train.exploration import rescore, retry
from kit.types import Episode, Problem, Query, Reply, Retry, Sampling, Scripted, Step, Turn

PROBLEM = Problem("train", 0, 0)


def member(reward, solved=False, text=""):
    return Scored(Episode(PROBLEM, (Turn([], Reply(text), Step()),)), reward, {}, solved)


def group(*members):
    return Group(State(PROBLEM), members)


def said(words):
    """Each word is a reply, and those in capitals succeed."""
    return group(*(member(float(w.isupper()), w.isupper(), w) for w in words.split()))


def words_of(group):
    return " ".join(m.episode.turns[0].reply.text for m in group.members)


def rewards_of(group):
    return [m.reward for m in group.members]


def test_a_rare_success_weighs_as_much_as_common_ones():
    for wins in (1, 2, 7):
        (changed,) = rescore([group(*[member(0.5, True)] * wins, *[member(0)] * (8 - wins))])
        assert sum(rewards_of(changed)) == pytest.approx(4)


def test_costs_are_forgiven_and_partial_credit_is_kept():
    mixed = group(member(1, True), member(0.3), member(-5), member(0), member(None))
    costly = group(member(-0.1), member(-3))
    first, second = rescore([mixed, costly])
    assert rewards_of(first) == pytest.approx([3.7, 0.3, 0, 0, None])
    assert rewards_of(second) == [-0.1, -0.1]


def test_a_step_with_no_success_keeps_its_shaped_rewards():
    groups = [group(member(-0.1), member(-3)), group(member(0.2), member(-1))]
    assert rescore(groups) == groups


def test_rescoring_never_reverses_the_order_of_two_rewards():
    rng = random.Random(0)
    for _ in range(300):
        before = group(*(member(rng.randint(-4, 4) / 2, rng.random() < 0.3) for _ in range(6)))
        after, _ = rescore([before, said("WIN")])
        ordered = sorted(zip(rewards_of(before), rewards_of(after), strict=True))
        for (low, new_low), (high, new_high) in itertools.pairwise(ordered):
            assert new_low == new_high if low == high else new_low <= new_high


def test_only_a_stuck_group_is_retried_and_only_successes_replace_its_repeats():
    asked = []

    def play(states, again):
        asked.append((len(states), [reply.text for reply in again.failed], again.openings))
        return [said("c X d e"), said("f Y Z g")]

    groups = retry([said("a a a WIN"), said("a b a b"), said("d e f g")], play, [7])
    assert [*map(words_of, groups)] == ["a a a WIN", "a b X Y", "d e f g"]
    assert asked == [(2, ["a", "b"], (7,))]


@pytest.mark.parametrize("with_openings", [False, True])
def test_a_retry_samples_the_untried_replies_in_their_own_proportions(policy, with_openings):
    query = Query([{"role": "user", "content": "hi"}], seed=1)
    (first,) = policy.sample([query], 400, Sampling(2, 0.03))
    ranked = sorted(set(first), key=lambda reply: -reply.log_prob)
    failed, others = tuple(ranked[:2]), ranked[2:5]
    left = 1 - sum(math.exp(reply.log_prob) for reply in failed)
    assert left < 0.8 and others
    lost = min(set(range(50, 99)) - {reply.ids[0] for reply in first})
    openings, share = ((lost, failed[0].ids[0]), 0.5) if with_openings else ((), 0)

    (second,) = policy.sample([query], 1000, Sampling(2, 0.03, retry=Retry(failed, openings)))
    counts = Counter(second)
    assert not set(failed) & set(counts)
    assert sum(reply.ids[0] == lost for reply in second) / 1000 == pytest.approx(share, abs=0.04)
    for reply in others:
        wanted = (1 - share) * math.exp(reply.log_prob) / left
        assert counts[reply] / 1000 == pytest.approx(wanted, abs=0.04)


class NeverRight(kit.Task):
    max_turns = max_new_tokens = 1

    def start(self, problem):
        return self

    def prompt(self):
        return "hi"

    def step(self, reply):
        return Step(-len(reply), done=True)


@pytest.mark.parametrize(
    ("setting", "attribute", "retried"), [("on", 1, 2), ("off", 1, 0), ("on", 0, 0)]
)
def test_a_run_records_whether_it_explored(policy, tmp_path, setting, attribute, retried):
    task = NeverRight()
    task.exploration = attribute
    shape = {"steps": 1, "groups": 2, "group_size": 16, "temperature": 0.01}
    run = kit.Run(tmp_path, schedule="smoke", exploration=setting, **shape)
    kit.grpo(policy, task, run)
    (row,) = run.metrics()
    assert (row["groups/retried"], row["completions/count"]) == (retried, 32 * (1 + retried))
    assert kit.Run(tmp_path).record.config.exploration == ("on" if retried else "off")


@pytest.mark.parametrize(
    ("weight", "pay", "solved"), [(1, -1, False), (1, 0.5, True), (0.1, -1, True)]
)
def test_the_right_answer_is_no_success_if_the_users_reward_dislikes_it(weight, pay, solved):
    task = kit.load_task("lookup")
    own = [replace(reward, weight=0.5) for reward in task.rewards]
    experience = Experience(
        task, [*own, kit.Reward(lambda completion: pay, weight)], Config(group_size=2)
    )
    states, expert = experience.draw_states(1), Scripted(lambda env, _: env.problem.data["answer"])
    (group,) = experience.reward(states, experience.sample(expert, states, (1, 0)))
    assert group.success == solved
