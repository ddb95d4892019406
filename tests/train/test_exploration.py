import itertools
import math
import random
from collections import Counter

import pytest
import torch

import kit
from kit.config import Config
from kit.model.untried import untried
from kit.rollout import State
from kit.runs.stopping import optimism, reason_to_stop
from kit.train.experience import Group, Scored
from kit.train.exploration import Search, optimistic
from kit.train.standardize import standardized
from kit.types import Episode, Problem, Query, Reply, Retry, Sampling, Step, Turn

PROBLEM = Problem("train", 0, 0)


def member(reward, success=None, text="?"):
    reply = Reply(text, tuple(text.encode()))
    return Scored(Episode(PROBLEM, (Turn([], reply, Step()),)), reward, {}, success)


def group(*members):
    return Group(State(PROBLEM), members)


def said(words):
    """Each word is a reply, and those in capitals succeed."""
    return group(*(member(float(w.isupper()), w.isupper(), w) for w in words.split()))


def words_of(group):
    return " ".join(m.episode.turns[0].reply.text for m in group.members)


def paid(*rewards):
    return group(*map(member, rewards))


def rewards_of(group):
    return [m.reward for m in group.members]


def test_a_rare_best_reply_leads_by_as_much_as_common_ones_do_together():
    for wins in (1, 2, 7):
        rewards = rewards_of(optimistic(paid(*[0.5] * wins, *[0] * (8 - wins)), 1))
        assert wins * (rewards[0] - rewards[-1]) == pytest.approx(4)


@pytest.mark.parametrize("optimism", [0, 0.5, 1])
def test_a_gamble_is_favoured_only_if_it_pays_on_average(optimism):
    """Sum the push on the gamble over all groups of 8, from a policy that tosses a coin."""
    rng = random.Random(0)
    for _ in range(50):
        chance, win, loss, push = rng.random(), rng.uniform(0, 9), rng.uniform(-9, 0), 0
        for tries, (odds, pays) in itertools.product(
            range(1, 8), [(chance, win), (1 - chance, loss)]
        ):
            rewards = rewards_of(optimistic(paid(*[pays] * tries, *[0] * (8 - tries)), optimism))
            push += odds * math.comb(8, tries) * tries * (rewards[0] - sum(rewards) / 8)
        assert (push > 0) == (chance * win + (1 - chance) * loss > 0)


def test_a_reply_with_no_reward_stays_out():
    assert rewards_of(optimistic(paid(None, 0, 0, 3), 1)) == [None, -2, -2, 7]


