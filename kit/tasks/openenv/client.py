"""Train against an OpenEnv server."""

from __future__ import annotations

import importlib.util
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx

from kit.pictures import received
from kit.seeds import fingerprint_of
from kit.tasks.openenv.sessions import MISSING_EXTRA, sessions_of
from kit.types import KitError, Message, Problem, Step, Task

ENVELOPE = ("done", "reward", "metadata")  # fields that OpenEnv itself puts in every schema
REFUSED = "That is not a valid action."

Prompt = str | list[Message]


class OpenEnvTask(Task):
    """A task whose episodes run on a server. One seed must always give one puzzle.

    `prompt` is the observation's field to show, or a function of the observation. `action` is the
    action's field that takes the reply, or a function from the reply to the action. Both are read
    from the server's schema where it leaves no doubt. `reset` holds further arguments for the
    server's reset. A reply that the server's schema refuses is paid `invalid_reward`.
    """

    def __init__(
        self,
        url: str,
        *,
        prompt: str | Callable[[dict[str, Any]], Prompt] | None = None,
        action: str | Callable[[str], dict[str, Any]] | None = None,
        system: str = "",
        reset: Mapping[str, Any] | None = None,
        credit: Literal["state", "episode"] | None = None,
        max_turns: int | None = None,
        max_new_tokens: int | None = None,
        invalid_reward: float = 0.0,
        sessions: int = 64,
        timeout: float = 60.0,
    ) -> None:
        if importlib.util.find_spec("openenv") is None:
            raise KitError(MISSING_EXTRA)
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise KitError("Give the server as openenv:http://HOST:PORT, with no user or password.")
        if credit not in (None, "state", "episode") or sessions < 1:
            raise KitError('`credit` must be "state" or "episode", and `sessions` at least 1.')
        self.url = url.rstrip("/")
        self.system, self.invalid_reward, self._reset = system, invalid_reward, dict(reset or {})
        self.sessions = sessions_of(self.url, sessions, timeout)
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._http = httpx.Client(base_url=self.url, timeout=timeout, trust_env=not local)

        schema = self._fetch("/schema")
        if not isinstance(schema, dict) or not {"action", "observation"} <= set(schema):
            raise KitError(f"{self.url} has no OpenEnv /schema. Give the server's base URL.")
        # A server started by `kit.serve` also tells its levels and limits, and demonstrates.
        self._about: dict[str, Any] = self._fetch("/kit/about") or {}
        about = self._about
        self.name = about.get("name", "openenv")
        self.levels = about.get("levels", 1)
        self.credit = credit or about.get("credit", self.credit)
        self.max_turns = max_turns or about.get("max_turns", self.max_turns)
        self.max_new_tokens = max_new_tokens or about.get("max_new_tokens", self.max_new_tokens)
        self._prompt = _field("prompt", prompt or (about and "messages"), schema["observation"])
        self._action = _field("action", action, schema["action"])

        openings = []
        for _ in range(4):
            env = self.start(self.problem("train", 0, 0))
            openings.append(env.prompt())
            env.close()
        if any(opening != openings[0] for opening in openings):
            raise KitError(self.unseeded())
        self.fingerprint = fingerprint_of(about, openings[0])

    def size(self, split: str) -> int | None:
        size: int | None = self._about.get("sizes", {}).get(split)
        return size

    def start(self, problem: Problem) -> RemoteEnv:
        return RemoteEnv(self, problem)

    def lead_in(self, problem: Problem, rng: random.Random) -> list[str]:
        replies = self._ask("lead_in", RemoteEnv(self, problem), seed=rng.getrandbits(63)) or []
        return replies[: self.max_turns - 1]

    def demonstrate(self, env: RemoteEnv, rng: random.Random, expert: bool) -> str | None:
        reply: str | None = self._ask("demonstrate", env, seed=rng.getrandbits(63), expert=expert)
        return reply

    def picture(self, env: RemoteEnv) -> str | None:
        svg: str | None = self._ask("picture", env)
        return svg

    def close(self) -> None:
        """Hang up, to leave the server's places to others. The next episode connects again."""
        self.sessions.close()

    def unseeded(self) -> str:
        return (
            f"The OpenEnv server at {self.url} played one seed in two ways, so a group's episodes "
            "can't be compared. Make the environment draw from the `seed` given to its reset."
        )

    def reset_arguments(self, problem: Problem) -> dict[str, Any]:
        if self._about:
            return {"seed": problem.index, "split": problem.split, "level": problem.level}
        return {**self._reset, "seed": problem.seed % 2**31}

    def action_of(self, reply: str) -> dict[str, Any]:
        return {self._action: reply} if isinstance(self._action, str) else self._action(reply)

    def prompt_of(self, observation: dict[str, Any]) -> Prompt:
        shown = self._prompt
        value = observation.get(shown, "") if isinstance(shown, str) else shown(observation)
        is_chat = isinstance(value, list) and all(
            isinstance(message, dict) and {"role", "content"} <= set(message) for message in value
        )
        return value if is_chat else str(value)

    def info_of(self, observation: dict[str, Any]) -> dict[str, Any]:
        if self._about:
            return dict(observation["info"])
        return {"valid": True, "observation": observation}

    def _ask(self, question: str, env: RemoteEnv, **details: Any) -> Any:
        if not self._about:
            return None
        at = {"split": env.problem.split, "level": env.problem.level, "index": env.problem.index}
        replies = [reply for reply, _ in env.history]
        return self._fetch(f"/kit/ask/{question}", {**at, "replies": replies, **details})

    def _fetch(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            response = self._http.request("POST" if body else "GET", path, json=body)
            return None if response.status_code == 404 else response.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise KitError(
                f"Can't read {self.url}{path}: {cause}. Is an OpenEnv server running there?"
            ) from None


@dataclass(eq=False)
class RemoteEnv:
    """One episode on the server. It keeps its history, so any connection can take it up."""

    task: OpenEnvTask
    problem: Problem
    opening: Prompt | None = None
    history: list[tuple[str, tuple[Prompt, float, bool]]] = field(default_factory=list)
    refused: bool = False

    def prompt(self) -> Prompt:
        if self.opening is None:
            self.task.sessions.call(self, self._replay, lambda client: None)
        shown = (self.history[-1][1][0] if self.history else self.opening) or ""
        shown = shown if isinstance(shown, str) else [*map(received, shown)]
        stands_alone = self.task.credit == "state" or not (self.history or self.refused)
        if not stands_alone:
            return REFUSED if self.refused else shown
        messages = [{"role": "user", "content": shown}] if isinstance(shown, str) else shown
        system = [{"role": "system", "content": self.task.system}] if self.task.system else []
        return [*system, *messages]

    def step(self, reply: str) -> Step:
        action = self.task.action_of(reply)

        def send(client: Any) -> Any:
            try:
                return client.step(action)
            except RuntimeError as error:
                if "VALIDATION_ERROR" in str(error):
                    return None
                raise

        result = self.task.sessions.call(self, self._replay, send)
        self.refused = result is None
        if result is None:
            return Step(self.task.invalid_reward, info={"valid": False, "observation": {}})
        _, reward, done = seen = self._seen(result)
        self.history.append((reply, seen))
        return Step(reward, done, self.task.info_of(result.observation))

    def close(self) -> None:
        self.task.sessions.release(self)

    def _seen(self, result: Any) -> tuple[Prompt, float, bool]:
        prompt = "" if result.done else self.task.prompt_of(result.observation)
        return prompt, float(result.reward or 0), bool(result.done)

    def _replay(self, client: Any) -> None:
        first = client.reset(**self.task.reset_arguments(self.problem))
        opening = self.task.prompt_of(first.observation)
        if self.opening not in (None, opening) or any(
            self._seen(client.step(self.task.action_of(reply))) != seen
            for reply, seen in self.history
        ):
            raise KitError(self.task.unseeded())
        self.opening = opening


def _field(option: str, given: Any, schema: Mapping[str, Any]) -> str | Callable[[Any], Any]:
    """Return what the user gave, or the one field of a schema that can be meant."""
    if callable(given):
        function: Callable[[Any], Any] = given
        return function
    fields = {k: v for k, v in schema.get("properties", {}).items() if k not in ENVELOPE}
    if given:
        choices = [[name for name in fields if name == given]]
    elif option == "action":
        choices = [schema.get("required") or list(fields)]
    else:
        texts = [name for name, about in fields.items() if about.get("type") == "string"]
        choices = [[name for name in fields if name == "prompt"], texts, list(fields)]
    for names in choices:
        if len(names) == 1:
            return str(names[0])
    cause = f"There is no field `{given}`" if given else f"It's unclear which field is the {option}"
    raise KitError(
        f"{cause}: the server's {'action' if option == 'action' else 'observation'} has "
        f'{", ".join(fields) or "no fields"}. Pass {option}="FIELD", or a function.'
    )
