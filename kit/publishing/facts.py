"""The figures and settings of a run that are safe to publish: no local paths, and no tokens."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import PurePath
from typing import Any

from kit.config import FREE_TO_CHANGE
from kit.diagnosis.report import doctor
from kit.evaluation.aids import aids_of
from kit.evaluation.comparison import Comparison
from kit.evaluation.conclusion import conclusion, grpo_part
from kit.evaluation.intervals import Interval, verdict
from kit.evaluation.replays import IN_FULL
from kit.evaluation.results import paired, saved_results
from kit.evaluation.scale import Scale, scale_of
from kit.pictures import SHOWN
from kit.publishing.formatting import render
from kit.rewards.source import is_code
from kit.runs.checkpoints import STATE
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.runs.record import RunRecord, TaskSource
from kit.runs.stages import reached
from kit.secrets import redact
from kit.tasks.data.columns import fill
from kit.tasks.data.tables import FORMATS
from kit.tasks.load import BUILT_IN, reload_task
from kit.types import Task

STAGES = {"base": "Before training", "sft": "After warm start", "grpo": "After GRPO"}
_IN_A_SENTENCE = {"base": "base model", "sft": "warm start", "grpo": "GRPO"}


@dataclass(frozen=True)
class Result:
    """A mean with its 95% interval, whose ends are None if there are too few problems."""

    name: str
    label: str
    mean: float
    low: float | None
    high: float | None

    @property
    def verdict(self) -> str:
        return verdict(Interval(mean=self.mean, low=self.low, high=self.high))


@dataclass(frozen=True)
class Facts:
    record: RunRecord
    model_on_hub: bool
    has_local_source: bool  # whether the task was read from a file or a folder
    task: Task | None  # only a built-in task, since a user's own data and code stay private
    scale: Scale
    conclusion: str
    grpo_part: str
    scores: list[float]  # of the last stage, on every held-out problem
    gains: list[float]  # from the first stage to the last, on each of those problems
    task_scores: list[Mapping[str, float]]  # by stage, if the rewards replaced the task's own score
    results: list[Result]
    differences: list[Result]
    episodes: Mapping[str, list[dict[str, Any]]]
    aids: list[str]  # sentences that say what helped training, or that nothing did
    warm_started: bool
    steps: int
    adapter_step: int  # may be earlier than `steps`, as when that step validated best
    seconds: float
    diagnosis: str
    findings: list[Mapping[str, Any]]

    @property
    def model(self) -> str:
        return self.record.model.name

    @property
    def title(self) -> str:
        return f"{PurePath(self.model).name} on {self.record.task.name}"

    @property
    def score(self) -> str:
        return self.scale.name

    @property
    def stages(self) -> list[Result]:
        return [result for result in self.results if result.name in STAGES]

    @property
    def baselines(self) -> list[Result]:
        """The scripted policies, from the best to the worst."""
        scripted = (r for r in self.results if r.name.removeprefix("best of ") not in STAGES)
        return sorted(scripted, key=lambda result: result.mean)[::-1]

    @property
    def change(self) -> Result | None:
        """The difference between the last stage and the first."""
        wanted = [f"{last.name} - {self.stages[0].name}" for last in self.stages[-1:]]
        return next((gain for gain in self.differences if gain.name in wanted), None)

    @property
    def headline(self) -> str:
        return " ".join(render("outcome.txt", facts=self).split())

    @property
    def introduction(self) -> str:
        return self.task.introduction(self.record.config.levels_of(self.task)) if self.task else ""

    @property
    def max_new_tokens(self) -> int:
        return self.record.config.max_new_tokens or self.record.task.max_new_tokens or 256

    @property
    def shows_own_rows(self) -> bool:
        """Whether the episodes are rows of the user's data, and not generated problems."""
        source = self.record.task.source
        if not self.episodes or (source and source.source in BUILT_IN):
            return False
        asked = (e.get("question") or e.get("answer") for e in self.last_episodes)
        sees = any(SHOWN in e["turns"][0]["prompt"] for e in self.last_episodes)
        is_table = source and PurePath(source.source).suffix.lower() in FORMATS
        return bool(self.record.task.columns or is_table or sees or any(asked))

    @property
    def last_episodes(self) -> list[dict[str, Any]]:
        return [[], *self.episodes.values()][-1]

    @property
    def fixed_question(self) -> str:
        """What was asked about every picture, if the rows had nothing else in their prompts."""
        columns = self.record.task.columns
        template, fields = columns.get("template"), columns.get("fields") or {}
        if isinstance(template, str) and {*fields.values()} <= {*columns.get("pictures", ())}:
            return fill(template, dict.fromkeys(fields, ""))
        return ""

    def question(self, episode: Mapping[str, Any]) -> str:
        """Return what a saved episode first asked, without the system message."""
        prompt = episode["turns"][0]["prompt"].removeprefix(self.record.task.system or "")
        return str(episode.get("question") or prompt).replace(SHOWN, "").strip()

    def answer(self, episode: Mapping[str, Any]) -> str:
        """Return the answer that a saved episode's problem expects, or "" if it isn't known."""
        answer = episode.get("answer")
        if answer is None and self.task:
            problem = self.task.problem("test", episode["level"], episode["index"])
            answer = problem.data.get("answer")
        return "" if answer is None else str(answer)

    @property
    def label_replies(self) -> list[str]:
        """Each label alone, and in the form that replies were taught to have."""
        task = self.record.task
        forms = dict.fromkeys(["{answer}", *filter(None, task.reply or ())])
        return [form.replace("{answer}", label) for form in forms for label in task.labels]

    @property
    def to_bring(self) -> str:
        """Say which of the author's files the recipe reads, as a Space doesn't hold it."""
        task, source = self.record.task, self.record.task.source
        if not (source and self.has_local_source):
            return ""
        said = f"The author's {source.source} isn't published, so put your own beside the code."
        if ".py" in source.source or not (columns := task.columns):
            return said
        if task.pictures and not PurePath(source.source).suffix:
            return f"{said} It is a folder, with a folder of pictures in it for each label."
        names = [*columns.get("prompt", ()), columns.get("system"), columns.get("answer")]
        names += columns.get("pictures", ())
        listed = ", ".join(dict.fromkeys(f"“{name}”" for name in names if name))
        rows = f" The run trained on {task.rows:,} rows." * bool(task.rows)
        return f"{said} It is a table that needs the columns {listed}.{rows}"

    @property
    def loading(self) -> dict[str, Any]:
        """The options that the model was loaded with."""
        backend = self.record.environment.model_dump(include={"backend"}, exclude_defaults=True)
        return backend | self.record.model.options()

    @property
    def teachers(self) -> list[dict[str, Any]]:
        options = (teacher.model_dump(exclude={"fingerprint"}) for teacher in self.record.teachers)
        # A floor of 0 says something, but a fade of 0 doesn't.
        return [{k: v for k, v in o.items() if v or (k, v) == ("floor", 0)} for o in options]

    @property
    def setup(self) -> dict[str, Any]:
        """The rows of the table of settings and versions."""
        config = asdict(self.record.config)
        environment = self.record.environment.model_dump(exclude_defaults=True)
        teachers = {f"teacher {n}": teacher for n, teacher in enumerate(self.teachers, 1)}
        rows = {name: config[name] for name in config if name not in FREE_TO_CHANGE - {"steps"}}
        template = (
            {"chat_template": "not the model's own"} if self.record.model.chat_template else {}
        )
        others = self.loading | template | teachers | environment
        return rows | {name: _flat(value) for name, value in others.items()}


