"""The tool calls in a reply. They are only ever read as data."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kit.types import Message

_THOUGHT = re.compile(r"(?s)\A.*</think>|\A\s*<think>.*")
# What comes before a call. Llama writes nothing there: its call is a reply that is only JSON.
_OPENING = re.compile(
    r"<\|?tool_calls?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>"
    r'|\A(?=\s*\[?\s*\{\s*"name":\s*"[^"]*",\s*"(?:arguments|parameters)")'
)
_XML_NAME = re.compile(r"\s*<function=([^>\n]+)>")
_XML_ARGUMENT = re.compile(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")


def call_of(name: str, arguments: Mapping[str, Any], number: int = 0) -> dict[str, Any]:
    """Return a call as chat templates take it. Mistral's wants an id of nine characters."""
    function = {"name": name, "arguments": dict(arguments)}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def read_reply(text: str, calls_before: int = 0) -> Message:
    """Return a reply as a message. A call that can't be read is one to a tool with no name."""
    start = thought.end() if (thought := _THOUGHT.match(text)) else 0
    said, *written = _OPENING.split(text[start:])
    found = [call for piece in written for call in _calls_in(piece)]
    calls = [call_of(*call, number) for number, call in enumerate(found, calls_before)]
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": (text[:start] + said).strip(), "tool_calls": calls}


def _calls_in(text: str) -> Sequence[tuple[str, Mapping[str, Any]]]:
    if name := _XML_NAME.match(text):
        return [(name[1], dict(_XML_ARGUMENT.findall(text)))]
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        value = json.JSONDecoder().raw_decode(text.lstrip())[0]
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half of a character
        if calls := [_from_json(item) for item in (value if isinstance(value, list) else [value])]:
            return calls
    return [("", {})]


def _from_json(call: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    arguments = call.get("arguments", call.get("parameters")) or {}
    return str(call["name"]), {**(json.loads(arguments) if type(arguments) is str else arguments)}


def write_reply(message: Message) -> str:
    """Return an assistant's message as text, with its calls in the form that Qwen writes them."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"<tool_call>\n{json.dumps(f, ensure_ascii=False)}\n</tool_call>" for f in functions]
    return "\n".join(filter(None, [message["content"], *calls]))
