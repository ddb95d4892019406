"""Messages to a model's tokens, and a reply's tokens to its thought, text and calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING, Any

from kit.hardware import Hardware
from kit.messages import Parsed, read_reply, split_prefill, tools_of
from kit.model.template import MARK, REPLY, USER, Template, calling
from kit.model.tree import Tokens
from kit.pictures import check_filled, pictures_in
from kit.types import KitError, Message, Query, Reply

if TYPE_CHECKING:
    from kit.model.vision import Vision


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        stop: Collection[int],
        thinking: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self.vision = vision
        self.tokenizer, self.template = tokenizer, Template(tokenizer, thinking)
        self.thinks = self.template.thinks
        # A template may close a turn with a token that the model's configs don't list. In some,
        # nothing closes it but the heading of the next turn.
        added = self._added = frozenset(tokenizer.added_tokens_decoder)
        self._closes_turns = bool(self._after_reply([USER], []).strip())
        after = self.encode(self._after_reply([USER], [] if self._closes_turns else [USER]))
        self.end: int = after[0] if after and after[0] in added else tokenizer.eos_token_id
        self.stop = frozenset({*stop, self.end})
        ending, following = map(self.encode, self.template.call_ending())
        last = ending[-1:] if self._closes_turns else following[:1]
        self._call_end = self.end
        if self.stop.isdisjoint(ending) and last and last[0] in added:
            self._call_end, self.stop = last[0], self.stop | {last[0]}
        # These are left out of a reply's text. Other special tokens, such as <think>, are in it.
        named = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))
        opening = added.intersection(self.encode(self.render([USER]))[:1])
        self._unwritten = {*named, *opening, *self.stop}

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def _with_pictures(self, text: str, messages: Sequence[Message]) -> Tokens:
        pictures = pictures_in(messages)
        return self.vision.encode(text, pictures) if self.vision and pictures else self.encode(text)

    def decode(self, ids: Tokens, begun: str = "") -> str:
        """Return the text of a reply, after the part of it that was `begun` in the prompt."""
        body = [token for token in ids if token >= 0 and token not in self._unwritten]
        if not begun:
            return str(self.tokenizer.decode(body)).removeprefix(self.template.lead)
        # Some tokenizers drop the space before a text's first word.
        lead = list(self.encode("a"))
        return begun + str(self.tokenizer.decode(lead + body)).partition("a")[2]

    def read(self, query: Query, ids: Tokens, begun: str = "") -> str:
        """Return the text of a reply. If it has a thought or calls, they are parsed here, once."""
        text, parser, marks = (
            self.decode(ids, begun),
            self.template.parser,
            self.template.thought_marks,
        )
        if not (parser or marks):
            return text
        whole = begun + self.tokenizer.decode(ids)
        ending = self.tokenizer.decode(ids[-1:]) if ids[-1] in self.stop else ""
        parsed = Parsed(text)
        if parser and (parts := parser.parse(whole, ending, tools_of(query.messages))):
            parsed.answer, parsed.calls = parts
        elif marks and whole.startswith(marks[0]):
            parsed.answer = whole.removesuffix(ending).partition(marks[1])[2]
        else:
            return text
        return parsed

    def render(self, messages: Sequence[Message], ask: bool = True) -> str:
        """Return a conversation as text. With `ask`, it is the prompt for the next reply."""
        return self.template.prompt(messages)[0] if ask else self.template.apply(messages)

    def prompt(self, query: Query) -> Tokens:
        return self.begin(query)[0]

    def begin(self, query: Query) -> tuple[Tokens, str]:
        """Return a query's ids, and the beginning of the reply that they hold.

        A conversation extends the very ids that were sampled.
        """
        previous = query.previous
        check_filled(query.messages)
        if not self.vision and pictures_in(query.messages):
            raise KitError(
                f"A prompt has a picture, and this model can't see. Load one that can, such as "
                f'{Hardware.default_vision_model}. To leave out those of a table, give image="".'
            )
        if previous is None or not previous.ids:
            text, begun = self.template.prompt(query.messages)
            return self._with_pictures(text, query.messages), begun
        messages, prefill = split_prefill(query.messages)
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        said = max(i for i in replies if messages[i].get("content") == previous.text)
        # Only the text after the last reply is new. For most templates it doesn't depend on the
        # turns in between, so those aren't rendered again.
        before = messages[: said if self._counts_turns else replies[0]]
        after = messages[said + 1 :]
        lead = self.template.lead * bool(prefill)
        text, begun = self.template.begin(self._after_reply(before, after) + lead, prefill)
        glue = self._with_pictures(text, after)
        if _are_results(after):  # the rest of the stand-in call comes before its turn's end
            glue = tuple(dropwhile(lambda token: token not in self.stop, glue)) or glue
        # The stop token that was sampled stands for the one with which the template ends a turn.
        last, closer = previous.ids[-1], glue[:1]
        is_closer = self._closes_turns and self._added.intersection(closer)
        closed = last in self.stop and (closer == (last,) or bool(is_closer))
        return previous.prompt_ids + previous.ids + glue[closed:], begun

    def reply(self, query: Query, text: str) -> Reply:
        """Return a demonstration in the tokens that the model would have written it in."""
        (prompt, begun), message = self.begin(query), read_reply(text)
        offer = next((m for m in query.messages if m.get("tools")), None)
        if offer and "tool_calls" in message:
            own_form = self.template.written([{**offer, **USER}], message)
            rest = self.encode(self.template.continuation(begun, own_form) if begun else own_form)
            ids = (*takewhile(lambda token: token not in self.stop, rest),)
            ids += rest[len(ids) : len(ids) + 1] or (self._call_end,)
        else:
            ids = (*self.encode(self.template.continuation(begun, text)), self.end)
        return Reply(self.read(query, ids, begun), ids, prompt)

    @cached_property
    def _counts_turns(self) -> bool:
        """Say whether the template writes a turn differently later on, as in "Round 2"."""
        return self._after_reply([USER], [USER]) != self._after_reply([USER, REPLY, USER], [USER])

    def _after_reply(self, before: Sequence[Message], after: Sequence[Message]) -> str:
        """Return the text that follows a reply. Some templates write a result only after a call."""
        reply = {**REPLY, "content": MARK}
        if _are_results(after):
            reply = calling(after[0].get("name", ""), MARK)
        return self.template.apply([*before, reply, *after], bool(after)).partition(MARK)[2]


def _are_results(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[0]["role"] == "tool"