def score_of(episode: Mapping[str, Any]) -> float:
    """Read a saved episode's score, which may be None or the text "nan"."""
    return float(episode["score"] or 0)


def facts_of(run: Run) -> Facts:
    record = _public(run.record)
    source = record.task.source
    score = redact(run.evaluations().get("score", "score"))
    policies = {
        redact(name): replace(result, score_name=score, task_score=redact(result.task_score))
        for name, result in paired(saved_results(run)).items()
    }
    stages = [name for name in STAGES if name in policies]
    results = [
        Result(name, STAGES.get(name, f"{name} (baseline)"), **policies[name].interval)
        for name in dict.fromkeys([*stages, *policies])
    ]
    results += [
        Result(f"best of {name}", f"{STAGES[name]}, best of {best.n}", **best.interval)
        for name in stages
        if (best := policies[name].best_of)
    ]
    scale = scale_of(policies)
    scores = [list(map(float, policies[name].scores)) for name in stages] or [[]]
    # Loading a task that has tools would import the user's files.
    is_built_in = source and source.source in BUILT_IN and not source.options.get("tools")
    rows = [row for row in run.metrics() if row.get("stage") == "grpo"]
    steps = max((row["step"] for row in rows), default=0)
    diagnosis = doctor(run.path) if rows else None
    warm_started = "sft" in stages or reached(run.path, "sft")
    return Facts(
        record=record,
        model_on_hub=_is_hub_name(run.record.model.name),
        has_local_source=_is_local(run.record.task.source.source)
        if run.record.task.source
        else False,
        task=reload_task(source.model_dump()) if source and is_built_in else None,
        scale=scale,
        conclusion=conclusion(scale, policies),
        grpo_part=grpo_part(policies),
        scores=scores[-1],
        gains=[new - old for old, new in zip(scores[0], scores[-1], strict=True) if stages[1:]],
        task_scores=[own for name in stages if (own := policies[name].task_score)],
        results=results,
        differences=[
            Result(name, " − ".join(_IN_A_SENTENCE.get(n, n) for n in name.split(" - ")), **gain)
            for name, gain in Comparison(policies).differences.items()
        ],
        episodes={
            name: redact(found) for name in stages if (found := policies[name].episodes[:IN_FULL])
        },
        aids=aids_of(record, warm_started, grpo=bool(steps) or "grpo" in stages),
        warm_started=warm_started,
        steps=steps,
        adapter_step=(read_json(run.path / "adapter" / STATE) or {}).get("step", steps),
        seconds=sum(float(row.get("step_time", 0)) for row in rows),
        diagnosis=f"The log has {diagnosis.summary} {diagnosis.verdict}" if diagnosis else "",
        findings=redact([finding.as_json() for finding in diagnosis.findings] if diagnosis else []),
    )


