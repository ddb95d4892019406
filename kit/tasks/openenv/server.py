"""Serve a task as an OpenEnv environment."""

import random
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from kit.pictures import to_send
from kit.rollout import State, messages_of, started, text_of
from kit.tasks.load import load_task
from kit.tasks.openenv.sessions import MISSING_EXTRA
from kit.types import SPLITS, Env, KitError, Message, Problem, Step, Task

try:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse
    from openenv.core import env_server as openenv
    from openenv.core.env_server.types import EnvironmentMetadata
    from pydantic import BaseModel, Field
except ModuleNotFoundError as error:
    raise KitError(MISSING_EXTRA) from error

MAX_REPLY_CHARS = 100_000


class TextAction(openenv.Action):  # type: ignore[misc]
    reply: str = Field(max_length=MAX_REPLY_CHARS, description="What the model wrote")


class TextObservation(openenv.Observation):  # type: ignore[misc]
    prompt: str = Field("", description="What the model sees next; empty once the episode is over")
    messages: list[Message] = Field([], description="The same prompt, as chat messages")
    info: dict[str, Any] = Field({}, description="What the task reports of the last reply")


class Position(BaseModel):
    """A point in an episode, for which the kit's client wants a demonstration or a picture."""

    split: str
    level: int
    index: int
    replies: list[str] = []
    seed: int = 0
    expert: bool = False


def _problem(task: Task, split: str, level: int, index: int) -> Problem:
    if split not in SPLITS or level not in range(task.levels) or not isinstance(index, int):
        raise KitError(
            f"There is no problem {index!r} at level {level!r} of the split {split!r}. The splits "
            f"are {', '.join(SPLITS)}, and the levels run from 0 to {task.levels - 1}."
        )
    size = task.size(split)
    return task.problem(split, level, index % size if size else index)


class TaskEnvironment(openenv.Environment):  # type: ignore[misc]
    """One client's session."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task
        self._open = ExitStack()
        self._env: Env | None = None
        self._state = openenv.State()

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        split: str = "train",
        level: int = 0,
    ) -> TextObservation:
        """Start the problem whose index is `seed`, or any problem."""
        self.close()
        index = random.randrange(2**31) if seed is None else seed
        problem = _problem(self._task, split, level, index)
        self._env = self._open.enter_context(started(self._task, State(problem)))
        self._state = openenv.State(episode_id=episode_id or f"{split}-{level}-{index}")
        messages = messages_of(self._env)
        return TextObservation(prompt=text_of(messages), messages=[*map(to_send, messages)])

    def step(self, action: TextAction) -> TextObservation:
        if self._env is None:
            raise KitError("No episode is running. Reset first, on the same /ws connection.")
        step: Step = self._env.step(action.reply)
        self._state.step_count += 1
        done = bool(step.done) or self._state.step_count >= self._task.max_turns
        messages = [] if done else messages_of(self._env)
        if done:
            self.close()
        return TextObservation(
            prompt=text_of(messages),
            messages=[*map(to_send, messages)],
            info=dict(step.info),
            reward=float(step.reward),
            done=done,
        )

    @property
    def state(self) -> Any:
        return self._state

    def get_metadata(self) -> Any:
        about = f"The grpo-kit task `{self._task.name}`: read a prompt and send a reply."
        return EnvironmentMetadata(name=self._task.name, description=about)

    def close(self) -> None:
        self._env = None
        self._open.close()


def create_app(task: Task, sessions: int = 256) -> FastAPI:
    """Return the ASGI app: OpenEnv's routes, and under /kit those that only `OpenEnvTask` uses."""
    app: FastAPI = openenv.create_fastapi_app(
        partial(TaskEnvironment, task),
        TextAction,
        TextObservation,
        max_concurrent_envs=sessions,
        env_name=task.name,
    )

    @app.exception_handler(KitError)
    def refuse(request: Request, error: KitError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, status_code=400)

    @app.get("/kit/about")
    def about() -> dict[str, Any]:
        names = ("name", "levels", "credit", "max_turns", "max_new_tokens", "fingerprint")
        sizes = {split: task.size(split) for split in SPLITS}
        return {**{name: getattr(task, name) for name in names}, "sizes": sizes}

    @app.post("/kit/ask/{question}")
    def ask(question: Literal["lead_in", "demonstrate", "picture"], at: Position) -> Any:
        if len(at.replies) > task.max_turns:
            raise KitError(f"An episode has at most {task.max_turns} replies.")
        problem, rng = _problem(task, at.split, at.level, at.index), random.Random(at.seed)
        if question == "lead_in":
            return task.lead_in(problem, rng)
        with started(task, State(problem, tuple(at.replies))) as env:
            if question == "picture":
                return task.picture(env)
            return task.demonstrate(env, rng, at.expert)

    return app


@dataclass(frozen=True)
class Server:
    """A running server. Leaving its `with` block stops it."""

    url: str
    _server: uvicorn.Server
    _thread: threading.Thread

    def wait(self) -> None:
        self._thread.join()

    def stop(self) -> None:
        self._server.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"OpenEnv server at {self.url}"


def serve(task: Any, port: int = 0, host: str = "127.0.0.1", sessions: int = 256) -> Server:
    """Serve a task from a background thread, to `sessions` clients at once. Port 0 is any port."""
    if sessions < 1:
        raise KitError(f"`sessions` is {sessions}, but a server needs at least 1.")
    app = create_app(load_task(task), sessions)
    return run_app(app, host, port)


def run_app(app: FastAPI, host: str, port: int) -> Server:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise KitError(f"Can't listen on {host}:{port}: {error}. Choose another port.") from None
    # Accepted sockets inherit this; without it each HTTP answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{host}:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise KitError(f"The server at {url} stopped as it started. See the error above.")
        time.sleep(0.01)
    return Server(url, server, thread)
