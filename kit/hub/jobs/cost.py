"""What a job runs on, how long it may take and the most it can cost."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from huggingface_hub import HfApi

from kit.config import Config
from kit.hub.errors import explained
from kit.types import KitError, Task

SETUP_SECONDS = 20 * 60
MARGIN = 1.5


@dataclass(frozen=True)
class Flavor:
    """A kind of machine that Jobs rents out."""

    name: str
    gpus: int
    dollars_per_hour: float
    is_listed: bool = True  # the price is from the table below, and not from the Hub just now


# List prices, for a dry run with no token. A launch always asks the Hub.
LISTED = (
    Flavor("cpu-upgrade", 0, 0.03),
    Flavor("t4-small", 1, 0.40),
    Flavor("t4-medium", 1, 0.60),
    Flavor("l4x1", 1, 0.80),
    Flavor("a10g-small", 1, 1.00),
    Flavor("a10g-large", 1, 1.50),
    Flavor("l40sx1", 1, 1.80),
    Flavor("a100-large", 1, 2.50),
    Flavor("h200", 1, 5.00),
    Flavor("a10g-largex2", 2, 3.00),
    Flavor("l4x4", 4, 3.80),
    Flavor("a10g-largex4", 4, 5.00),
    Flavor("a100x4", 4, 10.00),
)


def flavor_of(name: str, api: HfApi | None) -> Flavor:
    """Return a flavor at the Hub's present price, or without a client at the listed one."""
    flavors = {flavor.name: flavor for flavor in (_offered(api) if api else LISTED)}
    if flavor := flavors.get(name.strip().lower()):
        return flavor
    others = "" if api else " With a token, the Hub's whole list is used."
    raise KitError(f"There is no flavor {name!r}. Choose from: {', '.join(flavors)}.{others}")


@explained("read the prices of Jobs")
def _offered(api: HfApi) -> Iterable[Flavor]:
    per_hour = {"second": 3600, "minute": 60, "hour": 1}
    return [
        Flavor(
            offer.name,
            int(offer.accelerator.quantity) if offer.accelerator else 0,
            offer.unit_cost_usd * per_hour[offer.unit_label],
            is_listed=False,
        )
        for offer in api.list_jobs_hardware()
        if offer.unit_label in per_hour
    ]


def billions_of(model: str) -> float:
    """Read a model's size from its name, such as 0.5B or 135M. A name with none counts as 3B."""
    sizes = re.findall(r"(?i)(?<![a-z\d.])(\d+(?:\.\d+)?)([bm])(?![a-z])", model)
    return max((float(n) / (1 if unit in "bB" else 1000) for n, unit in sizes), default=3.0)


def minutes_for(config: Config, task: Task, prompt_chars: int, model: str, flavor: Flavor) -> int:
    """Return a time-out that assumes a slow card, no shared prompts and replies at their limit.

    It counts one card, since more of them don't shorten decoding or evaluation.
    """
    billions, reply = billions_of(model), config.sampling(task).max_new_tokens
    tokens_a_second = (1e4 if flavor.gpus else 1e2) / (2 * billions)  # forward, at 10 TFLOP/s

    def seconds(episodes: int, turns: int, passes: int) -> float:
        """An update counts as 3 passes through the model, and sampling alone as 1."""
        decoding = math.ceil(episodes / 128) * turns * reply * 0.04 * max(1, billions / 3)
        tokens = episodes * turns * (prompt_chars / 3 + reply)
        return decoding + passes * tokens / tokens_a_second

    turns = 1 if task.credit == "state" else task.max_turns
    drawn = config.groups * config.group_size
    redrawn = config.redraws + 2 * (
        config.exploration == "on"
    )  # it may sample two more steps' worth
    step = 1 + seconds(drawn, turns, 3) + redrawn * seconds(drawn, turns, 1)
    replies = 1 + config.eval_best_of if config.eval_best_of > 1 else 1
    held_out = 3 * config.eval_episodes * config.eval_seeds * replies
    checks = config.steps // config.validate_every if config.validate_every else 0
    work = (
        config.steps * step
        + config.warm_start_steps * (1 + seconds(config.warm_start_batch, turns, 3))
        + seconds(held_out, task.max_turns, 1)
        + checks * seconds(config.validation_episodes, task.max_turns, 1)
    )
    if config.schedule == "auto" and config.minutes:  # the plan will fill that time
        work = 60 * config.minutes
    return 5 * math.ceil((SETUP_SECONDS + MARGIN * work) / 300)


def budget_within(timeout: int) -> float:
    """Return the minutes that a run may plan on, so that it ends before the job's time-out."""
    return round(max(timeout - SETUP_SECONDS / 60, timeout / 2) / MARGIN, 1)


def most_it_costs(flavor: Flavor, minutes: int) -> float:
    return math.ceil(round(flavor.dollars_per_hour * minutes / 60 * 100, 6)) / 100
