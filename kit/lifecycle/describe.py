"""Describes a policy, a task and rewards for a run's record."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit import hardware
from kit.evaluation import behaviour
from kit.model.small_files import can_see
from kit.rewards.origin import origin
from kit.runs.record import (
    Environment,
    ModelRecord,
    RewardRecord,
    RunRecord,
    TaskRecord,
    TaskSource,
)
from kit.tasks.data.dataset import DatasetTask
from kit.tasks.load import shows_pictures
from kit.tasks.mixture import parts_of
from kit.tasks.tools import ToolTask, questions_of
from kit.types import Reward, Task

if TYPE_CHECKING:
    from kit.model.policy import LoraPolicy

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def describe(policy: LoraPolicy, task: Task, saved: RunRecord) -> dict[str, Any]:
    """Return the parts of a record that every stage has."""
    loaded, lora = policy.loaded, policy.model.peft_config["default"]
    return {
        "model": ModelRecord(
            name=loaded.name,
            lora_rank=lora.r,
            lora_alpha=lora.lora_alpha,
            load_in_4bit=loaded.load_in_4bit,
            max_length=loaded.max_length,
            fingerprint=_fingerprint(Path(loaded.name)),
            image_size=loaded.image_size * can_see(policy.model.config),
            thinking=loaded.thinking,
            chat_template=loaded.chat_template,
            adapter=loaded.adapter,
            adapter_fingerprint=loaded.adapter_fingerprint,
        ),
        "task": TaskRecord(
            name=task.name,
            source=TaskSource(**task.source) if task.source else None,
            fingerprint=str(task.fingerprint),
            split_by_wording=saved.task.split_by_wording,
            matches_free_text=saved.task.matches_free_text,
            pictures=bool(policy.renderer.vision) and shows_pictures(task),
            rows=task.size("train") or 0,
            system=task.system,
            reply=[questions_of(part).reply for part in parts_of(task).values()],
            example_turns=list(questions_of(task).example_turns),
            max_new_tokens=task.max_new_tokens,
            columns=_columns(task),
            labels=list(questions_of(task).answer_labels) * (task.demonstrates == "labels"),
            tools=list(task.toolbox.functions) if isinstance(task, ToolTask) else [],
        ),
        "environment": Environment(
            versions=hardware.versions(),
            hardware=str(loaded.hardware),
            backend=loaded.backend,
            precision=loaded.precision,
            fallbacks=list(loaded.fallbacks),
        ),
    }


def with_rewards(task: Task, rewards: Sequence[Reward], saved: RunRecord) -> dict[str, Any]:
    """Return how a task and its rewards behave. With no rewards, the saved ones are left alone."""
    parts: dict[str, Any] = {"behaviour": behaviour.observe(task, rewards, saved.behaviour)}
    return parts | ({"rewards": [_reward(reward, task) for reward in rewards]} if rewards else {})


def _columns(task: Task) -> dict[str, Any]:
    inner = questions_of(task)
    return asdict(inner.column_map) if isinstance(inner, DatasetTask) else {}


def _reward(reward: Reward, task: Task) -> RewardRecord:
    expression, code = origin(reward, task)
    return RewardRecord(
        name=reward.name,
        weight=reward.weight,
        task=reward.task,
        expression=expression,
        code=code,
        source=reward.source,
        success=reward.success,
    )


def _fingerprint(folder: Path) -> str:
    """Hash evenly spaced pieces of a model's weights, as reading gigabytes would be slow."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for place in range(_SAMPLES):
                file.seek(path.stat().st_size * place // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16] if files else ""
