"""Between messages and token ids."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from kit.model.tree import Tokens
from kit.types import KitError, Message, Query

_MARK = "\ue000reply\ue000"


class Chat:
    def __init__(self, tokenizer: Any, stop: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.stop = frozenset(stop)
        # A template may close a turn with a token that the model's configs don't list.
        after = self.encode(self._after_reply([{"role": "user", "content": "Hi"}], []))
        closes = bool(after) and after[0] in tokenizer.added_tokens_decoder
        self.end: int = after[0] if closes else tokenizer.eos_token_id
        self.stop |= {self.end}

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Tokens) -> str:
        body = ids[:-1] if ids[-1] in self.stop else ids
        return str(self.tokenizer.decode(list(body), skip_special_tokens=True))

    def prompt(self, query: Query) -> Tokens:
        """Return a query's ids. A conversation extends the very ids that were sampled."""
        previous = query.previous
        if previous is None or not previous.ids:
            return self.encode(self._render(query.messages, True))
        messages, reply = query.messages, {"role": "assistant", "content": previous.text}
        said = next(i for i in reversed(range(len(messages))) if messages[i] == reply)
        # Only the text after the last reply is new. For most templates it doesn't depend on the
        # turns in between, so those aren't rendered again.
        first = next(i for i, message in enumerate(messages) if message["role"] == "assistant")
        before = messages[: said if self._counts_turns else first]
        glue = self.encode(self._after_reply(before, messages[said + 1 :]))
        closed = previous.ids[-1] in self.stop and glue[:1] == (self.end,)
        return previous.prompt_ids + previous.ids + glue[closed:]

    @cached_property
    def _counts_turns(self) -> bool:
        """Say whether the template writes a turn differently later on, as in "Round 2"."""
        user, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}
        return self._after_reply([user], [user]) != self._after_reply([user, reply, user], [user])

    def _after_reply(self, before: list[Message], after: list[Message]) -> str:
        messages = [*before, {"role": "assistant", "content": _MARK}, *after]
        return self._render(messages, bool(after)).partition(_MARK)[2]

    def _render(self, messages: list[Message], ask: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=ask, enable_thinking=False
            )
        except TemplateError as error:
            roles = [message["role"] for message in messages]
            if roles[:2] != ["system", "user"]:
                raise KitError(f"The model's chat template refuses {roles}: {error}") from error
            # Some templates, such as Gemma's, have no system role.
            joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            return self._render([{"role": "user", "content": joined}, *messages[2:]], ask)
        return str(text)
