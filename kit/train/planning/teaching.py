"""The planner's choices for the warm start: its rates, its length and its share of the time."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kit.model.tree import Tree, inputs_of
from kit.train.planning.speed import FEWEST_TO_VALIDATE, problems_that_fit
from kit.train.planning.survey import only_check_answers
from kit.train.trajectory import trajectory_of
from kit.types import Episode

if TYPE_CHECKING:
    from kit.train.planning.planner import Planner

# The most seconds when the user sets no budget.
_WARM_START_SECONDS = 300
_TAUGHT_SECONDS = 450  # for all but GRPO, in a run that learns most in its warm start
_PICTURES_SECONDS = 270  # more for a warm start that has pictures to encode
CHECKS_TO_STALL = 4  # a warm start has a best, two misses, and then winds down
_WHY_TEACH = {
    "labels": "the rows hold labels",
    "replies": "the rows hold whole replies",
    "phrases": "the rows hold true answers, which the model seldom gives",
    "answers": "you asked for it, though bare answers teach a model not to reason",
    "moves": "the task shows good replies",
}


def choose_warm_start(planner: Planner) -> None:
    task, expert = planner.task, planner.config.demonstrations == "expert"
    from_rows = expert and task.demonstrates != "moves"
    if from_rows:
        batch = (8 if planner.lengths.short else 4) * (
            2 if planner.policy.loaded.hardware.gpu else 1
        )
        planner.choose(
            warm_start_batch=batch, warm_start_learning_rate=7e-4, warm_start_lora_plus=5.0
        )
    batch, wanted = planner.config.warm_start_batch, planner.config.warm_start_steps
    done, rows = planner.done.warm_start, task.size("train")
    batches = [planner.shown[i : i + batch] for i in range(0, len(planner.shown), batch)]
    step = planner.speed.training(batch * sum(map(_tokens, batches)) / len(planner.shown))
    if from_rows and rows:
        passes = 2 if task.demonstrates == "labels" and not planner.config.minutes else 6
        wanted = math.ceil(min(max(passes * rows / batch, 120), 8 * rows / batch))
        if done:  # it goes on, perhaps with new rows
            wanted = max(wanted, done + math.ceil(rows / batch))
        every = min(max(rows // batch, 30), 100)
        if _teaching_takes_all(planner, min(wanted - done, CHECKS_TO_STALL * every) * step):
            planner.choose("true replies teach more in the time that there is", steps=0)
            planner.seconds["evaluation"] = planner.evaluation_seconds(planner.config.eval_episodes)
        step += _choose_hand_over(planner, every, step)
    allowed = (
        _seconds_to_teach(planner) if from_rows else planner.seconds_for(0.4, _WARM_START_SECONDS)
    )
    if planner.speed.pictures and not planner.config.minutes:
        allowed += _PICTURES_SECONDS

    def seconds(steps: int) -> float:
        return steps * step + planner.speed.pictures * min(steps * batch, rows or math.inf)

    fitting = bisect(range(1, max(wanted - done, 1) + 1), allowed, key=seconds)
    expected = done + max(fitting, 1)
    # The estimate is rough, so within a budget it is the clock that ends the teaching.
    spare = fitting // 2 if from_rows and planner.config.minutes else 0
    planner.choose(warm_start_steps=max(min(expected + spare, wanted), expected))
    if "warm_start_steps" not in planner.open:
        expected = planner.config.warm_start_steps
    planner.taught_steps = expected
    planner.is_short = expected < wanted and "warm_start_steps" in planner.open
    if from_rows and planner.is_short and expected * batch < (rows or 0):
        planner.warnings.append(
            "There is time for the warm start to see only some of the rows. A higher "
            "`minutes`, or a GPU, would give a better model."
        )
    planner.seconds["warm start"] = seconds(max(expected - done, 0))
    if "demonstrations" in planner.open:
        why = _WHY_TEACH[task.demonstrates] if expert else "they teach the format"
        planner.reasons["demonstrations"] = why


def _teaching_takes_all(planner: Planner, soonest_end: float) -> bool:
    """Say whether a budget ends before the warm start could finish, or be seen to stall."""
    is_open = {"steps", "warm_start_steps"} <= {*planner.open} and planner.config.minutes
    only_checks = only_check_answers(planner.task, planner.rewards)
    return bool(is_open and only_checks and soonest_end > _seconds_to_teach(planner))


def _seconds_to_teach(planner: Planner) -> float:
    """True replies teach more in a minute than rewards do, so they get the time first."""
    if not planner.config.minutes:
        return max(_TAUGHT_SECONDS - sum(planner.seconds.values()), _WARM_START_SECONDS)
    if not planner.config.steps:
        return planner.seconds_for(1, 0)
    if not only_check_answers(planner.task, planner.rewards):  # only GRPO can teach what they add
        return planner.seconds_for(0.7, 0)
    checked = min(planner.config.validation_episodes, planner.task.size("validation") or 0)
    one_round = planner.speed.grpo_step(planner.lengths, 4, 8)
    one_round += 2 * planner.speed.evaluation(planner.task, planner.lengths, checked)
    return max(planner.seconds_for(1, 0) - one_round, planner.seconds_for(0.5, 0))


def _choose_hand_over(planner: Planner, every: int, step: float) -> float:
    """Have a warm start whose length is open validated, and return what that adds to a step."""
    size = planner.task.size("validation") or 0
    can_hand_over = "warm_start_steps" in planner.open and planner.config.steps and planner.rewards
    if size < FEWEST_TO_VALIDATE or not can_hand_over:
        return 0.0

    def seconds(count: int) -> float:
        return planner.speed.evaluation(planner.task, planner.lengths, min(count, size))

    count = problems_that_fit(min(size, 200), 32, seconds, 0.1 * every * step)
    planner.choose(warm_start_validate_every=every, validation_episodes=count)
    every = planner.config.warm_start_validate_every
    return seconds(planner.config.validation_episodes) / every if every else 0.0


def _tokens(groups: Sequence[Sequence[Episode]]) -> int:
    return len(Tree().add(inputs_of(trajectory_of(e).pair) for group in groups for e in group))
