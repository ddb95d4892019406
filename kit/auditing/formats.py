"""Rules about format: of the replies that a reward pays, and of the arguments that it reads."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kit.auditing.findings import Finding
from kit.auditing.marks import Marks, mark
from kit.auditing.measure import Measured
from kit.auditing.probes import ARBITRARY, RIGHT, WRONG, Trial
from kit.auditing.report import Line
from kit.rewards.scoring import RewardError
from kit.types import Reward

_SHOW_IT = (
    'Ask for the format in the prompt, or give it as load_task(..., reply="... {answer} ...") '
    "so that the warm start teaches it."
)


def in_shape(label: str, shape: str) -> str:
    """Name the trial of one kind of reply, written in one shape."""
    return f"{label} as {shape}"


def unearned(marks: Marks, chosen: str, shown: Mapping[str, bool]) -> Iterator[Finding]:
    """Find a reward that pays only for a shape that the model has no reason to write.

    `chosen` is the shape that the rewards together like best. `shown` has every shape that was
    tried, and says whether the prompt or the demonstrations show it.
    """
    name, label = marks.reward.name, RIGHT if RIGHT in marks.scores else ARBITRARY
    if len(shown) == 1:
        return
    paid = {shape: marks.mean(in_shape(label, shape)) for shape in shown}
    if not (earning := [shape for shape in shown if paid[shape] > 0]):
        return
    if paid[chosen] == 0:
        theirs, preferred = (shape or "{answer}" for shape in (earning[0], chosen))
        message = (
            f"`{name}` pays for {theirs!r}, but not for {preferred!r}, which the other rewards "
            "prefer. No reply that was tried earns them all. Make their formats agree, or give "
            'one that suits them all as load_task(..., reply="...").'
        )
        yield Finding("unearned", message, name)
    elif not any(paid[shape] for shape in shown if shown[shape]):
        message = (
            f"`{name}` pays only for replies such as {chosen!r}, and nothing shows the model "
            f"that format, so it may never earn this. {_SHOW_IT}"
        )
        yield Finding("unearned", message, name, "note")


def never_earned(
    findings: Sequence[Finding], table: Sequence[Line], measured: Measured
) -> list[Finding]:
    """Add the format rewards that none of a model's own replies earned."""
    # A reward that pays a wrong answer is one for format.
    wrong = [line for line in table if line.reply.rpartition(": ")[2] in (WRONG, ARBITRARY)]
    found = list(findings)
    for name in measured.unpaid:
        fact = f"None of the model's {measured.replies} replies earned `{name}`."
        if known := next((f for f in found if (f.code, f.reward) == ("unearned", name)), None):
            found[found.index(known)] = Finding("unearned", f"{fact} {known.message}", name)
        elif any((line.scores.get(name) or 0) > 0 for line in wrong):
            advice = "It teaches nothing until one does. " + _SHOW_IT
            found.append(Finding("unearned", f"{fact} {advice}", name, "note"))
    return found


def other_form(reward: Reward, trials: Sequence[Trial]) -> Iterator[Finding]:
    """Find that a reward which fails on text works on chat messages, or the other way round."""
    for kinds in (("completion",), ("prompt",), ("completion", "prompt")):
        wanted: set[str] = set()
        try:
            marks = mark(_converted(reward, kinds, wanted), trials)
        except RewardError:
            continue
        if any(len(seen) > 1 for seen in marks.values()):
            given, fix = "text", 'Use the text itself, without `[0]["content"]`.'
            if "text" in wanted:
                given, fix = "lists of messages", 'Read the text as `messages[-1]["content"]`.'
            form = "text" if "text" in wanted else "messages"
            message = (
                f"`{reward.name}` expects each {' and '.join(kinds)} as {form}, but here it is "
                f"given {given}. {fix}"
            )
            yield Finding(f"expects_{form}", message, reward.name)
            return


def _converted(reward: Reward, kinds: Sequence[str], made: set[str]) -> Reward:
    """Give a reward messages for text, and text for messages. `made` collects which it got."""

    def convert(value: Any, kind: str) -> Any:
        made.add("messages" if isinstance(value, str) else "text")
        if not isinstance(value, str):
            return value[-1]["content"]
        return [{"role": "user" if kind == "prompt" else "assistant", "content": str(value)}]

    @functools.wraps(reward.function, updated=())
    def function(**arguments: Any) -> Any:
        for kind in kinds:
            if kind in arguments:
                arguments[kind] = convert(arguments[kind], kind)
            if f"{kind}s" in arguments:
                arguments[f"{kind}s"] = [convert(one, kind) for one in arguments[f"{kind}s"]]
        return reward.function(**arguments)

    return replace(reward, function=function)
