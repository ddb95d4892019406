"""Puts the planner's choices into words, for someone who has never trained a model."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from kit.display import duration
from kit.train.planning.planner import Planner
from kit.train.planning.teaching import CHECKS_TO_STALL


def text(planner: Planner, by_user: Sequence[str]) -> str:
    config, warnings = planner.config, list(planner.warnings)
    lines = {
        "The model now": _model(planner),
        "Warm start": _warm_start(planner),
        "GRPO": _grpo(planner),
        "Reply limit": f"A reply may have {config.sampling(planner.task).max_new_tokens} tokens "
        f"(pieces of words){_because(planner, 'max_new_tokens')}.",
        "Validation": _validation(planner),
        "Test": _test(planner),
        "Set by you": ", ".join(f"{name}={getattr(config, name)!r}" for name in by_user),
        "Time": _time(planner),
    }
    if sum(planner.seconds.values()) > 1.1 * 60 * config.minutes > 0:
        warnings.append(f"That is over minutes={config.minutes:g}, so training will be cut short.")
    return "\n".join(
        [
            f"The plan for {planner.task.name}:",
            *(f"  {topic}: {line}" for topic, line in lines.items() if line),
            *(f"Warning: {warning}" for warning in warnings),
        ]
    )


def _because(planner: Planner, setting: str) -> str:
    return f", because {planner.reasons[setting]}" if setting in planner.reasons else ""


def _model(planner: Planner) -> str:
    seen = planner.seen
    tries, length = len(seen.episodes), fmean(len(reply.ids) for reply in seen.replies)
    said = f"It was tried {tries} times."
    if planner.task.score_name == "similarity":  # hardly any reply is right word for word
        if known := [x for x in map(planner.task.score, seen.episodes) if x is not None]:
            said = f"In {tries} tries, its similarity to the true replies was {fmean(known):.0%}."
    elif seen.right is not None:
        said = f"It got {seen.right or 'none'} of {tries} tries right."
    facts = [f"Its replies had {length:.0f} tokens on average"]
    facts += [] if seen.valid is None else [f"{seen.valid:.0%} followed the task's format"]
    return f"{said} {', '.join(facts)}, and {seen.cut_off:.0%} were too long to finish."


def _warm_start(planner: Planner) -> str:
    config = planner.config
    if not planner.shown:
        return planner.no_warm_start and f"There is none, because {planner.no_warm_start}."
    steps, batch, what = planner.taught_steps, config.warm_start_batch, "random legal replies"
    if config.demonstrations == "expert":
        what = "true replies"
    said = f"The model first imitates {what}{_because(planner, 'demonstrations')}."
    every = config.warm_start_validate_every
    is_validated = every and steps > CHECKS_TO_STALL * every
    roughly = "about " if steps < config.warm_start_steps else "up to " * bool(is_validated)
    said += f" That takes {roughly}{steps} steps of {batch} prompts"
    if config.demonstrations == "expert" and (rows := planner.task.size("train")):
        said += f", which go {steps * batch / rows:.2g} times through the {rows:,} problems"
    if is_validated:
        said += f". It is checked every {every} steps, and makes way for GRPO if it stops gaining"
    return f"{said}."


def _grpo(planner: Planner) -> str:
    config = planner.config
    if not config.steps:
        return f"There is none, because {planner.reasons.get('steps', '`steps` is 0')}."
    steps = f"up to {config.steps}" if config.patience else config.steps
    return (
        f"It learns from rewards for {steps} steps{_because(planner, 'steps')}. A step compares "
        f"{config.group_size} replies to each of {config.groups} prompts"
        f"{_because(planner, 'group_size')}."
    ) + " Where all of them fail, it learns from the true reply." * config.imitation


def _validation(planner: Planner) -> str:
    config, count = planner.config, planner.validated
    if count is None:
        return ""
    if not config.validate_every:
        return f"There is none, because {count} problems are too few to choose a checkpoint by."
    said = f"Every {config.validate_every} steps, it is checked on {count} other problems."
    if config.keep_best:
        said += " The best weights are kept, even if they are those from before GRPO."
    if config.patience:
        said += f" GRPO stops after {config.patience} checks with no gain, or once all is solved."
    return said


def _test(planner: Planner) -> str:
    count, size = planner.config.eval_episodes, planner.task.size("test")
    if not count:
        return ""
    some = (
        f"{count:,} of the {size:,}" if size and count < size else f"{min(count, size or count):,}"
    )
    return f"Each stage is scored on {some} held-out problems, which it never trains on."


def _time(planner: Planner) -> str:
    if not planner.timed:
        return ""
    parts = ", ".join(f"{name} {duration(part)}" for name, part in planner.seconds.items())
    sooner = ", or less if GRPO stops early" if planner.config.patience else ""
    return f"about {duration(sum(planner.seconds.values()))}{sooner} ({parts})."
