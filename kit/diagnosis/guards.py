"""The doctor's rules, for a run in progress."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kit.diagnosis import policy_rules, reward_rules
from kit.diagnosis.findings import Finding
from kit.diagnosis.history import History, LogEntry, history

if TYPE_CHECKING:
    from kit.runs.record import RunRecord

__all__ = ["Finding", "check", "examine"]

_RULES = (
    policy_rules.non_finite,
    reward_rules.reward_collapse,
    policy_rules.kl_blowup,
    policy_rules.entropy_blowup,
    reward_rules.one_component_gain,
    policy_rules.truncated,
    reward_rules.tied_groups,
    policy_rules.action_collapse,
    policy_rules.length_collapse,
    policy_rules.length_growth,
    policy_rules.entropy_collapse,
    reward_rules.dead_reward,
)


def check(rows: Sequence[LogEntry], record: RunRecord | None = None) -> list[Finding]:
    """Return what is or was wrong in the rows so far: at most one finding a code, fatal first.

    With the run's `record`, a fall that follows a deliberate change of reward is no collapse.
    """
    return examine(history(rows, record))


def examine(log: History) -> list[Finding]:
    rules = _RULES if log.is_rl else (policy_rules.non_finite,)
    found = [finding for rule in rules if (finding := rule(log))]
    return sorted(found, key=lambda finding: not finding.fatal)
