"""Give a reward function the arguments it names, in the plain style or in TRL's."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, SupportsIndex

from kit.pictures import Picture, parts_of, pictures_in, without_pictures
from kit.types import KitError, Message, Reward, Sample

Opener = Callable[[Picture], Any]

_LONGEST_SIDE = 2048  # of a picture that a reward gets


class RewardError(KitError):
    """A reward could not score a sample."""


class _Letter(str):
    """The first or last character of a `_Text`, which can also be read as a chat message."""

    message: Mapping[str, str]

    def __getitem__(self, key: SupportsIndex | slice | str) -> str:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: str | None = None) -> str | None:
        return self.message.get(key, default)


class _Text(str):
    """Text that also answers `text[0]["content"]` and `text[-1]["content"]`.

    TRL passes text for text prompts and messages for chat prompts, and a published reward expects
    one or the other. A CSV holds only text, so this lets both kinds run on it.
    """

    role = "assistant"

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if key not in (0, -1):
            return super().__getitem__(key)
        letter = _Letter(super().__getitem__(key) if self else "")
        letter.message = {"role": self.role, "content": str(self)}
        return letter


class _Prompt(_Text):
    role = "user"


@dataclass(frozen=True)
class Signature:
    """What a function asks for. `batched` is TRL's style: one call scores every sample."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_rest: bool
    batched: bool


