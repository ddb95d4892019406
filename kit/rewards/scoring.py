"""Score samples with rewards, and stop on any score that would spoil a run."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import numbers
import reprlib
import threading
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from kit.rewards.calling import (
    RewardError,
    Signature,
    batch_arguments,
    describe,
    plain_arguments,
    signature_of,
)
from kit.rewards.hashes import judges_of
from kit.rewards.threads import each
from kit.types import KitError, Reward, Sample, Terminated, as_reward

__all__ = ["RewardError", "Scores", "as_rewards", "score"]

_LARGEST = 1e50  # the square of a weighted score must still be a number


@dataclass(frozen=True)
class Scores:
    """Each reward's unweighted scores, and their weighted sums. None means "doesn't apply".

    For the rewards in `failures` it means that a judge failed, for the reason given there.
    """

    components: dict[str, list[float | None]]
    totals: list[float | None]
    failures: dict[str, str]

    def of(self, index: int) -> dict[str, float | None]:
        """Return one sample's score from each reward."""
        return {name: scores[index] for name, scores in self.components.items()}


def as_rewards(items: Iterable[Reward | Callable[..., Any]]) -> list[Reward]:
    """Wrap bare functions at weight 1, and number any names that repeat."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise KitError("Give the rewards as a list, such as rewards=[my_reward].")
    rewards: dict[str, Reward] = {}
    for reward in map(as_reward, items):
        if not callable(reward.function):
            raise KitError(
                f"A reward must be a function, not {reprlib.repr(reward.function)}. "
                "Pass the function itself, without calling it."
            )
        weight: object = reward.weight
        if not isinstance(weight, numbers.Real) or not abs(float(weight)) <= _LARGEST:
            raise KitError(f"Reward `{reward.name}` has the weight {weight!r}. Give it a number.")
        bar: object = reward.success
        if bar is not None and not (isinstance(bar, numbers.Real) and math.isfinite(bar)):
            raise KitError(
                f"Reward `{reward.name}` has success={reprlib.repr(bar)}. Give the lowest score "
                "that counts as a success, as in success=1."
            )
        if type(reward.concurrency) is not int or not 1 <= reward.concurrency <= 256:
            raise KitError(
                f"Reward `{reward.name}` has the concurrency {reward.concurrency!r}. Give it a "
                "whole number from 1 to 256."
            )
        name = stem = reward.name.strip("<>")
        count = 1
        while name in rewards:
            count += 1
            name = f"{stem}_{count}"
        rewards[name] = replace(reward, name=name)
    if not rewards:
        raise KitError("There are no rewards. Give at least one, or data with an answer column.")
    return list(rewards.values())


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    # A notebook's own loop is busy running the cell. This one lasts, because async clients bind
    # themselves to the first loop they meet.
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A task that calls sys.exit() stops the loop, although its caller gets the error too.
            with contextlib.suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="kit-rewards", daemon=True).start()
    return loop


def _raised(reward: Reward, error: BaseException, where: str) -> RewardError:
    if isinstance(error, RewardError):
        return RewardError(f"{error}\n{where}")
    frames = traceback.extract_tb(error.__traceback__)[1:]
    line = f"\n  at {frames[0].filename}:{frames[0].lineno}: {frames[0].line}" if frames else ""
    what = f"raised {type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        what = f"called sys.exit({error})"
    return RewardError(
        f"Reward `{reward.name}` {what}{line}\n"
        f"Fix it, or return a low score or None for such replies.\n{where}"
    )


def _call(reward: Reward, calls: Sequence[tuple[Mapping[str, Any], str]]) -> list[Any]:
    """Make the calls, async ones all at once. Each comes with the sample to blame."""

    def start(call: tuple[Mapping[str, Any], str]) -> Any:
        arguments, where = call
        try:
            result = reward.function(**arguments)
            return list(result) if isinstance(result, Iterator) else result
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            raise _raised(reward, error, where) from error

    results = each(start, calls, reward.concurrency)
    if not any(map(inspect.isawaitable, results)):
        return results

    async def finish(result: Awaitable[Any] | Any, where: str) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            raise _raised(reward, error, where) from error

    async def finish_all() -> list[Any]:
        pairs = zip(results, calls, strict=True)
        tasks = [asyncio.ensure_future(finish(result, where)) for result, (_, where) in pairs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    future = asyncio.run_coroutine_threadsafe(finish_all(), event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def _number(reward: Reward, value: Any, sample: Sample) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes):
        problem = f"the text {reprlib.repr(value)}. Return a number"
    elif callable(value):
        problem = f"a function. Call it to make the reward, as in {reward.name}(...)"
    else:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            problem = f"{reprlib.repr(value)} for one reply. Return one number"
        else:
            if abs(number) <= _LARGEST:
                return number
            problem = f"{number}. Return a finite number, or None where it doesn't apply"
            if math.isfinite(number):
                problem = f"{number:.3g}, which is past {_LARGEST:g}. Cap it, or take its logarithm"
    raise RewardError(f"Reward `{reward.name}` returned {problem}.\n{describe(sample)}")


def _score_batch(
    reward: Reward, signature: Signature, samples: Sequence[Sample], trainer: Mapping[str, Any]
) -> list[Any]:
    where = describe(samples[0])
    if len(samples) > 1:
        where = f"The batch of {len(samples)} begins:\n{where}"
    arguments = batch_arguments(reward, signature, samples, trainer)
    try:
        (result,) = _call(reward, [(arguments, where)])
    except RewardError as error:
        # The exception doesn't say which sample caused it. Halve the batch to find one that does.
        half = len(samples) // 2
        for part in (samples[:half], samples[half:]) if half else ():
            try:
                _score_batch(reward, signature, part, {})
            except RewardError as narrower:
                if repr(narrower.__cause__) == repr(error.__cause__):
                    raise narrower from narrower.__cause__
        raise
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise RewardError(
            f"Reward `{reward.name}` returned one score, {reprlib.repr(result)}, for a whole "
            "batch. Return a list with a score for each of `completions`, or name the argument "
            f"`completion` to get one reply at a time.\n{where}"
        )
    scores = list(result)
    if len(scores) != len(samples):
        raise RewardError(
            f"Reward `{reward.name}` returned {len(scores)} scores for {len(samples)} replies. "
            f"Return one for each reply, with None where it doesn't apply.\n{where}"
        )
    return scores


def _score_one(
    reward: Reward, samples: Sequence[Sample], trainer: Mapping[str, Any]
) -> list[float | None]:
    if reward.task:
        own = [i for i, sample in enumerate(samples) if sample.columns.get("task") == reward.task]
        some = _score_one(replace(reward, task=""), [samples[i] for i in own], trainer)
        scored = dict(zip(own, some, strict=True))
        return [scored.get(i) for i in range(len(samples))]
    if not samples:
        return []
    signature = signature_of(reward)
    if signature.batched:
        size, alone = math.ceil(len(samples) / reward.concurrency), replace(reward, concurrency=1)
        parts = [samples[start : start + size] for start in range(0, len(samples), size)]
        score_part = functools.partial(_score_batch, alone, signature, trainer=trainer)
        values = [value for part in each(score_part, parts, reward.concurrency) for value in part]
    else:
        arguments = plain_arguments(reward, signature, samples)
        values = _call(reward, list(zip(arguments, map(describe, samples), strict=True)))
    return [_number(reward, value, sample) for value, sample in zip(values, samples, strict=True)]


def score(
    rewards: Iterable[Reward | Callable[..., Any]], samples: Sequence[Sample], **trainer_kwargs: Any
) -> Scores:
    """Score every sample.

    A total is None when every reward with a weight says None, or when the judge of one failed.
    """
    named = as_rewards(rewards)
    failed_before = {reward.name: _failures(reward) for reward in named}
    score_with = functools.partial(_score_one, samples=samples, trainer=trainer_kwargs)
    slow = [reward for reward in named if reward.concurrency > 1]
    with contextlib.ExitStack() as stack:
        begun = {
            r.name: stack.enter_context(ThreadPool(1)).apply_async(score_with, [r]) for r in slow
        }
        others = {r.name: score_with(r) for r in named if r.name not in begun}
        components = {
            r.name: begun[r.name].get() if r.name in begun else others[r.name] for r in named
        }
    failed_now = {reward.name: _failures(reward) - failed_before[reward.name] for reward in named}
    failures = {name: new.most_common(1)[0][0] for name, new in failed_now.items() if new}
    failures = {name: reason for name, reason in failures.items() if None in components[name]}

    def total(index: int) -> float | None:
        part = samples[index].columns.get("task")
        given = [(r, components[r.name][index]) for r in named if r.weight and r.task in ("", part)]
        if any(value is None and reward.name in failures for reward, value in given):
            return None
        terms = [reward.weight * value for reward, value in given if value is not None]
        return math.fsum(terms) if terms else None

    return Scores(components, [total(index) for index in range(len(samples))], failures)


def _failures(reward: Reward) -> Counter[str]:
    return sum((Counter(judge.failures) for judge in judges_of(reward.function)), Counter())
