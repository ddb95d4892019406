"""Conversations, and the parts of a reply: its thought, its answer and its tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kit.types import Message

# The patterns read text that has no model's parser: a row's answer, a typed example, or a reply
# of a model whose format Transformers doesn't know.
# This is everything up to the end of the last thought, and a thought that never ends.
_THOUGHT = re.compile(
    r"(?is)\A.*(?:</(?:think|reasoning)>|<channel\|>|<\|channel\|>final<\|message\|>)"
    r"|(?:<(?:think|reasoning)>|<\|channel>thought|<\|channel\|>analysis).*"
)
# What comes before a call. Llama writes nothing there: its call is a reply that is only JSON.
_OPENING = re.compile(
    r"<\|?tool_calls?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>"
    r'|\A(?=\s*\[?\s*\{\s*"name":\s*"[^"]*",\s*"(?:arguments|parameters)")'
)


class Parsed(str):
    """A reply as the model wrote it, with the parts that were found in the model's own format."""

    answer: str = ""  # the text, less any thought or call
    calls: Sequence[tuple[str, Mapping[str, Any]]] = ()  # each tool's name and arguments


def with_system(
    prompt: str | Sequence[Message], system: str, examples: Sequence[Message] = ()
) -> list[Message]:
    """Return a prompt as messages, with `system` put before any system message of its own.

    A prompt that is text is asked after the `examples`.
    """
    is_text = isinstance(prompt, str)
    messages: list[Any] = [*examples, {"role": "user", "content": prompt}] if is_text else [*prompt]
    if not system:
        return messages
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([system, *own])}, *messages[len(own) :]]


def split_prefill(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """Take a prefill off a prompt: a last message of the assistant's, which begins the reply."""
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        return messages[:-1], messages[-1]["content"]
    return messages, ""


def continued(prompt: Sequence[Message], reply: str, more: Sequence[Message]) -> list[Message]:
    """Return a conversation after a whole reply and the messages that answer it."""
    return [*split_prefill(prompt)[0], {"role": "assistant", "content": reply}, *more]


def tools_of(messages: Sequence[Message]) -> Any:
    """Return the schemas of the tools that a conversation offers, or None."""
    return next((message["tools"] for message in messages if message.get("tools")), None)


def answer_of(reply: str) -> str:
    """Return a reply without its thought. A reply that stops inside one has no answer."""
    return _THOUGHT.sub("", reply.answer if isinstance(reply, Parsed) else reply)


def call_of(name: str, arguments: Mapping[str, Any], number: int = 0) -> dict[str, Any]:
    """Return a call as chat templates take it. Mistral's wants an id of nine characters."""
    function = {"name": name, "arguments": dict(arguments)}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def read_reply(text: str, calls_before: int = 0) -> Message:
    """Return a reply as a message. A call that can't be read is one to a tool with no name."""
    if isinstance(text, Parsed) and text.calls:
        said, found = text.answer, text.calls
    else:
        answer = answer_of(text)
        said, *written = _OPENING.split(answer)
        found = [call for piece in written for call in _calls_in(piece)]
        said = text.rpartition(answer)[0] + said if found else said
    if not found:
        return {"role": "assistant", "content": text}
    calls = [call_of(*call, number) for number, call in enumerate(found, calls_before)]
    return {"role": "assistant", "content": said.strip(), "tool_calls": calls}


def _calls_in(text: str) -> Sequence[tuple[str, Mapping[str, Any]]]:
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
