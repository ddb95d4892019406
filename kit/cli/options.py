"""The options that several commands share."""

from __future__ import annotations

import re
import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any, Literal

from typer import Option

from kit.teacher import Teacher
from kit.types import KitError, Reward

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Prompt = Annotated[str | None, Option(help='For data: the prompt\'s column, or "{A} {B}".')]
Answer = Annotated[str | None, Option(help="For data: the answer's column.")]
Accuracy = Annotated[
    str | None,
    Option(help="For data: exact, numeric, mathematical or similarity. Default: auto"),
]
Rewards = Annotated[
    list[str] | None, Option(help="FILE.py:FUNCTION, in place of the task's rewards. Repeatable.")
]
Tools = Annotated[
    list[str] | None, Option(help="FILE.py:FUNCTION, which the model may call. Repeatable.")
]

Backend = Annotated[
    Literal["unsloth", "transformers"] | None,
    Option(help="The library that loads the model. A run that exists keeps its own."),
]
Precision = Annotated[
    Literal["fp32", "fp16", "bf16"] | None, Option(help="Default: the best for the machine.")
]
LoadIn4bit = Annotated[bool | None, Option(help="Default: when memory needs it.")]
LoraRank = Annotated[int | None, Option(min=1, help="The size of the adapter. Default: 16")]
MaxLength = Annotated[
    int | None, Option(min=1, help="The most tokens in a prompt and its reply. Default: 4096")
]
Server = Annotated[str | None, Option(metavar="URL", help="A vLLM server to sample from.")]
Shard = Annotated[bool | None, Option(help="Split the model's weights among the processes.")]
Teachers = Annotated[
    list[str] | None,
    Option(help="A run, adapter or model, as in RUN,mode=shift,weight=0.5. Repeatable."),
]
Thinking = Annotated[bool | None, Option(help="The chat template's switch. Default: off")]
ChatTemplate = Annotated[
    str | None, Option(help="For a base model: a template's file, or a model to take it from.")
]
OnChange = Annotated[
    Literal["ask", "continue", "restart"], Option(help="What to do if the run was different.")
]


_TEACHER_OPTIONS = {"mode": str, "weight": float, "fade": int, "task": str, "floor": float}


def read_teacher(text: str) -> Teacher | str:
    source, *parts = re.split(r",\s*(?=\w+=)", text)
    if not parts:
        return source
    try:
        pairs = (part.split("=", 1) for part in parts)
        return Teacher(source, **{key: _TEACHER_OPTIONS[key](value) for key, value in pairs})
    except (KeyError, ValueError):
        raise KitError(
            f"Can't read --teacher {text}. After the source, give any of mode, weight, fade, floor "
            "and task, as in runs/small,mode=shift,weight=0.5,fade=40."
        ) from None


def given(**options: Any) -> dict[str, Any]:
    """Keep the options that were given on the command line. The others are None."""
    return {name: value for name, value in options.items() if value is not None}


def load_rewards(sources: list[str] | None) -> list[Reward] | None:
    """Load each --reward. None stands for the task's own rewards."""
    from kit.rewards.source import load_reward

    return [load_reward(source) for source in sources] if sources else None


def progress_output(as_json: bool) -> AbstractContextManager[Any]:
    """With --json, send whatever is printed meanwhile to stderr, so that stdout holds only JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)
