"""What run.json holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from kit.config import Config
from kit.runs.files import read_json, write_json
from kit.runs.migration import migrated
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
    image_size: int = 0  # 0 if the model has no vision tower

    def options(self) -> dict[str, Any]:
        """Return the arguments besides `name` with which `load_model` loads this again."""
        optional = ("thinking", "chat_template", "adapter", "image_size")
        unused = {key for key in optional if not getattr(self, key)}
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
    matches_free_text: bool = False  # and accuracy="auto" never gave part marks
    pictures: bool = False  # whether its prompts have some
    rows: int = 0  # to train on; 0 if they never run out, or weren't recorded
    system: str | None = ""
    reply: list[str] | None = None  # each table's `reply` format; None if that wasn't recorded
    example_turns: list[dict[str, Any]] = []
    max_new_tokens: int = 0
    columns: dict[str, Any] = {}  # for a table, the fields of the ColumnMap that it was read with
    labels: list[str] = []  # every answer, if the task is to choose one of them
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
    minutes: float = 0.0  # the budget that it was made for
    is_short: bool = False  # whether lack of time shortened the warm start

    def is_outgrown_by(self, minutes: float) -> bool:
        """Say whether a budget gives more time than this plan had. A budget of 0 is none."""
        if not minutes:
            return bool(self.minutes)
        return minutes > (self.minutes or sum(self.seconds.values()) / 60)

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
    wanted: list[str] = []  # which of stages.BEFORE_GRPO it must have done before GRPO begins
    inherited_steps: int = 0  # of the warm start, taken over from the run that it replaces
    moving_to: int = 0  # N, while the files of the run that it replaces are moving to NAME-oldN


def parse(saved: Any, where: object, levels: int = 0) -> RunRecord:
    """Turn the contents of a run.json into a record. Errors say that it came from `where`.

    `levels` is how many the run was evaluated on, which an older format doesn't record.
    """
    if not (isinstance(saved, dict) and isinstance(saved.get("format"), int)):
        raise KitError(f"The {FILE} in {where} isn't from grpo-kit. Use another folder.")
    if saved["format"] > FORMAT:
        raise KitError(f"{where} was saved by a newer grpo-kit. Upgrade the kit to open it.")
    try:
        return RunRecord.model_validate(
            saved if saved["format"] == FORMAT else migrated(saved, levels)
        )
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
    evaluated = (
        read_json(folder / "eval.json")
        if isinstance(saved, dict) and saved.get("format") in (1, 2)
        else None
    )
    return parse(saved, folder, len((evaluated or {}).get("levels", ())))


def write(folder: Path, record: RunRecord) -> None:
    write_json(folder / FILE, record.model_dump())


def want(folder: Path, step: str) -> None:
    if (saved := read(folder)) and step not in saved.wanted:
        write(folder, saved.model_copy(update={"wanted": [*saved.wanted, step]}))
