"""Try rewards on replies whose worth is known, before any training."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from kit.auditing import findings as rules
from kit.auditing.constant import constant
from kit.auditing.findings import Finding
from kit.auditing.formats import in_shape, never_earned, other_form, unearned
from kit.auditing.marks import TOLERANCE, Marks, mark, total
from kit.auditing.measure import GROUPS, advice, measure
from kit.auditing.probes import (
    ARBITRARY,
    RIGHT,
    WRONG,
    Trial,
    Writer,
    choose_problems,
    examples_of,
    shapes,
    try_policies,
    try_replies,
)
from kit.auditing.report import Audit, Line
from kit.config import Config
from kit.progress import Bar
from kit.rewards.scoring import RewardError, as_rewards
from kit.runs.folder import Run
from kit.tasks.mixture import Mixture
from kit.types import KitError, Policy, Reward, Sampling, Task

__all__ = ["Audit", "Finding", "audit"]

_PROBLEMS = 16
_FEW = 4
_MOST_EXAMPLES = 50


def audit(
    task: Task,
    rewards: Iterable[Reward | Callable[..., Any]] | None = None,
    policy: Policy | None = None,
    run: Run | None = None,
    *,
    examples: Iterable[str] = (),
) -> Audit:
    """Look for rewards that are broken, constant, inverted, gameable, random or swamped.

    `examples` are replies of your own, to try beside the audit's.
    With a `policy`, also draw groups from it, with the settings of `run`, and measure truncation,
    tied groups and the time that training will take.
    """
    if not isinstance(task, Task):
        raise KitError("audit needs a task first. Make one with kit.load_task(...).")
    named = as_rewards(task.rewards if rewards is None else rewards)
    config, own = run.config if run else Config(), examples_of(_checked(examples))
    sampling = config.sampling(task)
    parts = list(task.parts) if isinstance(task, Mixture) else []
    # Data may have a column `task` of its own, which a reward's `task` selects from too.
    labelled = not parts and "task" in task.problem("train", 0, 0).data
    strays = [r for r in named if r.task not in ("", *parts) and not labelled]
    named = [reward for reward in named if reward not in strays]
    if isinstance(task, Mixture):
        result = _examine_parts(task, named, sampling, own)
    else:
        result = _examine(task, named, sampling, own)
    findings = [*(rules.no_part(reward, parts) for reward in strays), *result.findings]
    result = replace(result, findings=findings)
    if policy is not None and named and all(finding.code != "broken" for finding in findings):
        result = _with_a_model(result, policy, task, named, config)
    return replace(result, findings=sorted(result.findings, key=lambda f: f.severity == "note"))


def _checked(examples: Iterable[str]) -> list[str]:
    is_list = isinstance(examples, Iterable) and not isinstance(examples, str | Mapping)
    replies = list(islice(examples, _MOST_EXAMPLES + 1)) if is_list else []
    if not is_list or not all(isinstance(reply, str) for reply in replies):
        raise KitError('Give the examples as a list of texts, such as examples=["A reply."].')
    if len(replies) > _MOST_EXAMPLES:
        raise KitError(f"Give at most {_MOST_EXAMPLES} examples. Each is tried on every problem.")
    return replies


def _with_a_model(
    result: Audit, policy: Policy, task: Task, rewards: Sequence[Reward], config: Config
) -> Audit:
    """Add what a model's own replies show, which may clear a reward that the probes never moved."""
    problems = choose_problems(task, GROUPS, config.levels_of(task))
    measured, trials, marks = measure(policy, task, rewards, problems, config)
    moved = {one.reward.name for one in marks if one.varies()}
    findings = [f for f in result.findings if not (f.code == "constant" and f.reward in moved)]
    if not any(finding.code == "swamped" and finding.severity == "problem" for finding in findings):
        findings += rules.swamped_by_length([one for one in marks if one.reward.weight], trials)
    lines = [_line(trial, marks) for trial in trials]
    known = {name: [x.scores[name] for x in lines] for name in result.weights}
    mean = Line(
        "the model's",
        lines[0].example,
        {
            name: statistics.fmean(given) if (given := [x for x in each if x is not None]) else None
            for name, each in known.items()
        },
        statistics.fmean(line.total for line in lines),
    )
    findings = [*never_earned(findings, result.table, measured), *advice(measured)]
    return replace(result, findings=findings, table=[*result.table, mean], measured=measured)