def test_no_gap_between_rewards_shrinks_and_no_offset_or_unit_matters():
    rng = random.Random(0)
    for _ in range(300):
        before, strength = [rng.randint(-300, 9) // 8 for _ in range(6)], rng.random()
        after = rewards_of(optimistic(paid(*before), strength))
        ordered = sorted(zip(before, after, strict=True))
        for (low, new_low), (high, new_high) in itertools.pairwise(ordered):
            assert new_low == new_high if low == high else new_high - new_low >= high - low - 1e-9
        moved = rewards_of(optimistic(paid(*(10 * r + 50 for r in before)), strength))
        assert moved == pytest.approx([10 * r + 50 for r in after], abs=1e-9)
        assert rewards_of(optimistic(paid(*before), 0)) == before


def test_a_rounding_error_is_a_tie_and_is_not_scaled_up():
    (tied,) = standardized([noisy := paid(0.1 + 0.2, 0.3)], (), True)
    assert noisy.outcome == "tied" and rewards_of(tied) == [0, 0]


def test_only_a_stuck_group_is_retried_and_its_best_find_replaces_one_repeat():
    asked, replies = [], iter(["c d c d", "f X Y g", "h i"])

    def play(states, again):
        asked.append(("".join(reply.text for reply in again.failed), again.earlier))
        return [said(next(replies)) for _ in states]

    search = Search([[7, 8], [9], [7, 8]])
    groups = search.retry([said("a a a WIN"), said("a b a b"), said("d e f g")], play)
    assert [*map(words_of, groups)] == ["a a a WIN", "a b X b", "d e f g"]
    search.retry([said("a a")], play)  # one group allows one retry
    assert asked == [(failed, ((7, 8), (9,))) for failed in ("ab", "abcd", "a")]


def test_with_success_unknown_a_group_is_retried_unless_it_has_the_best_reward_yet():
    asked = []

    def play(states, again):
        asked.append(len(states))
        return [paid(-9, -8)] * len(states)

    search, groups = Search(), [paid(-5, -5), paid(-1, -1), paid(-1, -7)]
    search.note_rewards(groups)
    assert search.retry(groups, play) == groups and asked == [1, 1, 1]


def test_training_ends_on_the_true_reward_whatever_ends_it():
    rng = random.Random(0)
    for _ in range(300):
        steps, seconds = rng.randint(1, 80), rng.uniform(1, 20)
        config = Config(steps=steps, minutes=rng.choice([0, 1, 5]), patience=rng.randint(0, 3))
        rows, best = [{"stage": "sft", "step": 1, "step_time": rng.uniform(0, 20)}], 0
        for step in range(1, steps + 1):
            row = {"stage": "grpo", "step": step, "step_time": seconds, "groups/used": 6}
            row["optimism"] = optimism(config, None, rows, step)
            if step % 3 == 0:
                best = step if rng.random() < 0.4 else best
                row |= {"validation": 0.0, "best_step": best}
            rows.append(row)
            if reason_to_stop(config, None, rows):
                break
        assert rows[-1]["optimism"] == 0, (config.steps, config.minutes, config.patience, rows)


@pytest.mark.parametrize("with_earlier", [False, True])
def test_a_retry_samples_the_untried_replies_in_their_own_proportions(policy, with_earlier):
    query = Query([{"role": "user", "content": "hi"}], seed=1)
    (first,) = policy.sample([query], 400, Sampling(2, 0.03))
    ranked = sorted(set(first), key=lambda reply: -reply.log_prob)
    failed, others = tuple(ranked[:2]), ranked[2:5]
    left = 1 - sum(math.exp(reply.log_prob) for reply in failed)
    assert left < 0.8 and others
    lost = min(set(range(50, 99)) - {reply.ids[0] for reply in first})
    earlier, share = (((lost, 9), failed[0].ids), 0.75) if with_earlier else ((), 0)

    (second,) = policy.sample([query], 1000, Sampling(2, 0.03, retry=Retry(failed, earlier)))
    counts = Counter(second)
    assert not set(failed) & set(counts)
    assert sum(reply.ids[0] == lost for reply in second) / 1000 == pytest.approx(share, abs=0.04)
    for reply in others:
        wanted = (1 - share) * math.exp(reply.log_prob) / left
        assert counts[reply] / 1000 == pytest.approx(wanted, abs=0.04)


def test_an_earlier_reply_is_followed_unless_it_has_failed_on_this_prompt():
    failed = (Reply("", (0, 1), prompt_ids=(5,), log_prob=math.log(0.9)),)
    again = Retry(failed, ((0, 1), (0, 2), (0, 3), (3, 1)))

    def led_by_earlier(prompt, start):
        probs, rows = torch.tensor([[0.01, 0.94, 0.04, 0.01]]), [(prompt, start, 0.0)]
        extra = untried(probs, again, rows) - untried(probs, Retry(failed), rows)
        return (extra / extra.sum())[0].tolist()

    assert led_by_earlier((5,), ()) == pytest.approx([2 / 3, 0, 0, 1 / 3])
    assert led_by_earlier((6,), ()) == pytest.approx([3 / 4, 0, 0, 1 / 4])
    assert led_by_earlier((5,), (0,)) == pytest.approx([0, 0, 2 / 3, 1 / 3])


class NeverRight(kit.Task):
    max_turns = max_new_tokens = 1

    def start(self, problem):
        return self

    def prompt(self):
        return "hi"

    def step(self, reply):
        return Step(-len(reply), done=True, info={"solved": False})


@pytest.mark.parametrize(
    ("setting", "attribute", "retried"), [("on", 1, 2), ("off", 1, 0), ("on", 0, 0)]
)
def test_a_run_records_whether_it_explored(policy, tmp_path, setting, attribute, retried):
    task = NeverRight()
    task.exploration = attribute
    shape = {"steps": 2, "groups": 2, "group_size": 16, "temperature": 0.01}
    run = kit.Run(tmp_path, schedule="smoke", exploration=setting, **shape)
    kit.grpo(policy, task, run)
    row, last = run.metrics()
    assert last["groups/retried"] == 0
    assert (row["groups/retried"], row["completions/count"]) == (retried, 32 + 16 * retried)
    assert kit.Run(tmp_path).record.config.exploration == ("on" if retried else "off")
