"""The sampler that has a vLLM server draw the replies."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kit.model.batching import Budget
from kit.model.engine import Engine
from kit.model.general import GeneralEngine
from kit.model.sample import Completion, Request
from kit.model.sampler import Recording, Sampler
from kit.model.server.adapters import Adapters
from kit.model.server.client import Client, Trouble
from kit.model.vision import has_pictures
from kit.progress import Bar
from kit.types import KitError, Sampling

PATIENCE = 180.0  # seconds for a server to come back, which allows for a restart
_STEERED = 16  # tokens


class ServerSampler(Sampler):
    """A server tells only the drawn token's log-probability, and after any top_k, top_p or min_p.

    Its negative stands for the entropy, of which it is an unbiased estimate.
    """

    is_remote = True

    def __init__(self, engine: Engine | GeneralEngine, budget: Budget, client: Client) -> None:
        super().__init__(engine, budget)
        self.client, self.adapters = client, Adapters(client, engine.model)
        self.longest = self.adapters.base.get("max_model_len") or self.longest

    def draw(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop: Collection[int],
        recording: Recording | None = None,
        continues: bool = False,
    ) -> list[Completion]:
        if has_pictures([prompt for prompt, _ in requests]):
            raise KitError("The kit sends a server only text. To use pictures, leave out `server`.")
        limits = sampling.limits or [sampling.max_new_tokens] * len(requests)
        replies = [Completion((), [], [])] * len(requests)
        if sampling.retry:  # a server can't be steered away from replies, so they are begun here
            starts = [min(limit, _STEERED) for limit in limits]
            start = replace(sampling, max_new_tokens=max(starts), limits=starts, progress=None)
            replies = super().draw(requests, start, stop)
        bodies = {
            i: body_of((prompt + begun.ids, seed), limit - len(begun.ids), sampling, stop)
            for i, ((prompt, seed), begun, limit) in enumerate(
                zip(requests, replies, limits, strict=True)
            )
            if len(begun.ids) < limit and not (begun.ids and begun.ids[-1] in stop)
        }
        for i, rest in self._patiently(bodies, sampling).items():
            parts = zip(vars(replies[i]).values(), vars(rest).values(), strict=True)
            replies[i] = Completion(*(begun + more for begun, more in parts))
        if recording:
            recording.add(requests, replies)
        return replies

    def _patiently(self, bodies: Mapping[int, Any], sampling: Sampling) -> dict[int, Completion]:
        """Wait for a server that stalls or restarts, and ask again for what is missing."""
        done: dict[int, Completion] = {}
        had, since = -1, 0.0
        while missing := {i: body for i, body in bodies.items() if i not in done}:
            try:
                self.ask(missing, done, sampling)
            except Trouble as trouble:
                where = f"The server at {self.client.url}"
                if trouble.status in (400, 422):
                    raise KitError(f"{where} refuses a request, as {trouble}") from None
                if len(done) > had:
                    had, since = len(done), time.monotonic()
                    Bar.write(f"{where} is in trouble, as {trouble}. Waiting for it.")
                elif time.monotonic() - since > PATIENCE:
                    raise KitError(
                        f"{where} is still in trouble after {PATIENCE:g} s, as {trouble}. A run "
                        "keeps its finished steps. Once the server works, run this again to go on."
                    ) from None
                time.sleep(PATIENCE / 100)
        return done

    def ask(self, bodies: Mapping[int, Any], done: dict[int, Completion], how: Sampling) -> None:
        """Try once, with the model as it is now, and put each reply in `done`."""
        name = self.adapters.name()

        def take(i: int, answer: Any) -> None:
            if answer.get("model") != name:
                raise Trouble(f"it answers with {answer.get('model')} when asked for {name}")
            done[i] = _completion(answer["choices"][0], bodies[i])
            if how.progress:
                how.progress(1)

        self.client.complete({i: {"model": name, **body} for i, body in bodies.items()}, take)


def body_of(request: Request, limit: int, how: Sampling, stop: Collection[int]) -> dict[str, Any]:
    """Every value is given, or the server would take it from the model's generation_config."""
    return {
        "prompt": list(request[0]),
        "seed": request[1] % 2**63,
        "max_tokens": limit,
        "temperature": how.temperature,
        "top_p": how.top_p,
        "top_k": how.top_k or -1,
        "min_p": how.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(stop),
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }


def _completion(choice: Any, body: Mapping[str, Any]) -> Completion:
    if choice.get("finish_reason") not in ("stop", "length"):
        raise Trouble(f"it has given up a reply ({choice.get('finish_reason')})")
    ids, log_probs = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs")
    if not (ids and log_probs and len(ids) == len(log_probs)):
        raise KitError("The server returns no token ids or log-probabilities. Use a newer vLLM.")
    if len(ids) < body["max_tokens"] and ids[-1] not in body["stop_token_ids"]:
        raise KitError(
            f"The server ended a reply after {len(ids)} of {body['max_tokens']} tokens, for a "
            "reason of its own. Start it with --generation-config vllm."
        )
    return Completion(tuple(ids), log_probs, [-log_prob for log_prob in log_probs])
