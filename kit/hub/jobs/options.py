"""The options of a job, checked before anything is packed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from kit.config import Config, configure
from kit.hardware import Precision
from kit.secrets import SHORTEST
from kit.types import KitError


class Loading(BaseModel):
    """The arguments of `kit.load_model`."""

    backend: Literal["unsloth", "transformers"] | None = None
    precision: Precision | None = None
    load_in_4bit: bool | None = None
    lora_rank: PositiveInt | None = None
    lora_alpha: PositiveInt | None = None
    max_length: PositiveInt | None = None
    image_size: PositiveInt | None = None
    thinking: bool | None = None
    chat_template: str | None = None
    shard: bool | None = None

    @field_validator("chat_template", mode="before")
    @classmethod
    def _read_its_file(cls, given: Any) -> Any:
        is_file = isinstance(given, str | Path) and os.path.isfile(given)
        return Path(given).read_text("utf-8-sig") if is_file else given


class Options(Loading):
    """What `kit.launch` takes. Any other name is a setting of the run."""

    model_config = ConfigDict(extra="allow")

    model: Any = None
    rewards: Any = None
    teachers: list[Any] = []
    server: bool = False
    task_options: dict[str, Any] | None = None
    flavor: str = "l4x1"
    hours: float | None = Field(None, gt=0, le=24 * 30)
    files: list[Path] = []
    packages: list[str] = []
    secrets: dict[str, str] | None = Field(None, repr=False)
    on_change: Literal["ask", "continue", "restart"] = "ask"

    def loading(self) -> dict[str, Any]:
        return self.model_dump(include=set(Loading.model_fields), exclude_none=True)


def read_options(repo: str, given: dict[str, Any]) -> tuple[Options, Config]:
    """Check what `kit.launch` was given, and separate the job's options from the run's settings."""
    if isinstance(given.get("server"), str):
        raise KitError(
            "A job starts a server of its own, which can read its files. Give server=True."
        )
    try:
        options = Options(**given)
    except ValidationError as error:
        first = error.errors()[0]  # its value isn't shown, since it may be a secret
        raise KitError(f"The option `{first['loc'][0]}` is wrong. {first['msg']}.") from None
    settings, secrets = options.model_extra or {}, options.secrets or {}
    if options.shard and options.load_in_4bit:
        raise KitError("Quantised weights can't be sharded. Drop load_in_4bit or `shard`.")
    config = configure(**{"schedule": "full", **settings, "mirror": repo})
    if settings.get("mirror", "") not in ("", repo) or not config.mirror_private:
        raise KitError("A job mirrors to its own repo, in private. Drop the mirror settings.")
    for package in options.packages:
        try:
            Requirement(package)
        except ValueError:
            raise KitError(f"{package!r} isn't a package. Write NAME or NAME==VERSION.") from None
    for name, value in secrets.items():
        if name == "HF_TOKEN" or not (name.isascii() and name.isidentifier()):
            raise KitError("Name each secret like MY_KEY. HF_TOKEN is sent without being named.")
        if len(value) < SHORTEST:
            raise KitError(f"The secret {name} must have at least {SHORTEST} characters.")
    if config.report_to == "wandb" and "WANDB_API_KEY" not in secrets:
        raise KitError('A job that reports to wandb needs secrets={"WANDB_API_KEY": ...}.')
    return options, config
