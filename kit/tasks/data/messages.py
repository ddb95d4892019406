"""The chat messages and tool schemas in a table's cells, and the cells that a model can't read."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kit.messages import write_reply
from kit.pictures import joined
from kit.tasks.data.columns import named
from kit.tasks.data.values import Embedded, Record, json_value, python_value, unpadded
from kit.types import KitError, Message

_OTHER_NAMES = {
    "system": "developer",
    "user": "human prompter",
    "assistant": "gpt chatgpt model bot ai function_call tool_call",
    "tool": "function observation tool_response function_response tool_result ipython",
}
_ROLES = {name: role for role, names in _OTHER_NAMES.items() for name in (role, *names.split())}
_MEDIA = ("image", "img", "picture", "photo", "audio", "video", "pixel_values")
# A decoder as Python prints it, a data URL, or the name of a media file.
_MEDIA_VALUE = re.compile(
    r"(?i)<(torchcodec|datasets)\.|data:(image|audio|video)/"
    r"|\S+\.(png|jpe?g|gif|webp|wav|mp3|flac|mp4)$"
)


def messages_in(value: Any, where: str) -> list[Message] | None:
    """Return a cell's chat messages, or None if it holds something else."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content|from)"', value):
        value = _parsed(value, where, "chat messages")
    elif isinstance(value, str) and re.match(r"\[\{'(role|content|from|value)'", value):
        value = python_value(value)
        if isinstance(value, str):
            raise KitError(f"{where} looks like chat messages that pandas saved, but is cut short.")
    if not (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return None
    messages: list[Message] = []
    for item in value:
        message = _message(item if isinstance(item, Mapping) else {}, where)
        only_calls = message.get("tool_calls") and not message["content"]
        if only_calls and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def reply_in(answer: Any, where: str) -> Any:
    """Return the text of an answer that is given as messages, and any other answer as it is."""
    last = answer[-1] if isinstance(answer, list) and answer else None
    if isinstance(last, dict) and "role" not in last:
        return last.get("content", answer)
    if isinstance(last, dict) or (isinstance(answer, str) and re.search("[\"']role[\"']", answer)):
        with suppress(KitError):  # it may be JSON that is itself the answer
            if (messages := messages_in(answer, where)) and messages[-1]["role"] == "assistant":
                return write_reply(messages[-1])
    return answer


def _message(parts: Mapping[str, Any], where: str) -> Message:
    role, content = parts.get("role", parts.get("from")), parts.get("content", parts.get("value"))
    calls = parts.get("tool_calls") or list(filter(None, [parts.get("function_call")]))
    images = []
    if isinstance(content, list):
        try:
            whole = joined({"role": role, "content": content})
        except KitError as error:
            raise KitError(f"{where} can't be used. {error}") from None
        content, images = whole["content"], whole.get("images", [])
    if calls and content is None:
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise KitError(f'{where} has a message without a "role" and a text "content".')
    if (role := role.lower()) not in _ROLES:  # a chat template would leave it out in silence
        raise KitError(
            f"{where} has a message from `{role[:40]}`. Rename that role to one of: "
            f"{', '.join(_OTHER_NAMES)}."
        )
    if role.endswith("_call"):  # its text is one call, or a list of them
        made = _parsed(content, where, "a tool call")
        calls, content = made if isinstance(made, list) else [made], ""
    message: Message = {"role": _ROLES[role], "content": content}
    message |= {"images": images} if images else {}
    if message["role"] == "tool":
        message |= {key: parts[key] for key in ("name", "tool_call_id") if parts.get(key)}
    if calls:
        listed = _parsed(calls, where, "tool calls")
        message["tool_calls"] = [_call(call, where) for call in listed]
    return message


def _call(call: Any, where: str) -> dict[str, Any]:
    """Return a call as templates take it. OpenAI's form has the arguments as JSON text."""
    if not (function := _function(call)):
        raise KitError(f'{where} has a tool call without a "name".')
    arguments = _parsed(function.get("arguments") or {}, where, "a tool call's arguments")
    own_id = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**own_id, "type": "function", "function": function}


def tools_in(row: Record) -> list[dict[str, Any]]:
    """Return the schemas in a row's `tools`. Anything else there, such as "saw", is plain data."""
    for column in named(row, ["tools", "functions"]):
        listed = row[column]
        with suppress(KitError):
            listed = _parsed(listed, column, "tools")
            if isinstance(listed, list) and listed:
                functions = [_function(_parsed(tool, column, "a tool")) for tool in listed]
                if all(functions):
                    return [{"type": "function", "function": function} for function in functions]
    return []


def _function(item: Any) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, dict) else None
    return unpadded(function) if isinstance(function, dict) and function.get("name") else {}


def _parsed(value: Any, where: str, what: str) -> Any:
    try:
        return json_value(json.loads(value), where) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise KitError(f"{where} looks like {what}, but isn't JSON: {error}.") from None


def unusable_columns(rows: Sequence[Record]) -> list[str]:
    """Name the columns that can't reach the model: media, and options for its template."""

    def is_media(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(is_media, [*value.values()] if isinstance(value, dict) else value[:1]))
        is_named = isinstance(value, str) and bool(_MEDIA_VALUE.match(value[:300]))
        return is_named or isinstance(value, Embedded)

    filled = dict.fromkeys(name for row in rows for name, value in row.items() if value)
    by_name = named(filled, [*_MEDIA, "chat_template_kwargs"])
    return [c for c in filled if c in by_name or any(is_media(row.get(c)) for row in rows[:100])]
