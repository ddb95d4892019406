"""What run.json holds, and how an older one is brought up to date."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from kit.config import Config
from kit.runs.files import read_json, write_json
from kit.types import KitError

FORMAT = 4
FILE = "run.json"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class ModelRecord(_Part):
    name: str = ""
    lora_rank: int = 16
    lora_alpha: int | float = 32
    load_in_4bit: bool = False
    max_length: int = 4096
    fingerprint: str = ""  # of the weights in a model's folder; empty for a model on the Hub
    thinking: bool = False
    chat_template: str = ""  # if it isn't the model's own
    adapter: str = ""  # the user's own adapter for the model `name`, which the run starts from
    adapter_fingerprint: str = ""

    def options(self) -> dict[str, Any]:
        """Return the arguments besides `name` with which `load_model` loads this again."""
        unused = {key for key in ("thinking", "chat_template", "adapter") if not getattr(self, key)}
        return self.model_dump(exclude={"name", "fingerprint", "adapter_fingerprint", *unused})


class TaskSource(_Part):
    """The arguments of `load_task` that make a task again."""

    source: str
    options: dict[str, Any] = {}


class TaskRecord(_Part):
    name: str = ""
    source: TaskSource | None = None  # None for a task that was made in code
    fingerprint: str = ""  # of the task's data
    fingerprint_has_code: bool = False  # as it did in format 1, for a user's own environment
    split_by_wording: bool = False  # before format 4, a prompt's wording chose its row's split
    system: str | None = ""
    example_turns: list[dict[str, Any]] = []
    max_new_tokens: int = 0
    columns: dict[str, Any] = {}  # for a table, the fields of the ColumnMap that it was read with
    tools: list[str] = []  # the names of the functions that the model could call


class Environment(_Part):
    """Where the latest stage ran. `fallbacks` names each slower path that it had to take."""

    versions: dict[str, str] = {}
    hardware: str = ""
    backend: str = ""
    precision: str = ""
    fallbacks: list[str] = []


class RewardRecord(_Part):
    """A reward. Running `code` and then `expression` makes it again, where they aren't empty."""

    name: str
    weight: int | float = 1.0
    task: str | None = ""  # the part of a mixture that it scores; None if that wasn't recorded
    expression: str = ""
    code: str = ""
    source: str = ""  # "FILE.py:NAME", if it was loaded from there
    success: int | float | None = None


class TeacherRecord(_Part):
    source: str
    mode: str = "distill"
    weight: int | float = 1.0
    fade: int = 0
    task: str = ""
    floor: float | None = None
    fingerprint: str = ""


class Probe(_Part):
    """Fixed replies to one problem. Playing them again shows whether its scoring has changed."""

    split: str = "train"
    level: int = 0
    index: int
    replies: list[str]


# A trait is a hash, or a result for each probe. It is None if it varies without any edit.
Trait = str | list[float | str | None] | None
Traits = dict[str, Trait]


class Behaviour(_Part):
    """What a task and each of its rewards were seen to do. See kit/evaluation/behaviour.py."""

    probes: list[Probe] = []
    task: Traits = {}
    rewards: dict[str, Traits] = {}


class Change(_Part):
    """The changes that training went on with after `step`."""

    step: int
    changes: list[str]


class Plan(_Part):
    """What the planner chose and why. See kit/lifecycle/planning.py."""

    text: str
    settings: dict[str, Any]  # those that the user has never given, as the planner left them
    basis: str  # a hash of what the choices rest on, apart from the rewards
    rewards: list[str]
    seconds: dict[str, float]  # the estimate for each part of the run

    @property
    def other_seconds(self) -> float:
        """The time that isn't spent in training."""
        return sum(self.seconds.get(part, 0.0) for part in ("getting ready", "evaluation"))

    def __str__(self) -> str:
        return self.text


