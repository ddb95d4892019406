"""Checks that a server computes what the model here does, before anything is trained with it.

Names prove nothing, so the server draws a few replies, and the scorer says how likely they are.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from kit import ranks
from kit.model import adapter
from kit.model.policy import LoraPolicy
from kit.model.sample import Completion
from kit.model.server import command
from kit.model.server.adapters import remove_abandoned
from kit.model.server.client import Client, Trouble
from kit.model.server.sampler import ServerSampler, body_of
from kit.model.tree import Pair
from kit.types import KitError, Query, Sampling

_QUESTIONS = ("Name a colour.", "Tell me a short story.", "What is 17 + 25?", "Describe a pear.")
_TOKENS = 12
_ROUNDING = 0.12  # the mean gap in log-probabilities that half precision may explain
_IN_4_BITS = 4  # times that

LogProbs = Mapping[Pair, Tensor]


@contextmanager
def explained(client: Client, model: str, lora_rank: int, max_length: int) -> Iterator[None]:
    try:
        yield
    except Trouble as trouble:
        raise KitError(
            f"The server at {client.url} can't be used, as {str(trouble).rstrip('.')}.\nThis "
            f"command starts one that can:\n{command.line(model, lora_rank, max_length)}"
        ) from None


def connect(policy: LoraPolicy, client: Client) -> None:
    """Have the policy sample from a server, or say how that should have been started."""
    rank = policy.model.peft_config[adapter.NAME].r
    wanted = client, policy.loaded.name, rank, policy.loaded.max_length
    with explained(*wanted):
        sampler = ServerSampler(policy.engine, policy.budget, client)
    ranks.on_first(explained(*wanted)(_Check(policy, sampler).run))
    policy.sampler = sampler


def _gaps(one: LogProbs, other: LogProbs) -> list[float]:
    return [float((one[pair] - other[pair]).abs().mean()) for pair in one]


class _Check:
    def __init__(self, policy: LoraPolicy, sampler: ServerSampler) -> None:
        self.policy, self.sampler, self.client = policy, sampler, sampler.client

    def run(self) -> None:
        remove_abandoned(self.client)
        self._tokenizer()
        with self.policy.model.disable_adapter():
            drawn, rounding = self._model()
            self._temperature()
        try:
            self._adapter(drawn, rounding)
        finally:
            self.sampler.adapters.unload()

    def _theirs(self, temperature: float = 1.0) -> LogProbs:
        queries = (Query([{"role": "user", "content": text}]) for text in _QUESTIONS * 2)
        prompts, how = [*map(self.policy.renderer.prompt, queries)], Sampling(_TOKENS, temperature)
        bodies = {i: body_of((prompt, i), _TOKENS, how, ()) for i, prompt in enumerate(prompts)}
        done: dict[int, Completion] = {}
        self.sampler.ask(bodies, done, how)
        return {(prompts[i], reply.ids): torch.tensor(reply.log_probs) for i, reply in done.items()}

    def _ours(self, like: LogProbs, temperature: float = 1.0) -> LogProbs:
        return {p: s[:, 0].cpu() for p, s in self.policy.scorer.score(like, temperature).items()}

    def _tokenizer(self) -> None:
        words = self.policy.tokenizer
        spread = range(0, len(words), max(len(words) // 200, 1))
        text = words.decode([i for i in spread if i not in words.added_tokens_decoder])
        found = self.client.call("/tokenize", {"prompt": text, "add_special_tokens": False})
        if found.json().get("tokens") != words.encode(text, add_special_tokens=False):
            raise Trouble(
                f"its model, {self.sampler.adapters.base.get('root')}, has another tokenizer. "
                "Serve the model that you train, with no --tokenizer"
            )

    def _model(self) -> tuple[LogProbs, float]:
        """Return the base model's scores of some replies, and the gap that rounding may explain."""
        theirs = self._theirs()
        ours = self._ours(theirs)
        if max(float(values.max()) for values in theirs.values()) > 1e-3:
            raise Trouble("it returns logits. It needs --logprobs-mode processed_logprobs")
        # An untrained model finds all tokens about as likely, so a smaller gap tells it apart.
        rounding = _ROUNDING * min(float(torch.cat([*ours.values()]).std()), 1)
        rounding *= _IN_4_BITS if self.policy.loaded.load_in_4bit else 1
        if not (gap := fmean(_gaps(theirs, ours))) <= rounding:
            raise Trouble(
                f"its model, {self.sampler.adapters.base.get('root')}, isn't "
                f"{self.policy.loaded.name}: their log-probabilities differ by {gap:.2f} on "
                "average. Serve the model that you train, with no --quantization"
            )
        return ours, rounding

    def _temperature(self) -> None:
        theirs = self._theirs(2.0)
        before, after = (fmean(_gaps(theirs, self._ours(theirs, t))) for t in (1.0, 2.0))
        if before < after:
            raise Trouble(
                "its log-probabilities ignore the temperature. It needs --logprobs-mode "
                "processed_logprobs"
            )

    def _adapter(self, base: LogProbs, rounding: float) -> None:
        """Send a random adapter that changes far more than rounding, and look for that change."""
        model, generator = self.policy.model, torch.Generator().manual_seed(0)
        own = adapter.snapshot(model)
        noise = {name: torch.randn(w.shape, generator=generator) for name, w in own.items()}
        for size in (0.002 * 2**doublings for doublings in range(8)):
            weights = {name: w + size * noise[name] for name, w in own.items()}
            with adapter.swapped(model, weights):
                if fmean(_gaps(base, self._ours(base))) > 6 * rounding:
                    break
        with adapter.swapped(model, weights):
            self._load()
            theirs = self._theirs()
            with_it = _gaps(theirs, self._ours(theirs))
        with model.disable_adapter():
            without = _gaps(theirs, self._ours(theirs))
        some_lack_it = any(a > b for a, b in zip(with_it, without, strict=True))
        if some_lack_it or not fmean(with_it) <= fmean(without) / 3:
            raise Trouble(
                "it takes an adapter, but doesn't always answer with all of it. It needs "
                "--enable-lora, and no --lora-target-modules, --data-parallel-size or "
                "--api-server-count"
            )

    def _load(self) -> None:
        try:
            self.sampler.adapters.name()
        except Trouble as trouble:
            said, fix = str(trouble).lower(), f"It needs --enable-lora and {command.VARIABLE}=1"
            if "max_lora_rank" in said:
                fix = "It needs a higher --max-lora-rank"
            elif "no adapter found" in said:
                fix = (
                    f"It must be able to read {tempfile.gettempdir()}. Run it here as the same "
                    "user, or set TMPDIR to a folder that both see by the same path"
                )
            raise Trouble(f"it doesn't load an adapter ({trouble}). {fix}") from None
