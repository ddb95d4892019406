"""Rewards that gave every reply the same score: broken, or only untested."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from kit.auditing.findings import Finding
from kit.auditing.marks import Marks, mark
from kit.auditing.probes import RIGHT, Trial
from kit.rewards.calling import RewardError, signature_of
from kit.types import Reward, Sample

_OF_THE_REPLY = {"completion", "completions", "completion_ids", "truncated", "env_reward"}


def constant(marks: Marks, trials: Sequence[Trial]) -> Iterator[Finding]:
    """Find a reward that never told two replies apart.

    That is a problem only if it can't, or if it should have. It may pay for a rhyme, say, or charge
    for an insult, and no reply that was tried has one.
    """
    if marks.varies():
        return
    reward, seen = marks.reward, set().union(*marks.values())
    what = "every reply to a prompt the same score"
    if len(seen) < 2:
        what = f"{min(seen):.3g} for every reply" if seen else "None for every reply"
    signature = signature_of(reward)
    if not seen:
        fix = "Check the columns that it reads, or the judge's warnings."
    elif not _reads_the_reply(reward, trials[0]):
        fix = "It never reads the reply. If it compares with `is`, use `==`."
    elif _varies_on_one_line(reward, trials):
        fix = "It would pay these replies if they had no line breaks. A pattern may need re.DOTALL."
    elif RIGHT in marks.scores and "answer" in (*signature.required, *signature.optional):
        fix = (
            "It reads the answer, yet pays right replies no more than wrong ones. Check it against "
            "the table's examples. If it wants another format, show that with "
            'load_task(..., reply="... {answer} ...").'
        )
    else:
        yield Finding(
            "constant",
            f"`{reward.name}` gave {what}, so it is untested. That is fine if it looks for "
            "something that these replies never did. To test it, give a reply that does, as in "
            'kit.audit(..., examples=["..."]) or --example.',
            reward.name,
            "note",
        )
        return
    message = f"`{reward.name}` gave {what}, and GRPO learns only from differences. {fix}"
    yield Finding("constant", message, reward.name)


def _varies_on_one_line(reward: Reward, trials: Sequence[Trial]) -> bool:
    def joined(sample: Sample) -> Sample:
        text = sample.reply.text.replace("\n", "")
        return replace(sample, reply=replace(sample.reply, text=text))

    flat = [replace(t, samples=[list(map(joined, some)) for some in t.samples]) for t in trials]
    with suppress(RewardError):
        return mark(reward, flat).varies()
    return False


def _reads_the_reply(reward: Reward, trial: Trial) -> bool:
    """Call a reward with a stand-in for all that depends on the reply, and see if it is touched."""
    touched: list[bool] = []

    def touch(*arguments: object) -> NoReturn:
        touched.append(True)
        raise TypeError("This stands in for a reply.")

    uses = [
        "getattribute",
        "getitem",
        "contains",
        "iter",
        "len",
        "eq",
        "bool",
        "str",
        "format",
        "float",
        "lt",
        "gt",
        "le",
        "ge",
    ]
    stand_in = type("Reply", (), {f"__{use}__": touch for use in uses})()
    varying = _OF_THE_REPLY.union(*(turn.step.info for e in trial.episodes for turn in e.turns))
    batched = signature_of(reward).batched

    @functools.wraps(reward.function, updated=())
    def function(**arguments: Any) -> Any:
        for name in varying & arguments.keys():
            arguments[name] = [stand_in] * len(arguments[name]) if batched else stand_in
        return reward.function(**arguments)

    with suppress(RewardError):
        mark(replace(reward, function=function), [trial])
        return bool(touched)
    return True
