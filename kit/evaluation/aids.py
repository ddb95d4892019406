"""The help that a run's result had, beyond its rewards."""

from __future__ import annotations

from kit.runs.record import RunRecord

_WARM_STARTS = {
    "expert": "The warm start taught true replies, from the data or from the task's expert.",
    "format": "The warm start taught the format of replies, with no true ones.",
    "none": "It had a warm start.",  # the setting was changed afterwards
}


def aids_of(record: RunRecord, warm_started: bool, grpo: bool = True) -> list[str]:
    """Name each aid in a sentence. Without `grpo`, name only those of the warm start."""
    config = record.config
    aids = [f"It began from the adapter {record.model.adapter}."] if record.model.adapter else []
    # A task with tools demonstrates only true transcripts, whatever the setting says.
    taught = "expert" if record.task.tools else config.demonstrations
    aids += [_WARM_STARTS[taught]] if warm_started else []
    if not grpo:
        return aids
    aids += record.aids
    aids += ["Where a whole group failed, GRPO learned from the true reply."] * config.imitation
    aids += [f"It learned from the teacher {t.source} ({t.mode})." for t in record.teachers]
    changed = [
        f"Its `{subject}` setting changed after step {change.step}."
        for change in record.changes
        for subject in ("demonstrations", "exploration", "imitation", "teacher")
        if any(line.startswith(subject) for line in change.changes)
    ]
    if config.exploration == "on":
        later = "Any later steps ran with the exploration rule as it is now."
        aids.append(later if record.aids else "GRPO ran with the exploration rule.")
    elif record.aids or record.teachers or config.imitation or changed:
        aids.append("The exploration rule is off.")
    else:
        aids.append("It is textbook GRPO, with no exploration rule.")
    return aids + changed
