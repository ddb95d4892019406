"""Every setting of a run, declared once for the notebook, the command line, Jobs and the manual."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo

from kit import passthrough
from kit.types import KitError, Sampling, Task


def _setting(default: Any, help: str, *, free: bool = False, **bounds: Any) -> Any:
    """Declare a setting. A `free` one may change in mid-run, as it doesn't alter what is learned.

    A number may not be negative unless its bounds say so.
    """
    if type(default) in (int, float):
        bounds.setdefault("ge", 0)
    extra: dict[str, Any] = {"free": free, **bounds}
    strict = None if isinstance(default, str) else True  # so that "5" isn't read as a number
    return Field(default, description=help, strict=strict, json_schema_extra=extra, **bounds)


@dataclass(frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Config:
    """The settings of a run. The defaults are the `smoke` schedule, where the planner starts."""

    schedule: Literal["auto", "smoke", "full"] = _setting(
        "auto", "A set of defaults, which auto plans for the task. What you give wins."
    )
    seed: int = _setting(0, "Seeds the adapter, the training problems and sampling.")
    minutes: float = _setting(0.0, "A time budget for the whole run; 0 sets none.", free=True)

    warm_start_steps: int = _setting(36, "Steps of supervised training before GRPO; 0 skips them.")
    warm_start_batch: int = _setting(3, "Prompts in each step of the warm start.", ge=1)
    warm_start_learning_rate: float = _setting(5e-4, "The warm start's rate, which falls to 0.")
    warm_start_lora_plus: float = _setting(
        1.0, "How many times faster LoRA's B matrices learn than its A matrices (LoRA+).", ge=1
    )
    warm_start_validate_every: int = _setting(
        0,
        "Steps between the warm start's validations, which end it once it stalls; 0 is never.",
        free=True,
    )
    demonstrations: Literal["format", "expert", "none"] = _setting(
        "format", "What the warm start imitates: random legal replies, true ones, or nothing."
    )

    steps: int = _setting(100, "GRPO steps. Raise it to train a finished run further.", free=True)
    groups: int = _setting(6, "Prompts in each GRPO step.", ge=1)
    group_size: int = _setting(16, "Replies that are sampled for each prompt and compared.", ge=2)
    learning_rate: float = _setting(3e-4, "The learning rate of GRPO.")
    lr_schedule: Literal["constant", "linear"] = _setting(
        "constant", "Whether the learning rate stays level or falls to 0."
    )
    warmup_steps: int = _setting(4, "Steps over which the learning rate rises to its full value.")
    beta: float = _setting(0.0, "The weight of the KL penalty for moving away from the warm start.")
    loss_type: Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"] = (
        _setting("dapo", "Which of TRL's losses to use.")
    )
    scale_rewards: Literal["group", "batch", "none"] = _setting(
        "batch", "Whose standard deviation the advantages are divided by."
    )
    mask_truncated: bool = _setting(False, "Leave replies that were cut off out of the loss.")
    exploration: Literal["on", "off"] = _setting(
        "on", "Whether to search harder for rare good replies at first; off is textbook GRPO."
    )
    imitation: bool = _setting(False, "Where a whole group fails, learn from the true reply too.")
    trl: dict[str, JsonValue] = _setting({}, "Arguments of TRL's GRPOConfig that have no setting.")

    max_new_tokens: int = _setting(0, "The most tokens in a reply; 0 takes the task's own limit.")
    temperature: float = _setting(1.0, "The sampling temperature in training.", ge=0.01)
    top_p: float = _setting(
        1.0, "Sample from the likeliest tokens that make up this probability.", ge=0.01, le=1
    )
    top_k: int = _setting(0, "Sample from this many of the likeliest tokens; 0 allows all.")

    levels: int = _setting(1, "How many of the task's levels of difficulty to use; 0 uses all.")
    states: int = _setting(0, "How many different prompts to train on; 0 sets no limit.")
    curriculum: Literal["adaptive", "uniform"] = _setting(
        "uniform", "Whether the level follows the model's success, or all are drawn evenly."
    )
    redraws: int = _setting(0, "How many times to replace groups whose rewards are all equal.")

    eval_episodes: int = _setting(
        64, "Held-out problems for each evaluation seed; 0 skips evaluation.", free=True
    )
    eval_seeds: int = _setting(1, "How many sets of held-out problems to play.", free=True, ge=1)
    eval_best_of: int = _setting(
        1, "Above 1, also report the best of this many replies.", free=True, ge=1
    )
    eval_temperature: float = _setting(
        0.0, "The temperature in evaluation; 0 takes the likeliest token.", free=True
    )
    validate_every: int = _setting(40, "Steps between validations; 0 is never.", free=True)
    validation_episodes: int = _setting(16, "Problems in each validation.")
    keep_best: bool = _setting(
        False, "End with the weights that validate best, the warm start's included.", free=True
    )
    patience: int = _setting(
        0,
        "Stop after this many validations with no gain, or once all is solved; 0 is never.",
        free=True,
    )

    batch_tokens: int = _setting(
        0, "The most tokens in one backward pass; 0 suits it to the hardware.", free=True
    )
    gradient_checkpointing: bool = _setting(
        False, "Recompute activations, where larger batches then save time.", free=True
    )
    save_every: int = _setting(20, "Steps between checkpoints; 0 is never.", free=True)
    save_minutes: float = _setting(5.0, "Minutes between checkpoints; 0 is never.", free=True)
    keep_checkpoints: int = _setting(
        2, "How many recent checkpoints to keep, besides the best.", free=True, ge=2
    )
    guards: bool = _setting(True, "Stop a run that has collapsed or stalled.", free=True)
    mirror: str = _setting("", "A Hub repo to keep a copy of the run in.", free=True)
    mirror_private: bool = _setting(True, "Whether that repo must be private.", free=True)
    report_to: str = _setting("none", "A logger for TRL, such as wandb or tensorboard.", free=True)

    @model_validator(mode="wrap")
    @classmethod
    def _explained(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            if not (mistake := error.errors()[0])["loc"]:
                raise
            raise KitError(_explain(str(mistake["loc"][0]), mistake["input"])) from None

    def __post_init__(self) -> None:
        for name, value in self.trl.items():
            own_schedule = name == "lr_scheduler_type" and value not in ("constant", "linear")
            ours = TRL_NAMES.get(name, name)
            if ours in SETTINGS and not own_schedule:
                raise KitError(f"`{name}` has a setting in the kit. Give `{ours}`, outside `trl`.")
            if why := passthrough.refusal(name):
                raise KitError(f"The setting `trl` has `{name}`, which can't take effect: {why}.")

    def sampling(self, task: Task) -> Sampling:
        limit = self.max_new_tokens or task.max_new_tokens
        min_p: Any = self.trl.get("min_p") or 0.0
        return Sampling(limit, self.temperature, self.top_p, self.top_k, min_p)

    def levels_of(self, task: Task) -> int:
        return min(self.levels or task.levels, task.levels)


SETTINGS: Mapping[str, FieldInfo] = vars(Config)["__pydantic_fields__"]
_DECLARED: Mapping[str, Any] = {name: field.json_schema_extra for name, field in SETTINGS.items()}
FREE_TO_CHANGE = frozenset(name for name in SETTINGS if _DECLARED[name]["free"])

SCHEDULES: Mapping[str, Mapping[str, Any]] = {
    "auto": {},
    "smoke": {},
    "full": {
        "warm_start_steps": 1200,
        "warm_start_batch": 2,
        "warm_start_learning_rate": 4e-4,
        "demonstrations": "expert",
        "groups": 4,
        "learning_rate": 1e-4,
        "lr_schedule": "linear",
        "warmup_steps": 10,
        "levels": 0,
        "curriculum": "adaptive",
        "eval_episodes": 32,
        "eval_seeds": 3,
        "validate_every": 50,
    },
}

TRL_NAMES = {
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_train_epochs": "steps",
    "per_device_train_batch_size": "groups",
    "gradient_accumulation_steps": "groups",
    "generation_batch_size": "groups",
    "lr_scheduler_type": "lr_schedule",
    "warmup_ratio": "warmup_steps",
    "mask_truncated_completions": "mask_truncated",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "eval_steps": "validate_every",
    "hub_model_id": "mirror",
}


def configure(saved: Config | None = None, /, **settings: Any) -> Config:
    """Lay `settings` over a run's saved ones, or over their schedule's if that is another.

    Steps that are asked for are all taken, even if the run was planned to stop early.
    """
    if saved and settings.get("schedule", saved.schedule) == saved.schedule:
        stops = {"steps": "patience", "warm_start_steps": "warm_start_validate_every"}
        in_full: dict[str, Any] = {stop: 0 for steps, stop in stops.items() if steps in settings}
        return Config(**asdict(saved) | in_full | settings)
    return Config(**{**SCHEDULES.get(str(settings.get("schedule", "auto")), {}), **settings})


def allowed(name: str) -> str:
    """Say which values a setting takes."""
    kind, declared = SETTINGS[name].annotation, _DECLARED[name]
    if get_origin(kind) is dict:
        return "a mapping of names to JSON values"
    if choices := get_args(kind):
        return f"one of {', '.join(choices)}"
    if kind in (bool, str):
        return "True or False" if kind is bool else "text"
    most = f" and at most {declared['le']}" if "le" in declared else ""
    return f"a {'whole number' if kind is int else 'number'} of at least {declared['ge']}{most}"


def _explain(name: str, value: object) -> str:
    if name in SETTINGS:
        return f"The setting `{name}` is {value!r}, but it must be {allowed(name)}."
    if ours := TRL_NAMES.get(name):
        return f"`{name}` is a setting of TRL's. Use `{ours}` here: {SETTINGS[ours].description}"
    if name in ("server", "shard"):
        return f"`{name}` isn't saved with a run. Give it to kit.load_model."
    close = difflib.get_close_matches(name, SETTINGS, n=1)
    fix = f"Did you mean `{close[0]}`?" if close else f"The settings: {', '.join(SETTINGS)}."
    return (
        f"There is no setting `{name}`. {fix} Give an argument of TRL's as trl={{{name!r}: ...}}."
    )
