"""Between messages and token ids."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any

from kit.model.template import MARK, REPLY, USER, Template, calling
from kit.model.tree import Tokens
from kit.tools.calls import read_reply
from kit.types import Message, Query, Reply, split_prefill


class Chat:
    def __init__(self, tokenizer: Any, stop: Collection[int], thinking: bool = False) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer, thinking)
        self.thinks = self.template.thinks
        # A template may close a turn with a token that the model's configs don't list.
        added = tokenizer.added_tokens_decoder
        after = self.encode(self._after_reply([USER], []))
        self.end: int = after[0] if after and after[0] in added else tokenizer.eos_token_id
        self.stop = frozenset({*stop, self.end})
        # These are left out of a reply's text. Other special tokens, such as <think>, are in it.
        named = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))
        opening = added.keys() & self.encode(self.render([USER]))[:1]
        self._unwritten = {*named, *opening, *self.stop}

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Tokens, begun: str = "") -> str:
        """Return the text of a reply, after the part of it that was `begun` in the prompt."""
        body = [token for token in ids if token not in self._unwritten]
        if not begun:
            return str(self.tokenizer.decode(body))
        # Some tokenizers drop the space before a text's first word.
        lead = list(self.encode("a"))
        return begun + str(self.tokenizer.decode(lead + body)).partition("a")[2]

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
        if previous is None or not previous.ids:
            text, begun = self.template.prompt(query.messages)
            return self.encode(text), begun
        messages, prefill = split_prefill(query.messages)
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        said = max(i for i in replies if messages[i].get("content") == previous.text)
        # Only the text after the last reply is new. For most templates it doesn't depend on the
        # turns in between, so those aren't rendered again.
        before = messages[: said if self._counts_turns else replies[0]]
        after = messages[said + 1 :]
        text, begun = self.template.begin(self._after_reply(before, after), prefill)
        glue = self.encode(text)
        if _are_results(after):  # the rest of the stand-in call comes before its turn's end
            glue = tuple(dropwhile(lambda token: token not in self.stop, glue)) or glue
        closed = previous.ids[-1] in self.stop and not self.stop.isdisjoint(glue[:1])
        return previous.prompt_ids + previous.ids + glue[closed:], begun

    def reply(self, query: Query, text: str) -> Reply:
        """Return a demonstration in the tokens that the model would have written it in."""
        (prompt, begun), message = self.begin(query), read_reply(text)
        offer = next((m for m in query.messages if m.get("tools")), None)
        if offer and "tool_calls" in message:
            own_form = self.encode(self.template.written([{**offer, **USER}], message))
            text = self.decode(tuple(takewhile(lambda token: token not in self.stop, own_form)))
        rest = self.template.continuation(begun, text)
        return Reply(begun + rest, (*self.encode(rest), self.end), prompt)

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
