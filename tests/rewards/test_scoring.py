import asyncio
import functools
import math
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.rewards.scoring import as_rewards, score
from kit.types import KitError, Reply, Reward, Sample

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]


def samples(*replies, prompt="2+2?", **columns):
    columns = {"prompt": prompt, "answer": "4", **columns}
    return [Sample(CHAT, Reply(text, (1, 2, 3)), columns) for text in replies]


def only(reward, batch, **trainer):
    return next(iter(score([reward], batch, **trainer).components.values()))


def test_a_plain_function_gets_the_text_and_what_it_names():
    seen = []

    def look(completion, answer, prompt, completion_ids, truncated, gold_label, scale=2):
        seen.append((completion, answer, prompt, completion_ids, truncated, gold_label, scale))
        return True

    assert only(look, samples("four", **{"Gold Label": "x"})) == [1.0]
    assert seen == [("four", "4", "2+2?", [1, 2, 3], False, "x", 2)]


def test_a_trl_reward_gets_messages_for_chat_prompts_and_the_trainers_keywords():
    seen = {}

    def look(completions, **kwargs):
        seen.update(kwargs, completions=completions)
        return np.zeros(len(completions))

    only(look, samples("a", "b", prompt=CHAT), trainer_state="state")
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in "ab"]
    assert seen["prompts"] == [CHAT, CHAT]
    assert (seen["answer"], seen["trainer_state"]) == (["4", "4"], "state")
    assert seen["completion_ids"] == [[1, 2, 3]] * 2


def test_text_prompts_serve_trl_rewards_of_either_format():
    def standard(completions, **kwargs):
        return [len(text.upper()) for text in completions]

    def conversational(prompts, completions, trainer_state, log_metric, **kwargs):
        log_metric("step", trainer_state.global_step)
        assert prompts[0][-1]["content"] == "2+2?"
        return [len(completion[0]["content"]) for completion in completions]

    scores = score([standard, conversational], samples("four", ""))
    assert scores.components == {"standard": [4, 0], "conversational": [4, 0]}


def test_trls_own_rewards_work_unchanged():
    from trl import rewards

    batch = samples(r"<think>hm</think> \boxed{4}", r"\boxed{5}", solution="$4$")
    overlong = rewards.get_soft_overlong_punishment(4, 2)
    scores = score([rewards.accuracy_reward, rewards.think_format_reward, overlong], batch)
    assert list(scores.components.values()) == [[1, 0], [1, 0], [-0.5, -0.5]]


def test_async_rewards_run_together_inside_a_running_loop():
    barrier = asyncio.Barrier(3)

    async def plain(completion):
        await asyncio.wait_for(barrier.wait(), 30)
        return len(completion)

    async def batched(completions, **kwargs):
        return [1] * len(completions)

    async def cell():
        return [score([plain, batched], samples("a", "bb", "")).totals for _ in range(2)]

    assert asyncio.run(cell()) == [[2, 3, 1]] * 2


SCORES = st.none() | st.floats(-9, 9)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 0.5, -2]), SCORES), min_size=1, max_size=4))
def test_the_total_is_the_weighted_sum_of_what_applies(pairs):
    rewards = [Reward(lambda completion, x=x: x, weight) for weight, x in pairs]
    scores = score(rewards, samples("a"))
    terms = [weight * x for weight, x in pairs if weight and x is not None]
    assert scores.totals == [pytest.approx(sum(terms)) if terms else None]
    assert list(scores.of(0).values()) == [x for _, x in pairs]


async def fails_later(completion):
    return 1 / (completion != "bad")


async def exits_in_a_task(completion):
    async def run():
        return completion != "bad" or sys.exit(3)

    return await asyncio.create_task(run())


@pytest.mark.parametrize(
    ("function", "cause", "reply"),
    [
        (lambda completions, **kwargs: [1.0], "1 scores for 3 replies", "ok"),
        (lambda completions, **kwargs: 1.0, "for a whole batch", "ok"),
        (lambda completions, **kwargs: np.float32(1), "for a whole batch", "ok"),
        (lambda completion: "1.0" if completion == "bad" else 1, "the text '1.0'", "bad"),
        (lambda completion: math.nan if completion == "bad" else 1, "returned nan", "bad"),
        (lambda completions: [0, 0, -math.inf], "returned -inf", "bad"),
        (lambda completion: [1.0], "Return one number", "ok"),
        (lambda completion, solution: 1, "asks for `solution`.*columns answer", "ok"),
        (lambda completions, solution, **kwargs: [], "asks for `solution`", "ok"),
        (lambda completion: 1 / (completion != "bad"), "ZeroDivisionError", "bad"),
        (lambda completions: [1 / (c != "bad") for c in completions], "ZeroDivision", "bad"),
        (lambda completion: completion != "bad" or sys.exit(), "called sys.exit", "bad"),
        (lambda completions: [c != "bad" or sys.exit(0) for c in completions], "sys.exit", "bad"),
        (exits_in_a_task, r"sys.exit\(3\)", "bad"),
        (fails_later, "ZeroDivisionError", "bad"),
    ],
)
def test_a_mistake_stops_with_the_rewards_name_and_the_sample(function, cause, reply):
    with pytest.raises(KitError, match=cause) as caught:
        score([Reward(function, name="mine")], samples("ok", "fine", "bad"))
    assert "`mine`" in str(caught.value)
    assert f"reply:  '{reply}'" in str(caught.value)


def test_a_reward_that_changes_its_row_changes_only_its_own_copy():
    def plain(completion, facts):
        return facts["words"].pop()

    def batched(completions, **kwargs):
        return [facts["words"].pop() for facts in kwargs["facts"]]

    facts = {"words": [1, 2, 3]}
    assert score([plain, batched], samples("a", "b", facts=facts)).totals == [6, 6]
    assert facts == {"words": [1, 2, 3]}


def test_names_are_made_unique():
    def size(completion, unit):
        return len(completion) / unit

    items = [functools.partial(size, unit=1), Reward(size, 0), lambda completion: 0]
    assert [reward.name for reward in as_rewards(items)] == ["size", "size_2", "lambda"]


@pytest.mark.parametrize("items", [[], [1.0], len, [Reward(len, math.nan)], [Reward(len, "2")]])
def test_a_malformed_list_of_rewards_is_refused(items):
    with pytest.raises(KitError):
        as_rewards(items)


def test_concurrent_rewards_overlap_each_other_and_keep_their_order():
    everyone = threading.Barrier(7, timeout=20)  # opens only if all the calls are under way at once

    def plain(completion):
        everyone.wait()
        return len(completion)

    def batched(completions):
        everyone.wait()
        return [-len(completion) for completion in completions]

    def ordinary(completions):
        everyone.wait()
        return [threading.current_thread() is threading.main_thread()] * len(completions)

    rewards = [ordinary, Reward(plain, concurrency=4), Reward(batched, concurrency=2)]
    assert [*score(rewards, samples("a", "bb", "ccc", "dddd")).components.items()] == [
        ("ordinary", [1, 1, 1, 1]),
        ("plain", [1, 2, 3, 4]),
        ("batched", [-1, -2, -3, -4]),
    ]


def test_a_concurrent_reward_that_fails_names_the_reply():
    def picky(completion):
        return sys.exit(3) if completion == "bad" else 1

    with pytest.raises(KitError, match=r"(?s)`picky` called sys.exit\(3\).*reply:  'bad'"):
        score([Reward(picky, concurrency=2)], samples("good", "bad", "good"))
    with pytest.raises(KitError, match="concurrency 0"):
        score([Reward(picky, concurrency=0)], samples("good"))