def _public(record: RunRecord) -> RunRecord:
    """Return a copy of a run's record without its folders, logins and tokens."""
    names = {key: _model_name(getattr(record.model, key)) for key in ("name", "adapter")}
    model = record.model.model_copy(update=names)
    source = record.task.source
    if source:
        options = dict(source.options)
        if record.task.tools and "tools" in options:
            options["tools"] = [_task_name(tool) for tool in options["tools"]]
        source = TaskSource(source=_task_name(source.source), options=options)
    task = record.task.model_copy(update={"name": _task_name(record.task.name), "source": source})
    teachers = [t.model_copy(update={"source": _model_name(t.source)}) for t in record.teachers]
    shown = record.model_copy(update={"model": model, "task": task, "teachers": teachers})
    return RunRecord.model_validate(redact(shown.model_dump()))


def _is_hub_name(model: str) -> bool:
    return not os.path.isdir(model) and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model))


def _model_name(model: str) -> str:
    """Keep a Hub name, and of a folder only its last part."""
    return model if _is_hub_name(model) else PurePath(model).name


def _task_name(source: str) -> str:
    """Drop a file's folders and an address's login and query, and keep a Hub dataset's name."""
    if "://" in source:
        return str(redact(source.partition("?")[0], "")).replace("://@", "://")
    return PurePath(source).name if _is_local(source) else source


def _is_local(source: str) -> bool:
    is_file = source.startswith(("/", "~", ".")) or PurePath(source).suffix[1:].isalpha()
    is_own = is_file or is_code(source) or os.path.isdir(source)
    return is_own and "://" not in source and source not in BUILT_IN


def _flat(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {item}" for key, item in value.items() if item is not None)
    return "; ".join(value) if isinstance(value, list) else value
