"""Reads a reply in the model's own format, with Transformers' response parsing."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Calls = Sequence[tuple[str, Mapping[str, Any]]]

_MARKUP = re.compile(r"<[^<>\s]+>")


class Parser:
    """`template` is a response template. `mark` is markup that comes before any call."""

    def __init__(self, template: Mapping[str, Any], mark: str = "") -> None:
        self._template, self._mark = template, mark
        self.reads_calls = False

    @classmethod
    def of(cls, tokenizer: Any, call: str | None, arguments: Mapping[str, Any]) -> Parser | None:
        """Choose the tokenizer's own template, or the one of TRL's that reads a sample `call`.

        TRL would know only the exact text of a chat template, and publishers often edit theirs.
        """
        own = getattr(tokenizer, "response_template", None)
        if call:
            mark = next(iter(_MARKUP.findall(call.partition("echo")[0])), "")
            for parser in (cls(template, mark) for template in ([own] if own else _known())):
                parts = parser.parse(call, tokenizer.eos_token, [{"name": "echo"}])
                if parts and parts[1] == [("echo", arguments)]:
                    parser.reads_calls = True
                    return parser
        return cls(own) if own else None

    def parse(self, text: str, ending: str, tools: Any) -> tuple[str, Calls] | None:
        """Return the answer and the calls of a reply, or None if it has no thought and no call.

        `ending` is its stop token. A reply that was cut off has none, and so makes no call.
        """
        fields = dict(self._template["fields"])
        if not (tools and ending and self._mark in text):  # LFM2 would read `a, f(x)` as a call
            fields.pop("tool_calls", None)
        try:
            message = self._message(text, fields, tools)
            calls = [self._call(call) for call in message.get("tool_calls", ())]
            if calls:
                self._restore_texts(calls, text, fields, tools)
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        if not message.keys() - {"role", "content"}:
            return None
        return str(message.get("content", "")).removesuffix(ending), calls

    def _message(self, text: str, fields: Mapping[str, Any], tools: Any) -> dict[str, Any]:
        from transformers.utils.chat_parsing import parse_response

        template = {**self._template, "fields": fields}
        return dict(parse_response(text, template, prefix="", tools=tools))

    @staticmethod
    def _call(call: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        function = call["function"]
        json.dumps(function, ensure_ascii=False).encode()  # an escape may be half of a character
        return str(function["name"]), {**(function.get("arguments") or {})}

    def _restore_texts(
        self, calls: list[tuple[str, dict[str, Any]]], text: str, fields: Any, tools: Any
    ) -> None:
        """Where arguments are written without quotes, a postcode mustn't become a number."""
        reading = dict(fields["tool_calls"].get("content_args", {}))
        if not reading.pop("value_parser", None):
            return
        as_text = fields | {"tool_calls": fields["tool_calls"] | {"content_args": reading}}
        written = self._message(text, as_text, None)["tool_calls"]
        schemas = {f["name"]: f for f in (tool.get("function", tool) for tool in tools)}
        for (name, arguments), call in zip(calls, written, strict=True):
            properties = (schemas.get(name, {}).get("parameters") or {}).get("properties") or {}
            for key, value in arguments.items():
                if properties.get(key, {}).get("type") == "string" and not isinstance(value, str):
                    arguments[key] = call["function"]["arguments"][key]


def _known() -> list[Mapping[str, Any]]:
    from trl import chat_template_utils

    found = vars(chat_template_utils).values()
    return [value for value in found if isinstance(value, dict) and "fields" in value]
