"""Validates the warm start as it goes, and winds it down once it stops paying or time is short."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from kit import ranks
from kit.runs.files import extend_last_row
from kit.runs.stopping import warm_start_end
from kit.train.callbacks import Logging
from kit.train.validation import Validator


class HandOver(TrainerCallback):  # type: ignore[misc]
    """It acts as a step begins, so that a resumed run makes up for a validation that was stopped.

    `first_step` is where the learning rate's schedule begins.
    """

    def __init__(self, validator: Validator, logging: Logging, first_step: int) -> None:
        self.validator, self.logging, self.first_step = validator, logging, first_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        done, end = state.global_step, ranks.on_first(self._end)
        if end < args.max_steps:  # the rate still falls to 0, by the earlier end
            factor = max(end - done, 1) / max(end - self.first_step, 1)
            for group in parts["optimizer"].param_groups:
                group["lr"] = min(group["lr"], group["initial_lr"] * factor)

    def _end(self) -> int:
        run, rows = self.logging.run, self.logging.rows
        config, end = run.config, warm_start_end(run.config, self.logging.plan, rows)
        step, every = rows[-1]["step"] if rows else 0, config.warm_start_validate_every
        taken = step - self.first_step
        is_due = every and taken > 0 and taken % every == 0 and step + every < end
        if is_due and "validation" not in rows[-1] and (found := self.validator.measure(step)):
            added = {"validation": found.mean}
            if found.successes:
                added["validation/successes"] = sum(found.successes)
            extend_last_row(run.path / "metrics.jsonl", added)
            rows[-1] |= added
            return warm_start_end(config, self.logging.plan, rows)
        return end
