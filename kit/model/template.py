"""Between messages and text: a model's chat template, and what it can and can't write.

Nothing here knows a model by name. It finds out what a template does by rendering small
conversations with a mark in them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from kit.tools.calls import call_of, read_reply
from kit.types import KitError, Message, split_prefill

MARK = "kit7mark7kit"
USER: Message = {"role": "user", "content": "Hi"}
REPLY: Message = {"role": "assistant", "content": "Hi"}

_SWITCHES = ("enable_thinking", "thinking")  # the second is Granite's and DeepSeek's name for it
# The start of a thought at the end of a prompt. With thinking off, it is closed at once.
_THOUGHT = re.compile(r"<((?:\w+:)?(?:think|thought|reason)\w*)>\s*(</\1>\s*)?\Z")
_ANY_MARKUP = re.compile(r"\s*(<[|｜]\S+?[|｜]>|(<bos>)?<start_of_turn>|(<s>\s*)?\[INST\])")
_TOOLS_AS_TEXT = (Path(__file__).parent / "templates" / "tools.jinja").read_text("utf-8")
_OFFER = ("tools", "runs_tools")  # the keys of a message that are about the whole conversation


def calling(name: str, text: str = "") -> Message:
    return {**REPLY, "content": "", "tool_calls": [call_of(name, {"text": text})]}


def _offering(name: str) -> Message:
    properties = {"text": {"type": "string", "description": "Text."}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": name, "description": "Echo.", "parameters": parameters}
    return {**USER, "tools": [{"type": "function", "function": function}]}


class Template:
    """A tokenizer's chat template. The `tools` of a message are offered to the model."""

    def __init__(self, tokenizer: Any, thinking: bool = False) -> None:
        self.tokenizer, self._said = tokenizer, set[str]()
        self._switches = dict.fromkeys(_SWITCHES, thinking)
        asking = self.apply([{**USER, "content": MARK}], True)
        if MARK not in asking:
            raise KitError("The chat template leaves out the user's message. Give a whole one.")
        self._after_user = asking.partition(MARK)[2]
        opens = bool(self.prompt([USER])[1])
        self.thinks = thinking or opens
        off = dict.fromkeys(_SWITCHES, False)
        if thinking and not opens and self._fill([USER], off) == self.apply([USER], True):
            raise KitError(
                "thinking=True would change nothing, because this model's chat template has no "
                "switch for it. Leave it out, and ask for reasoning in the system prompt."
            )

    def prompt(self, messages: Sequence[Message]) -> tuple[str, str]:
        """Return the text that asks for a reply, and the beginning of the reply that it holds."""
        messages, prefill = split_prefill(messages)
        if marked_up := self._as_written(messages):
            return self.begin(marked_up[0], marked_up[1] + prefill)
        text = self.apply(messages, True)
        if prefill:  # some templates put a space before a reply, but not at the end of a prompt
            spaced = self.apply([*messages, {**REPLY, "content": MARK}]).partition(MARK)[0]
            text = spaced if spaced.rstrip(" ") == text else text
        return self.begin(text, prefill)

    @staticmethod
    def begin(text: str, prefill: str) -> tuple[str, str]:
        """Add a prefill to a prompt. A thought that the prompt leaves open is part of the reply."""
        thought = _THOUGHT.search(text, max(len(text) - 80, 0))
        if thought and prefill.lstrip().startswith(f"<{thought[1]}>"):
            return text[: thought.start()] + prefill, prefill
        return text + prefill, (thought[0] if thought and not thought[2] else "") + prefill

    @staticmethod
    def continuation(begun: str, reply: str) -> str:
        """Return what a model has to write after `begun` to give a reply."""
        if reply.startswith(begun):
            return reply.removeprefix(begun)
        if reply.startswith(begun.rstrip()):
            return reply.removeprefix(begun.rstrip()).lstrip()
        thought = _THOUGHT.search(begun)
        if thought and not thought[2] and f"</{thought[1]}>" not in reply:
            return f"</{thought[1]}>\n\n{reply}"
        return f" {reply.lstrip()}" if re.search(r"[\w:.,]\Z", begun) else reply

    def written(self, before: Sequence[Message], reply: Message) -> str:
        """Return a reply as the template writes it, with the end of its turn."""
        heading = self.apply([*before, {**REPLY, "content": MARK}]).partition(MARK)[0]
        return self.apply([*before, reply]).removeprefix(heading)

    def apply(self, messages: Sequence[Message], ask: bool = False) -> str:
        """Render a conversation, and with `ask` the heading of the next reply."""
        return self._fill(messages, self._switches, ask, self._preamble(messages))

    def source(self, prompt: Sequence[Message]) -> str:
        """Return the template with which other programs write such prompts as the kit does."""
        defaults = [
            f"{{%- if {name} is not defined -%}}{{%- set {name} = {json.dumps(on)} -%}}"
            "{%- endif -%}"
            for name, on in self._switches.items()
            if self._fill([USER], {name: on}) != self._fill([USER], {})
        ]
        return "".join([*defaults, self._preamble(prompt), self._own(_tools_of(prompt))])

    def _own(self, tools: object) -> str:
        return str(self.tokenizer.get_chat_template(tools=tools))

    def _fill(
        self,
        messages: Sequence[Message],
        switches: dict[str, bool],
        ask: bool = True,
        preamble: str = "",
    ) -> str:
        tools = _tools_of(messages)
        try:
            text = self.tokenizer.apply_chat_template(
                [{k: v for k, v in message.items() if k not in _OFFER} for message in messages],
                tools=tools,
                chat_template=preamble + self._own(tools),
                add_generation_prompt=ask,
                tokenize=False,
                **switches,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = [message["role"] for message in messages]
            if roles[:2] != ["system", "user"]:
                raise KitError(f"The model's chat template refuses {roles}: {error}") from error
            # Some templates, such as Gemma's, have no system role.
            system, user, *rest = messages
            joined = {**system, **user, "content": f"{system['content']}\n\n{user['content']}"}
            return self._fill([joined, *rest], switches, ask, preamble)
        return str(text)

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            print(line)

    def _preamble(self, messages: Sequence[Message]) -> str:
        """Return the Jinja that makes up for what the template lacks for these messages' tools."""
        if not any(m.get("tools") or m.get("tool_calls") or m["role"] == "tool" for m in messages):
            return ""
        missing = self._missing
        parts = (part if part == "tools" else f"tool {part}" for part in missing)
        cause = f"leaves out {' and '.join(parts)}"
        runs = any(message.get("runs_tools") for message in messages)
        if runs and "calls" not in missing and not self._calls_are_readable:
            missing, cause = ["tools", "calls", "results"], "has tool calls that the kit can't read"
        if not missing:
            return ""
        self._say_once(
            f"This model's chat template {cause}, so the kit writes them into the conversation as "
            "text. A model that wasn't tuned on that form needs a warm start on transcripts."
        )
        return f"{{%- set missing = {json.dumps(missing)} -%}}{_TOOLS_AS_TEXT}"

    @cached_property
    def _missing(self) -> list[str]:
        result = {"role": "tool", "name": "echo", "tool_call_id": "call00000", "content": MARK}
        trials = {
            "tools": [_offering(MARK)],
            "calls": [_offering("echo"), calling("echo", MARK), {**result, "content": "Hi"}],
            "results": [_offering("echo"), calling("echo"), result],
        }
        shown = []
        for part, messages in trials.items():
            with suppress(KitError):
                if MARK in self._fill(messages, self._switches):
                    shown.append(part)
        return [part for part in trials if part not in shown]

    @cached_property
    def _calls_are_readable(self) -> bool:
        call = calling("echo", "Hi")
        return bool(read_reply(self.written([_offering("echo")], call)) == call)

    def _as_written(self, messages: Sequence[Message]) -> tuple[str, str] | None:
        """If a prompt holds the template's markup already, return it and the reply it begins."""
        text = str(messages[-1].get("content")).lstrip() if messages else ""
        if not text.startswith(("<", "[")):
            return None
        user, assistant = self._headings
        if not (user and user in text):
            if _ANY_MARKUP.match(text):
                self._say_once(
                    "Warning: a prompt seems to hold another model's chat markup, which this "
                    "model reads as the user's words. Give plain text, or a list of messages."
                )
            return None
        if any(message["role"] == "assistant" for message in messages):
            return None
        if len(messages) > 1 or _tools_of(messages):
            raise KitError(
                "A prompt holds chat markup already, so no system message or tools can be added "
                f"to it. Leave those out, or give the prompt as messages. It begins {text[:60]!r}."
            )
        start = self.tokenizer.bos_token or ""
        if self.apply([USER]).startswith(start) and not text.startswith(start):
            text = start + text
        closing, _, opening = self._after_user.partition(assistant)
        before, found, begun = text.rpartition(assistant)
        if not found or user in begun:  # it ends with the user's turn, closed or not
            return text.rstrip().removesuffix(closing.strip()) + self._after_user, ""
        if begun.strip() in ("", opening.strip()):  # a table's reader drops the last line break
            begun = opening
        space = opening if begun.startswith(opening) else begun.removesuffix(begun.lstrip())
        return before + assistant + space, begun.removeprefix(space)

    @cached_property
    def _headings(self) -> tuple[str, str]:
        """Return the markup that starts a user's turn, and that which starts the assistant's."""
        user, reply = {**USER, "content": MARK}, {**REPLY, "content": MARK}

        def heading(between: str, *turns: Message) -> str:
            closing = self.apply(turns).partition(MARK)[2].strip()
            if not between.strip().startswith(closing):  # Phi adds one more token at the very end
                closing = closing.removesuffix(self.tokenizer.eos_token)
            return between.strip().removeprefix(closing).strip() or between.strip()

        before_user = self.apply([USER, reply, user]).split(MARK)[1]
        return heading(before_user, USER, reply), heading(_THOUGHT.sub("", self._after_user), user)


def _tools_of(messages: Sequence[Message]) -> Any:
    return next((message["tools"] for message in messages if message.get("tools")), None)
