"""What may be told about a run: its figures, without local paths or tokens."""

from __future__ import annotations

import math
import os
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kit.config import configure
from kit.diagnosis.report import doctor
from kit.publishing.files import tokens
from kit.runs.checkpoints import STATE
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.tasks.load import BUILT_IN

STAGES = {"base": "Base model", "sft": "After warm start", "grpo": "After GRPO"}
_UNTOLD = {"mirror", "mirror_private", "report_to"}
_LOGIN = re.compile(r"(?<=://)[^/\s]+@|\?\S*")


@dataclass(frozen=True)
class Result:
    """A mean with its 95% interval. A score that isn't finite is NaN."""

    name: str
    label: str
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if not math.isfinite(self.low + self.high):
            return "too few problems to tell"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"


@dataclass(frozen=True)
class Facts:
    model: str
    model_on_hub: bool
    task: str
    source: Mapping[str, Any] | None
    system: str
    max_new_tokens: int
    score: str
    problems: int
    results: list[Result]
    differences: list[Result]
    steps: int
    adapter_step: int  # earlier than `steps` where a guard stopped the run
    minutes: float
    settings: Mapping[str, Any]  # those that differ from the schedule's
    setup: Mapping[str, Any]
    rewards: list[Mapping[str, Any]]
    teachers: list[Mapping[str, Any]]
    diagnosis: str
    findings: list[Mapping[str, Any]]
    episodes: Mapping[str, list[dict[str, Any]]]
    scores: list[float]  # of the last stage, on every held-out problem

    @property
    def short_model(self) -> str:
        return self.model.rpartition("/")[2]

    @property
    def title(self) -> str:
        return f"{self.short_model} on {self.task}"

    @property
    def built_in(self) -> bool:
        return self.source is not None and self.source["source"] in BUILT_IN

    @property
    def about(self) -> str:
        """Explain the layout task to a visitor. Other tasks are their authors' to explain."""
        if not self.built_in or self.task != "layout":
            return ""
        levels = (
            "This is the easiest level: a poster has one flaw, and a critic names it."
            if self.settings.get("levels", 1 if self.setup["schedule"] == "smoke" else 0) == 1
            else "Pages have up to five flaws, and except at the hardest level a critic names one."
        )
        return (
            "The model mends a flawed page, one short edit at a time. Quality gain is the rise in "
            f"a layout score that runs from 0 to 1. {levels} Of the scripted baselines, greedy "
            "tries every legal edit at each turn, and nothing leaves the page alone."
        )

    @property
    def last_episodes(self) -> list[dict[str, Any]]:
        return next(reversed(list(self.episodes.values())), [])

    @property
    def headline(self) -> str:
        """State the result, and name any teachers, since the gain isn't then GRPO's alone."""
        names = ", ".join(dict.fromkeys(teacher["source"] for teacher in self.teachers))
        who = "a teacher" if len(self.teachers) == 1 else "teachers"
        taught = f" Besides its rewards, GRPO learned from {who}: {names}." * bool(names)
        return self._outcome() + taught

    def _outcome(self) -> str:
        """Claim no more than the interval allows."""
        stages = [result for result in self.results if result.name in STAGES]
        if not stages:
            return "This run has not been evaluated on held-out problems."
        path = ", ".join(f"{number(r.mean)} {_WHEN[r.name]}" for r in stages)
        said = f"Mean {self.score} on {self.problems} held-out problems: {path}."
        for before in ("sft", "base"):
            if gain := next((d for d in self.differences if d.name == f"grpo - {before}"), None):
                return f"{said} {_VERDICTS.get(gain.verdict, _UNCLEAR).format(_WORDS[before])}"
        return said

    @property
    def recipe(self) -> str:
        """Python that repeats the run."""
        if self.source:
            given = [f"{key}={value!r}" for key, value in self.source["options"].items()]
            task = f"kit.load_task({', '.join([repr(self.source['source']), *given])})"
        else:
            task = "...  # defined in the author's notebook"
        settings = "".join(f"    {key}={value!r},\n" for key, value in self.settings.items())
        paid = "".join(f"#   {r['name']!r}, weight {r['weight']}\n" for r in self.rewards)
        note = f"# The run paid these. Add any that aren't the task's own:\n{paid}" if paid else ""
        lora = "".join(
            f", {key}={self.setup[key]!r}" for key in _LOADING if self.setup.get(key) is not None
        )
        taught = ", ".join(
            f"kit.Teacher({', '.join(f'{key}={value!r}' for key, value in teacher.items())})"
            for teacher in self.teachers
        )
        taught = taught and f", teachers=[{taught}]"
        return (
            f"import kit\n\ntask = {task}\n"
            f"{note}rewards = list(task.rewards)\n"
            f"policy = kit.load_model({self.model!r}{lora})\n"
            f"run = kit.Run(\n    'runs/again',\n{settings})\n"
            "kit.evaluate(policy, task, run, 'base')\n"
            "kit.warm_start(policy, task, run)\n"
            "kit.evaluate(policy, task, run, 'sft')\n"
            f"kit.grpo(policy, task, run, rewards=rewards{taught})\n"
            "kit.evaluate(policy, task, run, 'grpo')\n"
            "print(kit.compare(run))"
        )


_LOADING = ("backend", "lora_rank", "lora_alpha", "load_in_4bit")
_WHEN = {"base": "for the base model", "sft": "after the warm start", "grpo": "after GRPO"}
_VERDICTS = {
    "better": "GRPO's gain over the {} is larger than chance explains.",
    "worse": "GRPO did worse than the {}.",
}
_UNCLEAR = "GRPO's difference from the {} could be chance."
_WORDS = {"base": "base model", "sft": "warm start", "grpo": "GRPO"}