class RunRecord(_Part):
    """Everything that a run used. A part that no stage has filled in yet has its defaults."""

    format: int = FORMAT
    id: str = ""
    config: Config = Config()
    plan: Plan | None = None
    model: ModelRecord = ModelRecord()
    task: TaskRecord = TaskRecord()
    environment: Environment = Environment()
    rewards: list[RewardRecord] = []
    teachers: list[TeacherRecord] = []
    behaviour: Behaviour = Behaviour()
    changes: list[Change] = []
    all_levels: int = 0  # what levels=0 means, if the task has gained a level since the run began
    aids: list[str] = []  # help that training had and that no setting shows, each as a sentence
    replaces: list[str | None] = []  # the ids of the runs that on_change="restart" set aside


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew a user's code by a hash of bytecode, which nothing can be compared with."""
    return saved | {
        "format": 2,
        "task": {**saved.get("task", {}), "fingerprint_has_code": True},
        "rewards": [{"task": None, **reward} for reward in saved.get("rewards", [])],
    }


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, GRPO was textbook for every task but `layout`, which had its own aid."""
    aided = {**saved.get("task", {})}.get("name") == "layout"
    aid = "Its earlier steps had an exploration aid that knew the layout task's verbs and options."
    saved, exploration = _with_four_layout_levels(saved), "on" if aided else "off"
    return saved | {
        "format": 4,  # it never had format 3's exploration rule
        "task": {**saved.get("task", {}), "split_by_wording": True},
        "config": {"schedule": "smoke", **saved.get("config", {}), "exploration": exploration},
        "aids": [aid] if aided else [],
    }


def _with_four_layout_levels(saved: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, the layout task had four levels, so a run on all of them has four."""
    config, name = {**saved.get("config", {})}, str({**saved.get("task", {})}.get("name"))
    if "layout" not in name.split("+") or 0 < config.get("levels", 1) <= 4:
        return saved
    return saved | {"config": config | {"levels": 4}, "all_levels": 4}


def _from_format_3(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 3 had another exploration rule. Only GRPO records rewards, so they show if it ran."""
    was_on = {**saved.get("config", {})}.get("exploration", "on") == "on"
    changes = (
        line for change in saved.get("changes", []) for line in {**change}.get("changes", [])
    )
    had_it = saved.get("rewards") and (was_on or any("exploration" in line for line in changes))
    aid = "It was saved under an older exploration rule, which forgave failed replies' penalties."
    return saved | {
        "format": 4,
        "task": {**saved.get("task", {}), "split_by_wording": True},
        "aids": [*saved.get("aids", []), *([aid] if had_it else [])],
    }


_MIGRATIONS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}


def parse(saved: Any, where: object) -> RunRecord:
    """Turn the contents of a run.json into a record. Errors say that it came from `where`."""
    if not (isinstance(saved, dict) and isinstance(saved.get("format"), int)):
        raise KitError(f"The {FILE} in {where} isn't from grpo-kit. Use another folder.")
    if saved["format"] > FORMAT:
        raise KitError(f"{where} was saved by a newer grpo-kit. Upgrade the kit to open it.")
    try:
        while migrate := _MIGRATIONS.get(saved["format"]):
            saved = migrate(saved)
        return RunRecord.model_validate(saved)
    except TypeError:  # a part that a migration reads has the wrong shape
        raise KitError(f"The {FILE} in {where} is damaged. Use another folder.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise KitError(
            f"The {FILE} in {where} is damaged at `{'.'.join(map(str, first['loc']))}`: "
            f"{first['msg']}. Correct it, or use another folder."
        ) from None


def read(folder: Path) -> RunRecord | None:
    """Return a folder's record, or None if no run has started there."""
    if not (saved := read_json(folder / FILE)):
        return None
    found = parse(saved, folder)
    if saved["format"] < 3 and found.all_levels:
        # Another part of a mixture may have more levels, and then the evaluation lists them.
        evaluated = read_json(folder / "eval.json") or {}
        levels = max(found.all_levels, len(evaluated.get("levels", ())))
        config = replace(found.config, levels=levels)
        return found.model_copy(update={"config": config, "all_levels": levels})
    return found


def write(folder: Path, record: RunRecord) -> None:
    write_json(folder / FILE, record.model_dump())
