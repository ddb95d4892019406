"""The one routine that lets a policy act, for training, evaluation, audits and demonstrations."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kit.messages import continued
from kit.pictures import SHOWN, as_svg, joined, pictures_in, without_pictures
from kit.seeds import seed_of
from kit.types import (
    Env,
    Episode,
    KitError,
    Message,
    Policy,
    Problem,
    Query,
    Reply,
    Sample,
    Sampling,
    Step,
    Task,
    TooLong,
    Turn,
)


@dataclass(frozen=True)
class State:
    """A point in an episode: a problem, and the replies that lead there."""

    problem: Problem
    lead_in: tuple[str, ...] = ()


@contextmanager
def started(task: Task, state: State) -> Iterator[Env]:
    """Replay an episode up to a state, and close its environment afterwards."""
    env = task.start(state.problem)
    try:
        for reply in state.lead_in:
            env.step(reply)
        yield env
    finally:
        getattr(env, "close", lambda: None)()


def messages_of(env: Env) -> list[Message]:
    prompt = env.prompt()
    return (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(joined, prompt)]
    )


def first_prompt(task: Task, problem: Problem) -> list[Message]:
    """Return the prompt that an episode opens with."""
    with started(task, State(problem)) as env:
        return messages_of(env)


def text_of(prompt: Sequence[Message]) -> str:
    return "\n\n".join(message.get("content") or "" for message in prompt)


def next_query(task: Task, env: Env, turns: Sequence[Turn], seed: int) -> Query:
    """Return what the policy is asked next: the prompt alone, or the conversation so far."""
    if task.credit == "state" or not turns:
        return Query(messages_of(env), seed, env)
    last = turns[-1]
    return Query(continued(last.prompt, last.reply.text, messages_of(env)), seed, env, last.reply)


def take_turn(env: Env, query: Query, reply: Reply) -> Turn:
    step = env.step(reply.text)
    if not isinstance(step, Step):
        raise KitError(
            f"{type(env).__name__}.step returned {step!r}. Return kit.Step(reward=..., done=...)."
        )
    return Turn(query.messages, reply, step)


@dataclass
class _Game:
    """An episode that is being played."""

    problem: Problem
    env: Env
    turns: list[Turn] = field(default_factory=list)
    answered: dict[str, Reply] = field(default_factory=dict)  # a model's replies, by prompt

    def state(self) -> State:
        return State(self.problem, tuple(turn.reply.text for turn in self.turns))


def play(
    policy: Policy,
    task: Task,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int = 0,
    choose: Callable[[State, list[Message], list[Reply]], Reply] | None = None,
    n: int = 1,
    finished: Callable[[], object] = lambda: None,
    places: Sequence[int] = (),
) -> list[Episode]:
    """Play whole episodes side by side, so that each turn is one batch for the policy.

    With `choose`, the policy offers `n` replies a turn and `choose` picks the one to play. If the
    problems are a share of a batch, their `places` in it get them the same replies as there.
    """
    places = places or range(len(problems))
    # At temperature 0, a model that sees a prompt again would reply the same, so it isn't asked.
    repeats = task.credit == "state" and not sampling.temperature
    with ExitStack() as stack:
        games = [_Game(p, stack.enter_context(started(task, State(p)))) for p in problems]
        live = dict(enumerate(games))
        for turn in range(task.max_turns):
            queries = {
                i: next_query(task, game.env, game.turns, seed_of(seed, places[i], turn))
                for i, game in live.items()
            }
            keys = {i: repr(query.messages) if repeats else "" for i, query in queries.items()}
            new = {i: query for i, query in queries.items() if keys[i] not in live[i].answered}
            drawn = _sample(policy, new, n, sampling)
            for i, query in queries.items():
                game = live[i]
                known = game.answered.get(keys[i])
                if replies := [known] * n if known else drawn.get(i):
                    reply = choose(game.state(), query.messages, replies) if choose else replies[0]
                    if repeats and reply.ids:
                        game.answered[keys[i]] = reply
                    game.turns.append(take_turn(game.env, query, reply))
                if not replies or game.turns[-1].step.done or turn == task.max_turns - 1:
                    del live[i]
                    finished()
            if not live:
                break
    return [Episode(game.problem, tuple(game.turns)) for game in games]


def _sample(
    policy: Policy, queries: dict[int, Query], n: int, sampling: Sampling
) -> dict[int, list[Reply]]:
    """Return replies to the queries, less the conversations that have outgrown the model."""
    while queries:
        try:
            return dict(zip(queries, policy.sample([*queries.values()], n, sampling), strict=True))
        except TooLong as error:
            fitting = {i: query for i, query in queries.items() if query is not error.query}
            if not (error.query and error.query.previous and len(fitting) < len(queries)):
                raise
            queries = fitting
        warnings.warn(
            "A conversation outgrew the model's max_length, so its episode ended early. Raise "
            "max_length in kit.load_model, or shorten the replies or what the model is sent.",
            stacklevel=1,
        )
    return {}


def try_reply(task: Task, state: State, prompt: list[Message], reply: Reply) -> Episode:
    """Return the one turn that a reply would make from a state."""
    with started(task, state) as env:
        return Episode(state.problem, (take_turn(env, Query(prompt), reply),))


def branch(
    policy: Policy,
    task: Task,
    states: Sequence[State],
    n: int,
    sampling: Sampling,
    seed: int = 0,
    places: Sequence[int] = (),
) -> list[list[Episode]]:
    """Draw a group of `n` for each state: whole episodes, or with state credit next replies."""
    places = places or range(len(states))
    if task.credit == "episode":
        problems = [state.problem for state in states for _ in range(n)]
        members = [place * n + i for place in places for i in range(n)]
        episodes = play(policy, task, problems, sampling, seed, places=members)
        return [episodes[start : start + n] for start in range(0, len(episodes), n)]
    with ExitStack() as stack:
        envs = [stack.enter_context(started(task, state)) for state in states]
        seeds = (seed_of(seed, place) for place in places)
        queries = [next_query(task, env, (), own) for env, own in zip(envs, seeds, strict=True)]
        offers = policy.sample(queries, n, sampling)
    groups = []
    for state, query, replies in zip(states, queries, offers, strict=True):
        tried = {r: try_reply(task, state, query.messages, r) for r in dict.fromkeys(replies)}
        groups.append([tried[reply] for reply in replies])
    return groups


def samples_of(task: Task, episode: Episode) -> list[Sample]:
    """Return what rewards score: each turn, or with per-episode credit the episode as one sample.

    That sample has the last reply and its `info`, and the sum of what the environment paid.
    """

    def sample(turn: Turn, paid: float) -> Sample:
        columns = {**episode.problem.data, **turn.step.info, "env_reward": paid}
        return Sample(turn.prompt, turn.reply, columns)

    if task.credit == "state":
        return [sample(turn, turn.step.reward) for turn in episode.turns]
    return [sample(episode.turns[-1], sum(turn.step.reward for turn in episode.turns))]


def shown_text(prompt: Sequence[Message]) -> str:
    """Return a prompt's text for a person to read."""
    return without_pictures(text_of(prompt), SHOWN)


def picture_of(task: Task, env: Env) -> str | None:
    """Return the task's picture of a state as SVG, or else the pictures in its prompt."""
    return task.picture(env) or as_svg(pictures_in(messages_of(env)))


def pictures_of(task: Task, state: State, turns: Sequence[Turn]) -> list[str | None]:
    """Return a picture of a state, and of what follows each turn."""
    with started(task, state) as env:
        pictures = [task.picture(env)]
        if pictures[0] is None:  # each prompt's newest ones
            newest = (pictures_in([m for m in t.prompt if m.get("images")][-1:]) for t in turns)
            return [*map(as_svg, newest), None]
        for turn in turns:
            env.step(turn.reply.text)
            pictures.append(task.picture(env))
    return pictures