def signature_of(reward: Reward) -> Signature:
    try:
        parameters = inspect.signature(reward.function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = {p.name for p in named}
    takes_rest = any(p.kind is p.VAR_KEYWORD for p in parameters)
    batched = "completion" not in names and (
        bool(names & {"completions", "prompts"})
        or (takes_rest and names <= {"completion_ids", "trainer_state", "log_metric", "log_extra"})
    )
    return Signature(
        required=tuple(p.name for p in named if p.default is p.empty),
        optional=tuple(p.name for p in named if p.default is not p.empty),
        takes_rest=takes_rest,
        batched=batched,
    )


def prompt_text(sample: Sample) -> str:
    """Return what the user last said."""
    said = [message["content"] for message in sample.prompt if message["role"] == "user"]
    return without_pictures(said[-1]) if said else ""


def describe(sample: Sample) -> str:
    def short(text: str) -> str:
        return repr(text if len(text) <= 200 else f"{text[:120]} ... {text[-70:]}")

    return f"  prompt: {short(prompt_text(sample))}\n  reply:  {short(sample.reply.text)}"


def _columns(samples: Sequence[Sample]) -> list[str]:
    names = dict.fromkeys(name for sample in samples for name in sample.columns)
    return [name for name in names if name not in ("prompt", "completion", "completion_ids")]


def _identifier(column: str) -> str:
    return re.sub(r"\W+", "_", column.strip()).casefold()


def column_of(row: Mapping[str, Any], column: str, reward: str, instead: str) -> Any:
    """Return the value that a built-in reward was told to read. `instead` could replace it."""
    for name in (column, *row):
        if name in row and _identifier(name) == _identifier(column):
            return row[name]
    columns = [n for n in row if n not in ("prompt", "completion_ids", "truncated")]
    raise RewardError(
        f"Reward `{reward}` reads the column `{column}`, but the task's other columns are: "
        f'{", ".join(columns) or "none"}. Give it column="NAME", or {instead}.'
    )


def _copied(value: Any, opened: Opener) -> Any:
    """Copy a column's lists and dicts, so that a reward that changes them spoils no other call.

    Pictures become PIL images, and a message that has some takes TRL's form.
    """
    if isinstance(value, Picture):
        return opened(value)
    if type(value) is dict and "role" in value and value.get("images"):
        value = {"role": value["role"], "content": parts_of(value)}
    if type(value) is dict:
        return {key: _copied(item, opened) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_copied(item, opened) for item in value)
    return value


def _opener() -> Opener:
    return functools.cache(lambda picture: picture.open(_LONGEST_SIDE))


def _pictures(sample: Sample) -> dict[str, Any]:
    """Offer a prompt's pictures under TRL's names, wherever they came from."""
    pictures = pictures_in(sample.prompt)
    return {"image": pictures[-1], "images": pictures} if pictures else {}


def _select(
    reward: Reward, signature: Signature, offered: Mapping[str, Any], sample: Sample, opened: Opener
) -> dict[str, Any]:
    """Pick a function's arguments. The column `Gold Label` also supplies `gold_label`."""
    chosen = dict(offered) if signature.takes_rest else {}
    for name in (*signature.required, *signature.optional):
        alike = (column for column in offered if _identifier(column) == name.casefold())
        column = name if name in offered else next(alike, None)
        if column is not None:
            chosen[name] = offered[column]
        elif name in signature.required:
            columns = _columns([sample])
            has = f"has the columns {', '.join(columns)}" if columns else "has no columns"
            example = "answer" if "answer" in columns else "COLUMN"
            raise RewardError(
                f"Reward `{reward.name}` asks for `{name}`, but the task {has}.\n"
                "Rename the argument (the reply is `completion`), give it a default, or pass "
                f'columns={{"{name}": "{example}"}} to load_task.\n{describe(sample)}'
            )
    return {name: _copied(value, opened) for name, value in chosen.items()}


def plain_arguments(
    reward: Reward, signature: Signature, samples: Sequence[Sample]
) -> list[dict[str, Any]]:
    """Return each sample's arguments. A column that only some samples have is None in the rest."""
    absent = {name: None for name in _columns(samples) if name not in signature.optional}
    opened = _opener()
    return [
        _select(
            reward,
            signature,
            {
                **absent,
                **_pictures(sample),
                **sample.columns,
                "completion": sample.reply.text,
                "prompt": prompt_text(sample),
                "completion_ids": list(sample.reply.ids),
                "truncated": sample.reply.truncated,
            },
            sample,
            opened,
        )
        for sample in samples
    ]


def _is_text(sample: Sample) -> bool:
    if "tool_messages" in sample.columns or pictures_in(sample.prompt):
        return False
    if "prompt" in sample.columns:
        return isinstance(sample.columns["prompt"], str)
    return len(sample.prompt) == 1


def _as_messages(sample: Sample) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the completion. As in TRL, that holds any calls and their results."""
    reply = {"role": "assistant", "content": sample.reply.text}
    completion = sample.columns.get("tool_messages") or [reply]
    return sample.prompt[: len(sample.prompt) + 1 - len(completion)], completion


def _ignore(*args: object, **kwargs: object) -> None:
    """Stand in for TRL's loggers outside training."""


def batch_arguments(
    reward: Reward, signature: Signature, samples: Sequence[Sample], trainer: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keywords that TRL's trainer would pass."""
    rows = [{**_pictures(sample), **sample.columns} for sample in samples]
    names = [*_columns(samples), *(name for sample in samples for name in _pictures(sample))]
    offered: dict[str, Any] = {
        name: [row.get(name) for row in rows] for name in dict.fromkeys(names)
    }
    if all(_is_text(sample) for sample in samples):
        offered["prompts"] = [_Prompt(prompt_text(sample)) for sample in samples]
        offered["completions"] = [_Text(sample.reply.text) for sample in samples]
    else:
        offered["prompts"], offered["completions"] = map(
            list, zip(*map(_as_messages, samples), strict=True)
        )
    offered["completion_ids"] = [list(sample.reply.ids) for sample in samples]
    offered["trainer_state"] = SimpleNamespace(
        global_step=0, max_steps=1, epoch=0.0, num_train_epochs=1, log_history=[]
    )
    offered["log_metric"] = offered["log_extra"] = _ignore
    return _select(reward, signature, {**offered, **trainer}, samples[0], _opener())
