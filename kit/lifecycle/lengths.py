"""Refuses a prompt that is too long before training starts, not when it happens to be drawn."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kit.config import Config
from kit.pictures import pictures_in
from kit.rollout import first_prompt, text_of
from kit.types import KitError, Problem, Query, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_OF_ENDLESS = 2  # problems to check at each level of a task that never runs out of them
_MOST_SECONDS = 30  # a task that is slow to start may have too many problems to check them all
_TEMPLATE_TOKENS = 512  # more than a chat template adds


def check_prompts(policy: LoraPolicy, task: Task, config: Config) -> None:
    """Check the first prompt of each problem. Later turns depend on the replies."""
    reply_tokens = config.sampling(task).max_new_tokens
    room = policy.max_length - reply_tokens - _TEMPLATE_TOKENS
    per_picture = max(policy.loaded.image_size // 14, 32) ** 2  # more than any model takes
    deadline = time.monotonic() + _MOST_SECONDS
    for problem in _problems(task, config):
        messages = first_prompt(task, problem)
        # A token is at least a byte long, so most prompts needn't be tokenised.
        if len(text_of(messages).encode()) + per_picture * len(pictures_in(messages)) > room:
            try:
                policy.check_length(policy.renderer.prompt(Query(messages)), reply_tokens)
            except KitError as error:
                raise KitError(
                    f"A {problem.split} problem of {task.name} doesn't fit the model. {error} With "
                    "data, load_task(..., max_prompt_chars=N) leaves out the rows that are longer."
                ) from None
        if time.monotonic() > deadline:
            print(f"Checking every prompt's length would take over {_MOST_SECONDS} s. Going on.")
            return


def _problems(task: Task, config: Config) -> Iterator[Problem]:
    played = {
        "test": config.eval_episodes * config.eval_seeds,
        "validation": config.validation_episodes if config.validate_every else 0,
        "train": None,
    }
    for split, most in played.items():
        size = task.size(split)
        for index in range(_OF_ENDLESS if size is None else size)[:most]:
            for level in range(config.levels_of(task)):
                yield task.problem(split, level, index)
