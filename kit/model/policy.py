"""A LoRA model as a policy."""

from __future__ import annotations

import reprlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch

from kit.hardware import Hardware
from kit.messages import continued, read_reply, with_system
from kit.model import adapter
from kit.model.batching import Budget
from kit.model.engine import Engine
from kit.model.general import GeneralEngine
from kit.model.renderer import Renderer
from kit.model.sampler import Recording, Sampler
from kit.model.scorer import Scorer
from kit.model.tree import Tokens
from kit.pictures import Picture, joined, placed
from kit.progress import FractionalBar
from kit.seeds import seed_of
from kit.tools.toolbox import Toolbox, Tools
from kit.types import KitError, Message, Policy, Query, Reply, Reward, Sampling, TooLong

Prompt = str | Sequence[Message]


@dataclass(frozen=True)
class Loaded:
    """How a model was loaded. `fallbacks` says what was given up to make it work, and why."""

    name: str
    backend: str
    precision: str
    load_in_4bit: bool
    hardware: Hardware
    max_length: int
    fallbacks: tuple[str, ...] = ()
    thinking: bool = False
    chat_template: str = ""  # if it isn't the model's own
    adapter: str = ""  # the user's own, which training starts from
    adapter_fingerprint: str = ""
    image_size: int = 512
    shards: int = 1  # how many processes its weights are split among


