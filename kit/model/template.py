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

from kit.messages import call_of, read_reply, split_prefill, tools_of
from kit.model.parser import Parser
from kit.pictures import parts_of
from kit.types import KitError, Message

MARK = "kit7mark7kit"
USER: Message = {"role": "user", "content": "Hi"}
REPLY: Message = {"role": "assistant", "content": "Hi"}

_SWITCHES = ("enable_thinking", "thinking")  # the second is Granite's and DeepSeek's name for it
# The start of a thought at the end of a prompt. With thinking off, it is closed at once.
_THOUGHT = re.compile(r"<((?:\w+:)?(?:think|thought|reason)\w*)>\s*(</\1>\s*)?\Z")
_ANY_MARKUP = re.compile(r"\s*(<[|｜]\S+?[|｜]>|(<bos>)?<start_of_turn>|(<s>\s*)?\[INST\])")
_TOOLS_AS_TEXT = (Path(__file__).parent / "templates" / "tools.jinja").read_text("utf-8")
_OWN_KEYS = ("tools", "runs_tools", "images")  # those of a message that no template should read


def calling(name: str, text: str = "") -> Message:
    return {**REPLY, "content": "", "tool_calls": [call_of(name, {"text": text})]}


def _offering(name: str) -> Message:
    properties = {"text": {"type": "string", "description": "Text."}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": name, "description": "Echo.", "parameters": parameters}
    return {**USER, "tools": [{"type": "function", "function": function}]}


def _result(text: str) -> Message:
    return {"role": "tool", "name": "echo", "tool_call_id": "call00000", "content": text}


def _thinking(thought: str) -> Message:
    return {"reasoning_content": thought, "thinking": thought}  # templates read one or the other


def _split_thought(reply: str) -> tuple[str, str]:
    """Take a thought in <think> tags off the front of a demonstration."""
    found = re.match(r"(?s)\s*<think>(.*?)</think>\s*", reply)
    return (found[1].strip(), reply[found.end() :]) if found else ("", reply)


class Template:
    """A tokenizer's chat template. The `tools` of a message are offered to the model."""

    def __init__(self, tokenizer: Any, thinking: bool = False) -> None:
        self.tokenizer, self._said = tokenizer, set[str]()
        self._switches = dict.fromkeys(_SWITCHES, thinking)
        self._needs_parts = False
        try:  # some templates of models that see take no message that is plain text
            self._needs_parts = MARK not in self.apply([{**USER, "content": MARK}], True)
        except KitError:
            self._needs_parts = True
        asking = self.apply([{**USER, "content": MARK}], True)
        if MARK not in asking:
            raise KitError("The chat template leaves out the user's message. Give a whole one.")
        self._after_user = asking.partition(MARK)[2]
        # What comes between a prompt and an answer: a space, a channel's name or an empty thought.
        self._before_answer = self._around(REPLY | {"content": MARK})[0]
        self.lead = "" if _THOUGHT.search(self._before_answer) else self._before_answer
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
        return self.begin(self.apply(messages, True) + self.lead * bool(prefill), prefill)

    def begin(self, text: str, prefill: str) -> tuple[str, str]:
        """Add a prefill to a prompt. A thought that the prompt leaves open is part of the reply."""
        if self.thought_marks and text.endswith(opening := self.thought_marks[0]):
            return text + prefill, opening + prefill
        thought = _THOUGHT.search(text, max(len(text) - 80, 0))
        if thought and prefill.lstrip().startswith(f"<{thought[1]}>"):
            return text[: thought.start()] + prefill, prefill
        return text + prefill, (thought[0] if thought and not thought[2] else "") + prefill

    def continuation(self, begun: str, reply: str) -> str:
        """Return what a model has to write after `begun` to give a reply, in its own markup."""
        thought, answer = _split_thought(reply)
        if self.thought_marks and (thought or begun == self.thought_marks[0]):
            reply = thought.join(self.thought_marks) + answer
        elif not begun:
            before = self.lead if thought else self._before_answer
            return reply if self._adds_space and not before.strip(" ") else before + reply
        if reply.startswith(begun):
            return reply.removeprefix(begun)
        if reply.startswith(begun.rstrip()):
            return reply.removeprefix(begun.rstrip()).lstrip()
        opened = _THOUGHT.search(begun)
        if opened and not opened[2] and f"</{opened[1]}>" not in reply:
            return f"</{opened[1]}>\n\n{reply}"
        return f" {reply.lstrip()}" if re.search(r"[\w:.,]\Z", begun) else reply

    @cached_property
    def _adds_space(self) -> bool:
        """Say whether the tokenizer puts a space before a text's first word by itself."""
        return " " in self.tokenizer.decode(
            self.tokenizer.encode("a", add_special_tokens=False) * 2
        )

    def written(self, before: Sequence[Message], reply: Message) -> str:
        """Return a reply as the template writes it, with the end of its turn."""
        thought, answer = _split_thought(reply["content"])
        if thought and self.thought_marks:
            reply = reply | _thinking(thought) | {"content": answer}
        whole, (prompt, begun) = self.apply([*before, reply]), self.prompt(before)
        if whole.startswith(prompt):
            return begun + whole.removeprefix(prompt)
        return whole.rpartition(self._headings[1])[2].lstrip()

    @cached_property
    def thought_marks(self) -> tuple[str, str] | None:
        """Return the markup before a thought and after it, unless that is a tag like <think>."""
        thinking = REPLY | _thinking(MARK)
        with suppress(KitError):
            opening, rest = self._around(thinking | {"content": "." + MARK})
            closing, found, _ = rest.partition("." + MARK)
            if not found:  # some templates keep a thought only before a call
                opening, rest = self._around(calling("echo") | _thinking(MARK))
                closing, found, _ = rest.partition(self._around(calling(MARK))[0] or MARK)
            if found and opening.strip() and not _THOUGHT.search(opening):
                return opening, closing
        return None

    @cached_property
    def parser(self) -> Parser | None:
        """Return the parser of this template's replies, if Transformers or TRL has one."""
        call = None
        if "calls" not in self._missing:
            call = self._around(calling("echo", MARK), _offering("echo"))
        return Parser.of(self.tokenizer, call and call[0] + MARK + call[1], {"text": MARK})

    def call_ending(self) -> tuple[str, str]:
        """Return the text after a call's last argument, and what follows it before the result."""
        if {"calls", "results"} & {*self._missing}:
            return "", ""
        turns = [_offering("echo"), calling("echo", MARK), _result("Hi")]
        alone, answered = (self._fill(t, self._switches, False) for t in (turns[:2], turns))
        ending = alone.partition(MARK)[2]
        return ending, answered.partition(MARK)[2].removeprefix(ending)

    def _around(self, reply: Message, user: Message = USER) -> tuple[str, str]:
        """Return what follows a prompt up to the mark in its reply, and what follows the mark."""
        prompt, whole = (self._fill([user, reply][:n], self._switches, n == 1) for n in (1, 2))
        before, found, after = whole.partition(MARK)
        if not found:
            return "", ""
        return before.removeprefix(prompt) if before.startswith(prompt) else "", after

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
        return "".join([*defaults, self._preamble(prompt), self._own(tools_of(prompt))])

    def _own(self, tools: object) -> str:
        return str(self.tokenizer.get_chat_template(tools=tools))

    def _fill(
        self,
        messages: Sequence[Message],
        switches: dict[str, bool],
        ask: bool = True,
        preamble: str = "",
    ) -> str:
        tools = tools_of(messages)
        try:
            text = self.tokenizer.apply_chat_template(
                [*map(self._as_taken, messages)],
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

    def _as_taken(self, message: Message) -> Message:
        taken = {key: value for key, value in message.items() if key not in _OWN_KEYS}
        if message.get("images") or (self._needs_parts and message.get("content") is not None):
            taken["content"] = parts_of(message)
        return taken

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
        if self._needs_parts:
            raise KitError(f"This model's chat template {cause}, so it can't be given tools.")
        self._say_once(
            f"This model's chat template {cause}, so the kit writes them into the conversation as "
            "text. A model that wasn't tuned on that form needs a warm start on transcripts."
        )
        return f"{{%- set missing = {json.dumps(missing)} -%}}{_TOOLS_AS_TEXT}"

    @cached_property
    def _missing(self) -> list[str]:
        trials = {
            "tools": [_offering(MARK)],
            "calls": [_offering("echo"), calling("echo", MARK), _result("Hi")],
            "results": [_offering("echo"), calling("echo"), _result(MARK)],
        }
        shown = []
        for part, messages in trials.items():
            with suppress(KitError):
                if MARK in self._fill(messages, self._switches):
                    shown.append(part)
        return [part for part in trials if part not in shown]

    @cached_property
    def _calls_are_readable(self) -> bool:
        written = "Hi".join(self._around(calling("echo", MARK), _offering("echo")))
        by_pattern = read_reply(written).get("tool_calls") == calling("echo", "Hi")["tool_calls"]
        return by_pattern or bool(self.parser and self.parser.reads_calls)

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
        if len(messages) > 1 or tools_of(messages):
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
