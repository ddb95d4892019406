"""The work in one benchmark step, and the least arithmetic that can do it."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass
from typing import Any

from kit.tasks.bins import draw_shape
from kit.types import KitError, Message, Problem, Reward, Step, Task


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    replies: int  # to each prompt
    reply_tokens: int
    fewest_tokens: int  # in a reply

    @classmethod
    def parse(cls, text: str) -> Workload:
        found = re.fullmatch(r"(\d+),(\d+),(\d+),(?:(\d+)-)?(\d+)", text.replace(" ", ""))
        *numbers, fewest, most = map(int, found.groups(found[5])) if found else [0] * 5
        if min(*numbers, fewest) < 1 or numbers[2] < 2 or fewest > most:
            raise KitError(
                f"Can't read the work {text!r}. Give prompts, their tokens, replies to each (at "
                "least 2) and their tokens, as in 2,200,16,8 or 8,80,8,20-300."
            )
        return cls(numbers[0], numbers[1], numbers[2], most, fewest)

    @property
    def lengths(self) -> list[int]:
        """Those of a step's replies, which are evenly spread and the same for every trainer."""
        count, spread = self.prompts * self.replies, self.reply_tokens - self.fewest_tokens
        lengths = [self.fewest_tokens + round(spread * i / (count - 1)) for i in range(count)]
        return random.Random(0).sample(lengths, count)

    def floor_flops(self, config: Any) -> float:
        """Count one forward and one backward pass over each prompt and each reply.

        The weights are frozen, so a backward pass costs as much as a forward one, but twice as
        much in attention. LoRA's own products are left out.
        """
        hidden, layers = config.hidden_size, config.num_hidden_layers
        head = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
        weights = layers * hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        in_prompts = self.prompts * self.prompt_tokens
        in_replies = sum(length - 1 for length in self.lengths)
        products = 4 * weights * (in_prompts + in_replies)
        logits = 4 * hidden * config.vocab_size * (in_replies + self.prompts)
        pairs = in_prompts * self.prompt_tokens / 2
        pairs += sum((length - 1) * (self.prompt_tokens + length / 2) for length in self.lengths)
        return float(products + logits + 12 * queries * layers * pairs)

    def __str__(self) -> str:
        lengths = " to ".join(map(str, sorted({self.fewest_tokens, self.reply_tokens})))
        return (
            f"{self.prompts} prompts of {self.prompt_tokens} tokens, "
            f"{self.replies} replies of {lengths}"
        )


STANDARD = tuple(map(Workload.parse, ("2,200,16,8", "2,1000,8,32", "2,80,8,200", "8,80,8,20-300")))
FOR_A_CARD = Workload.parse("32,80,16,80")


def noise(completions: list[Any], **_: Any) -> list[float]:
    """Random rewards never tie, so skipping tied groups flatters nobody."""
    return [random.random() for _ in completions]


@dataclass(frozen=True)
class _Question:
    text: str
    image: Any = None

    def prompt(self) -> str | list[Message]:
        return (
            [{"role": "user", "content": self.text, "images": [self.image]}]
            if self.image
            else self.text
        )

    def step(self, reply: str) -> Step:
        return Step(done=True)


class RandomWords(Task):
    """Prompts of an exact number of tokens, and with `pictures` a new picture in each."""

    name = "random words"
    credit = "state"
    max_turns = 1
    rewards = (Reward(noise),)

    def __init__(self, tokenizer: Any, work: Workload, pictures: bool = False) -> None:
        self._pictures = pictures
        self.max_new_tokens, self._length = work.reply_tokens, work.prompt_tokens
        pieces = (
            tokenizer.decode([token]).strip() for token in range(300, min(len(tokenizer), 5000))
        )
        self._words = [
            f" {word}"
            for word in pieces
            if word.isalnum()
            and len(tokenizer.encode(f" {word}" * 2, add_special_tokens=False)) == 2
        ]

    def demonstrate(self, env: _Question, rng: random.Random, expert: bool) -> str:
        return "".join(rng.choices(self._words, k=3))

    def start(self, problem: Problem) -> _Question:
        rng = random.Random(problem.seed)
        text = "".join(rng.choices(self._words, k=self._length))
        return _Question(text, draw_shape("star", rng, 512) if self._pictures else None)