def _examine(
    task: Task,
    rewards: Sequence[Reward],
    sampling: Sampling,
    examples: Mapping[str, Policy],
    part: str = "",
) -> Audit:
    problems = choose_problems(task, _PROBLEMS, task.levels)
    if part:
        problems = [replace(problem, data={**problem.data, "task": part}) for problem in problems]
    options = shapes(task, problems[0])
    writer, variants = _best_writer(Writer(task, problems), list(options), rewards, sampling)
    replies = try_replies(task, problems, {**writer.probes(), **examples}, sampling)
    policies = try_policies(writer, problems[:_FEW], sampling) if task.max_turns > 1 else []
    every_shape = replies + variants

    findings: list[Finding] = []
    marks: list[Marks] = []
    steady: list[Marks] = []
    for reward in Bar(rewards, desc="Auditing rewards", delay=1):
        try:
            first, again = mark(reward, every_shape + policies), mark(reward, replies)
        except RewardError as error:
            message = str(error).encode(errors="replace").decode()
            findings += [*other_form(reward, every_shape), Finding("broken", message, reward.name)]
            continue
        marks.append(first)
        if reward.weight:
            noise = list(rules.random_reward(first, again))
            same = list(constant(first, every_shape))
            if same and not noise:
                findings += other_form(reward, every_shape)
            findings += noise or same or unearned(first, writer.shape, options)
            steady += [] if noise else [first]
    findings += _compare(task, steady, replies, policies, complete=len(marks) == len(rewards))
    if not any(reward.weight for reward in rewards):
        message = "No reward with a weight applies. Add one, or give one a weight."
        findings.append(Finding("constant", message))
    return Audit(
        findings,
        [_line(trial, marks) for trial in replies + policies],
        {one.reward.name: one.reward.weight for one in marks},
        len(problems),
    )


def _examine_parts(
    task: Mixture, rewards: Sequence[Reward], sampling: Sampling, examples: Mapping[str, Policy]
) -> Audit:
    """Audit each part of a mixture alone, since a group's replies all answer the same part."""
    audits = {
        name: _examine(part, [r for r in rewards if r.task in ("", name)], sampling, examples, name)
        for name, part in task.parts.items()
    }
    # A reward for all parts needs to tell replies apart in only one.
    idle = Counter(f.reward for a in audits.values() for f in a.findings if f.code == "constant")
    useful = {r.name for r in rewards if not r.task and idle[r.name] < len(audits)}
    findings = [
        replace(finding, message=f"In the part `{name}`: {finding.message}")
        for name, one in audits.items()
        for finding in one.findings
        if not (finding.code == "constant" and finding.reward in useful)
    ]
    weights = {name: weight for one in audits.values() for name, weight in one.weights.items()}
    table = [
        replace(x, reply=f"{name}: {x.reply}", scores={key: x.scores.get(key) for key in weights})
        for name, one in audits.items()
        for x in one.table
    ]
    return Audit(findings, table, weights, sum(one.problems for one in audits.values()))


def _best_writer(
    writer: Writer, options: Sequence[str], rewards: Sequence[Reward], sampling: Sampling
) -> tuple[Writer, list[Trial]]:
    """Write answers in the shape that the rewards understand, as a trained model would.

    Also return the trials of every shape, since a format reward may vary only among those.
    """
    if len(options) == 1:
        return writer, []
    merits, variants = {}, []
    for shape in options:
        probes = replace(writer, shape=shape).probes()
        pair = {label: probes[label] for label in (RIGHT, WRONG, ARBITRARY) if label in probes}
        trials = try_replies(writer.task, writer.problems[:_FEW], pair, sampling)
        variants += [replace(trial, label=in_shape(trial.label, shape)) for trial in trials]
        understood, paid = 0, 0.0
        for reward in (reward for reward in rewards if reward.weight):
            try:
                marks = mark(reward, trials)
            except RewardError:
                continue  # The full set of trials meets it again, and reports it.
            paid += marks.mean(trials[0].label)
            pairs = zip(marks.paid(trials[0].label), marks.paid(trials[-1].label), strict=True)
            understood += all(abs(a - b) > TOLERANCE for a, b in pairs)
        merits[shape] = (understood, round(paid, 6))
    return replace(writer, shape=max(options, key=merits.__getitem__)), variants


def _compare(
    task: Task,
    marks: Sequence[Marks],
    replies: Sequence[Trial],
    policies: Sequence[Trial],
    complete: bool,
) -> list[Finding]:
    """Judge the rewards together.

    `complete` is false if a broken reward is missing from `marks`. That may be the one that pays
    for right answers, so the lack of such a reward isn't reported then.
    """
    if not marks:
        return []
    found = list(rules.swamped(marks))
    if RIGHT in marks[0].scores:
        found += [f for f in rules.direction(marks) if complete or f.code != "blind"]
        found += rules.gameable(marks)
    else:
        found = list(rules.swamped_by_length(marks, replies)) or found
        message = (
            "The task knows no right replies, so inverted and gameable rewards can't be ruled "
            "out: read the table. Give data an answer column, or a task a `demonstrate` method."
        )
        found.append(Finding("no_answers", message, severity="note"))
    scores = {}
    for trial in policies:
        values = [value for e in trial.episodes if (value := task.score(e)) is not None]
        if values:
            scores[trial.label] = statistics.fmean(values)
    return [*found, *rules.misranked(marks, scores, task.score_name)]


def _line(trial: Trial, marks: Sequence[Marks]) -> Line:
    scores = {one.reward.name: one.shown(trial.label) for one in marks}
    # Data may hold half an emoji, which can't be shown.
    example = trial.episodes[0].turns[0].reply.text[:400].encode(errors="replace").decode()
    return Line(trial.label, example, scores, total(marks, trial.label))