def facts_of(run: Run) -> Facts:
    info, evaluated = _redacted(run.info), _redacted(run.evaluations())
    model, task = info.get("model", {}), info.get("task", {})
    policies = evaluated.get("policies", {})
    ordered = [*(name for name in STAGES if name in policies), *policies]
    results = [
        _result(name, STAGES.get(name, f"{name} (baseline)"), policies[name])
        for name in dict.fromkeys(ordered)
    ]
    for name, best in evaluated.get("best_of", {}).items():
        label = f"{STAGES.get(name, name)}, best of {best['n']}"
        results.append(_result(f"best of {name}", label, best))
    last: Any = next((policies[name] for name in reversed(STAGES) if name in policies), {})
    rows = [row for row in run.metrics() if row.get("stage") == "grpo"]
    name = str(model.get("name", "unknown model"))
    steps = max((row["step"] for row in rows), default=0)
    config = info["config"]
    usual = asdict(configure(schedule=config["schedule"])) | {"schedule": None}
    environment = info.get("environment", {})
    teachers: list[Mapping[str, Any]] = [
        {"source": _model_name(teacher["source"])}
        | {key: teacher[key] for key in ("mode", "weight", "fade", "task") if teacher[key]}
        | ({} if teacher.get("floor") is None else {"floor": teacher["floor"]})
        for teacher in info.get("teachers", ())
    ]
    diagnosis = doctor(run.path) if rows else None
    episodes = {name: _redacted(run.episodes(name)) for name in STAGES if name in policies}
    return Facts(
        model=_model_name(name),
        model_on_hub=_on_hub(name),
        task=_without_place(str(task.get("name", "a task"))),
        source=task.get("source") and _shown(task["source"]),
        system=task.get("system") or "",
        max_new_tokens=config["max_new_tokens"] or task.get("max_new_tokens", 256),
        score=evaluated.get("score", "score"),
        problems=len(last.get("scores", ())),
        results=results,
        differences=[
            _result(name, _versus(name), value)
            for name, value in evaluated.get("differences", {}).items()
        ],
        steps=steps,
        adapter_step=(read_json(run.path / "adapter" / STATE) or {}).get("step", steps),
        minutes=sum(float(row.get("step_time", 0)) for row in rows) / 60,
        settings={k: v for k, v in config.items() if k not in _UNTOLD and v != usual.get(k)},
        setup={
            **{key: config[key] for key in _SETTINGS},
            **{key: model[key] for key in _LOADING if key in model},
            **{f"teacher {n}": _flat(teacher) for n, teacher in enumerate(teachers, 1)},
            **{key: _flat(value) for key, value in environment.items()},
        },
        rewards=[{"name": r["name"], "weight": r["weight"]} for r in info.get("rewards", ())],
        teachers=teachers,
        diagnosis=f"The log has {diagnosis.summary} {diagnosis.verdict}" if diagnosis else "",
        findings=_redacted([f.as_json() for f in diagnosis.findings] if diagnosis else []),
        episodes={name: found for name, found in episodes.items() if found},
        scores=[float(score) for score in last.get("scores", ())],
    )


_SETTINGS = (
    "schedule",
    "seed",
    "warm_start_steps",
    "demonstrations",
    "steps",
    "groups",
    "group_size",
    "learning_rate",
    "beta",
    "loss_type",
    "temperature",
)


def _redacted(value: Any) -> Any:
    pattern = tokens()

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {clean(key): clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return pattern.sub("[token removed]", item) if isinstance(item, str) else item

    return clean(value)


def _result(name: str, label: str, entry: Mapping[str, Any]) -> Result:
    mean, low, high = (
        math.nan if entry[k] is None else float(entry[k]) for k in ("mean", "low", "high")
    )
    return Result(name, label, mean, low, high)


def _versus(name: str) -> str:
    return " − ".join(_WORDS.get(side, side) for side in name.split(" - "))


def _shown(source: Mapping[str, Any]) -> dict[str, Any]:
    return {"source": _without_place(source["source"]), "options": source.get("options", {})}


def _on_hub(model: str) -> bool:
    return not Path(model).is_dir() and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model))


def _model_name(model: str) -> str:
    """Keep a Hub name, and of a folder only its last part."""
    return model if _on_hub(model) else PurePath(model).name


def _without_place(source: str) -> str:
    """Drop a file's folders and an address's login, and keep the name of a Hub dataset."""
    if "://" in source:
        return _LOGIN.sub("", source)
    is_file = source.startswith(("/", "~", ".")) or PurePath(source).suffix[1:].isalpha()
    local = is_file or ".py:" in source or os.path.isdir(source)
    return PurePath(source).name if local else source


def _flat(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return ", ".join(f"{key} {item}" for key, item in value.items() if item is not None)


def number(value: float | str | None, sign: str = "") -> str:
    value = math.nan if value is None else float(value)
    return f"{value:{sign}.3f}".replace("-", "−") if math.isfinite(value) else "n/a"


def data_address(data: bytes | str, kind: str = "image/svg+xml") -> str:
    """Scripts in an SVG don't run when it is the source of an image."""
    return (
        f"data:{kind};base64,{b64encode(data.encode() if isinstance(data, str) else data).decode()}"
    )


def _markdown_text(value: object) -> str:
    """Keep a name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&$#~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))


def _fenced(code: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    return f"{fence}python\n{code}\n{fence}"


TEMPLATES = Environment(
    loader=PackageLoader("kit.publishing"),
    autoescape=lambda name: ".html" in (name or ""),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(number=number, address=data_address, md=_markdown_text, fenced=_fenced)
