"""A LoRA model as a policy."""

from __future__ import annotations

import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kit.hardware import Hardware
from kit.messages import continued, read_reply, with_system
from kit.model import adapter
from kit.model.batching import Budget
from kit.model.engine import Engine, Work
from kit.model.plain import PlainEngine
from kit.model.renderer import Renderer
from kit.model.sample import Completion, Request
from kit.model.tree import Pair, Tokens, inputs_of
from kit.progress import FractionalBar
from kit.runs import checkpoints, stages
from kit.runs.folder import Run
from kit.tools.toolbox import Toolbox, Tools
from kit.types import KitError, Message, Query, Reply, Sampling, TooLong, seed_of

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


def _checked(prompt: object, number: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    messages = list(prompt) if isinstance(prompt, list | tuple) else []
    if messages and all(isinstance(m, Mapping) and "role" in m for m in messages):
        return messages
    raise KitError(
        f"Prompt {number} is {reprlib.repr(prompt)}. Give text, or a list of messages such as "
        '[{"role": "user", "content": "Hello"}].'
    )


class LoraPolicy:
    """A PEFT `model`, its `tokenizer`, and the `engine` that samples and scores with them."""

    def __init__(
        self,
        model: Any,
        renderer: Renderer,
        loaded: Loaded,
        engine: Engine | PlainEngine,
        budget: Budget,
    ) -> None:
        self.model, self.renderer, self.tokenizer = model, renderer, renderer.tokenizer
        self.loaded, self.engine, self.budget = loaded, engine, budget
        self._last_turn: Work | None = None  # the KV cache that a conversation goes on from
        self.system, self.max_new_tokens = "", 64  # the defaults of a call
        self.example_turns: Sequence[Message] = ()  # they come before a prompt that is text
        self._tools: Sequence[str] = ()  # those that a call is expected to bring

    def __repr__(self) -> str:
        how = self.loaded
        bits = ", 4-bit" * how.load_in_4bit
        lora = f"{how.adapter or 'LoRA'}{', thinking' * how.thinking}"
        return f"{how.name} with {lora} ({how.backend}, {how.precision}{bits}, {self.engine.name})"

    def follow(self, run: Run) -> None:
        """Answer calls with a run's system prompt, examples and reply limit from now on."""
        saved = run.record
        self.system, self._tools = saved.task.system or "", saved.task.tools
        self.example_turns = saved.task.example_turns
        self.max_new_tokens = saved.config.max_new_tokens or saved.task.max_new_tokens or 64

    def __call__(
        self,
        prompt: Prompt | Iterable[Prompt],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        system: str | None = None,
        tools: Tools = (),
    ) -> Any:
        """Return the reply to a prompt, or a list of replies to a list of prompts.

        A prompt is text, or a conversation as a list of messages. `system` and `max_new_tokens`
        default to those of the run that the policy was loaded from, or last used with. The model
        may call the functions in `tools`, and the reply is then what it says after their results.
        """
        items: list[Any] = [prompt]
        if isinstance(prompt, Iterable) and not isinstance(prompt, str):
            items = list(prompt)
        is_conversation = bool(items) and isinstance(items[0], Mapping)
        replies = self.answer(
            [items] if is_conversation else items,
            max_new_tokens,
            temperature,
            system,
            Toolbox(tools),
        )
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
        limit = self.max_new_tokens if max_new_tokens is None else max_new_tokens
        if limit < 1 or temperature < 0:
            raise KitError("max_new_tokens must be at least 1, and temperature at least 0.")
        system, seed = self.system if system is None else system, torch.Generator().seed()
        queries = [
            Query(with_system(_checked(prompt, n), system, self.example_turns), seed_of(seed, n))
            for n, prompt in enumerate(prompts, 1)
        ]
        with FractionalBar(desc="Answering", total=len(queries), unit="prompt", delay=3) as bar:
            sampling = Sampling(limit, temperature, progress=bar.advance)
            if toolbox and toolbox.functions:
                return self._answer_with(toolbox, queries, sampling)
            if self._tools:
                print(
                    f"This model was trained with the tools {', '.join(self._tools)}, and now has "
                    "none. Pass them as tools=[...], or with --tool."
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

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        return self.generate(queries, n, sampling)[0]

    def generate(
        self, queries: Sequence[Query], n: int, sampling: Sampling, keep_graph: bool = False
    ) -> tuple[list[list[Reply]], Work | None]:
        """Return `n` replies to each query and, with `keep_graph`, what an update can reuse."""
        begun = [self.renderer.begin(query) for query in queries]
        prompts = [prompt for prompt, _ in begun]
        for prompt, query in zip(prompts, queries, strict=True):
            self.check_length(prompt, sampling.max_new_tokens, query)
        requests = [
            (prompt, seed_of(query.seed, i))
            for prompt, query in zip(prompts, queries, strict=True)
            for i in range(n)
        ]
        if not (sampling.retry or any(query.previous for query in queries)):
            self._last_turn = None
        completions, work = self.budget.within(lambda: self.draw(requests, sampling, keep_graph))
        starts = (
            (query, *start) for query, start in zip(queries, begun, strict=True) for _ in range(n)
        )
        replies = [
            Reply(
                self.renderer.read(query, c.ids, text),
                c.ids,
                prompt,
                truncated=c.ids[-1] not in self.renderer.stop,
                entropy=c.entropy,
                log_prob=c.log_prob,
            )
            for (query, prompt, text), c in zip(starts, completions, strict=True)
        ]
        return [replies[start : start + n] for start in range(0, len(replies), n)], work

    def draw(
        self, requests: Sequence[Request], sampling: Sampling, keep_graph: bool = False
    ) -> tuple[list[Completion], Work | None]:
        # Keys and values are far smaller than activations, and a GPU gains most from one batch.
        room = self.budget.tokens * (16 if self.loaded.hardware.gpu else 4)
        prompts, stop = [prompt for prompt, _ in requests], self.renderer.stop
        batches = list(self.engine.batches(prompts, room, sampling.max_new_tokens))
        earlier, self._last_turn = self._last_turn, None
        if len(batches) != 1:
            parts = (requests[batch.start : batch.stop] for batch in batches)
            return [
                c for part in parts for c in self.engine.generate(part, sampling, stop)[0]
            ], None
        graph_tokens = self.budget.tokens if keep_graph and not earlier else 0
        completions, work = self.engine.generate(requests, sampling, stop, earlier, graph_tokens)
        if work and len(work.prompts.tree) <= room:
            self._last_turn = work.detached()
        return completions, work if work and work.has_graph else None

    def check_length(self, prompt: Tokens, reply_tokens: int, query: Query | None = None) -> None:
        if len(prompt) + reply_tokens > self.loaded.max_length:
            raise TooLong(
                f"A prompt of {len(prompt)} tokens and a reply of {reply_tokens} pass the limit "
                f"of {self.loaded.max_length}, and the kit never cuts a prompt. It ends "
                f"{self.renderer.decode(prompt)[-120:]!r}. Shorten it, or raise max_length in "
                "kit.load_model if the model allows.",
                query,
            )

    def log_probs_with(
        self, weights: adapter.Weights, pairs: Sequence[Pair], temperature: float = 1.0
    ) -> list[Tensor]:
        """Return each reply's log-probabilities under other adapter weights, with no gradient."""
        distinct = list(dict.fromkeys(pairs))

        def work() -> list[Tensor]:
            batches = self.engine.batches([*map(inputs_of, distinct)], self.budget.tokens)
            parts = (distinct[batch.start : batch.stop] for batch in batches)
            return [row for part in parts for row in self.engine.log_probs(part, temperature)]

        with torch.no_grad(), adapter.swapped(self.model, weights):
            rows = dict(zip(distinct, self.budget.within(work), strict=True))
        return [rows[pair][: len(pair[1])] for pair in pairs]

    def files(self, prompt: Sequence[Message]) -> dict[str, bytes]:
        """Return the files of the adapter and its tokenizer, for writing prompts like this one."""
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            saved = {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.is_file()}
        saved["chat_template.jinja"] = self.renderer.template.source(prompt).encode()
        return adapter.files(self.model, self.loaded.name) | saved

    def save_start(self, run: Run) -> None:
        """Keep the user's own adapter in a run, which then doesn't depend on the original."""
        folder = stages.base_folder(run.path)
        if self.loaded.adapter and checkpoints.damage(folder):
            with adapter.swapped(self.model, adapter.fresh(self.model, 0)):
                checkpoints.write(folder, self.files([]))

    @contextmanager
    def stage(self, run: Run, name: str) -> Iterator[None]:
        """Be a run's `base`, `sft` or `grpo` model for a while."""
        folder = None if name == "base" else stages.weights_of(run.path, name)
        weights = adapter.read(folder) if folder else adapter.fresh(self.model, 0)
        with adapter.swapped(self.model, weights):
            yield