def _checked(prompt: object, number: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    messages = list(prompt) if isinstance(prompt, list | tuple) else []
    if messages and all(isinstance(m, Mapping) and "role" in m for m in messages):
        return [*map(joined, messages)]
    raise KitError(
        f"Prompt {number} is {reprlib.repr(prompt)}. Give text, or a list of messages such as "
        '[{"role": "user", "content": "Hello"}].'
    )


@dataclass(frozen=True)
class Defaults:
    """What a call of the policy assumes, unless it is told otherwise."""

    system: str = ""
    example_turns: Sequence[Message] = ()  # they come before a prompt that is text
    max_new_tokens: int = 64
    tools: Sequence[str] = ()  # those that a call is expected to bring


class LoraPolicy:
    """A PEFT `model` and its `tokenizer`, with a renderer, a sampler and a scorer for them."""

    def __init__(
        self,
        model: Any,
        renderer: Renderer,
        loaded: Loaded,
        engine: Engine | GeneralEngine,
        budget: Budget,
    ) -> None:
        self.model, self.renderer, self.tokenizer = model, renderer, renderer.tokenizer
        self.sampler, self.scorer = Sampler(engine, budget), Scorer(model, engine, budget)
        self.loaded, self.engine, self.budget = loaded, engine, budget
        self.defaults = Defaults()
        self.rewards_by_run: dict[str, Sequence[Reward]] = {}  # those it was last used with

    def __repr__(self) -> str:
        how = self.loaded
        bits = ", 4-bit" * how.load_in_4bit
        lora = f"{how.adapter or 'LoRA'}{', thinking' * how.thinking}"
        engine = self.engine.name + f", in {how.shards} shards" * (how.shards > 1)
        engine += ", sampled by a server" * self.sampler.is_remote
        return f"{how.name} with {lora} ({how.backend}, {how.precision}{bits}, {engine})"

    def __call__(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        system: str | None = None,
        tools: Tools = (),
        image: Any = None,
    ) -> Any:
        """Return the reply to a prompt, or a list of replies to a list of prompts.

        A prompt is text, or a conversation as a list of messages. `system` and `max_new_tokens`
        default to those of the run that the policy was loaded from, or last used with. The model
        may call the functions in `tools`, and the reply is then what it says after their results.
        Each prompt asks about `image`, which is a file, a PIL image or a list of them.
        """
        items: list[Any] = [prompt]
        if isinstance(prompt, Iterable) and not isinstance(prompt, str):
            items = list(prompt)
        is_conversation = bool(items) and isinstance(items[0], Mapping)
        prompts = [items] if is_conversation else items
        if image is not None:
            shown = [*map(Picture.of, image if isinstance(image, list | tuple) else [image])]
            checked = (with_system(_checked(p, n), "") for n, p in enumerate(prompts, 1))
            prompts = [placed(messages, shown) for messages in checked]
        replies = self.answer(prompts, max_new_tokens, temperature, system, Toolbox(tools))
        texts = [reply.text for reply in replies]
        return texts[0] if is_conversation or isinstance(prompt, str) else texts

    def answer(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        system: str | None = None,
        toolbox: Toolbox | None = None,
    ) -> list[Reply]:
        """Do the work of a call, and return replies that also say whether they were cut off."""
        defaults = self.defaults
        limit = defaults.max_new_tokens if max_new_tokens is None else max_new_tokens
        if limit < 1 or temperature < 0:
            raise KitError("max_new_tokens must be at least 1, and temperature at least 0.")
        system, seed = defaults.system if system is None else system, torch.Generator().seed()
        queries = [
            Query(
                with_system(_checked(prompt, n), system, defaults.example_turns), seed_of(seed, n)
            )
            for n, prompt in enumerate(prompts, 1)
        ]
        with FractionalBar(desc="Answering", total=len(queries), unit="prompt", delay=3) as bar:
            sampling = Sampling(limit, temperature, progress=bar.advance)
            if toolbox and toolbox.functions:
                return self._answer_with(toolbox, queries, sampling)
            if defaults.tools:
                print(
                    f"This model was trained with the tools {', '.join(defaults.tools)}, and now "
                    "has none. Pass them as tools=[...], or with --tool."
                )
            return [reply for (reply,) in self.sample(queries, 1, sampling)] if queries else []

    def _answer_with(
        self, toolbox: Toolbox, queries: Sequence[Query], sampling: Sampling
    ) -> list[Reply]:
        """Give the model the results of its calls, until it replies without making any."""
        waiting = {i: Query(toolbox.offered_in(q.messages), q.seed) for i, q in enumerate(queries)}
        last: dict[int, Reply] = {}
        for rounds_left in range(toolbox.iterations, -1, -1):
            asked, waiting = waiting, {}
            groups = self.sample([*asked.values()], 1, sampling) if asked else []
            for (i, query), (reply,) in zip(asked.items(), groups, strict=True):
                last[i] = reply
                if rounds_left and (calls := read_reply(reply.text).get("tool_calls")):
                    messages = continued(query.messages, reply.text, toolbox.answer(calls)[0])
                    waiting[i] = Query(messages, seed_of(query.seed), previous=reply)
        return list(last.values())

    def sample(
        self,
        queries: Sequence[Query],
        n: int,
        sampling: Sampling,
        recording: Recording | None = None,
    ) -> list[list[Reply]]:
        """Return `n` replies to each query."""
        renderer, begun = self.renderer, [self.renderer.begin(query) for query in queries]
        requests = []
        for query, (prompt, _) in zip(queries, begun, strict=True):
            self.check_length(prompt, sampling.max_new_tokens, query)
            requests += [(prompt, seed_of(query.seed, i)) for i in range(n)]
        continues = bool(sampling.retry or any(query.previous for query in queries))
        drawn = iter(self.sampler.draw(requests, sampling, renderer.stop, recording, continues))
        return [
            [
                Reply(
                    renderer.read(query, completion.ids, text),
                    completion.ids,
                    prompt,
                    truncated=completion.ids[-1] not in renderer.stop,
                    entropy=fmean(completion.entropies),
                    log_prob=sum(completion.log_probs),
                )
                for completion in islice(drawn, n)
            ]
            for query, (prompt, text) in zip(queries, begun, strict=True)
        ]

    def recorded_in(self, recording: Recording) -> Policy:
        """Return this policy as one that leaves what it draws in a recording."""
        return SimpleNamespace(sample=partial(self.sample, recording=recording))

    @property
    def max_length(self) -> int:
        return min(self.loaded.max_length, self.sampler.longest)

    def check_length(self, prompt: Tokens, reply_tokens: int, query: Query | None = None) -> None:
        if len(prompt) + reply_tokens > self.max_length:
            limit = "max_length in kit.load_model (--max-length)"
            if self.max_length < self.loaded.max_length:
                limit = "the server's --max-model-len"
            raise TooLong(
                f"A prompt of {len(prompt)} tokens and a reply of {reply_tokens} pass the limit "
                f"of {self.max_length}, and the kit never cuts a prompt. It ends "
                f"{self.renderer.decode(prompt)[-120:]!r}. Shorten it, or raise {limit} if the "
                "model allows.",
                query,
            )

    def files(self, prompt: Sequence[Message]) -> dict[str, bytes]:
        """Return the files of the adapter and its tokenizer, for writing prompts like this one."""
        with tempfile.TemporaryDirectory() as folder:
            vision = self.renderer.vision
            (vision.processor if vision else self.tokenizer).save_pretrained(folder)
            saved = {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.is_file()}
        saved["chat_template.jinja"] = self.renderer.template.source(prompt).encode()
        return adapter.files(self.model, self.loaded.name) | saved
