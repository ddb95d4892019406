"""grpo-kit: train small language models with GRPO and LoRA.

Names load on first use, so `import kit` loads no ML library and Unsloth can always come first.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "KitError": "kit.types",
    "Problem": "kit.types",
    "Reward": "kit.types",
    "Step": "kit.types",
    "Task": "kit.types",
    "Teacher": "kit.teacher",
    "Run": "kit.runs.folder",
    "check_gpu": "kit.hardware",
    "load_model": "kit.restore",
    "load_task": "kit.tasks.load",
    "audit": "kit.auditing",
    "check_task": "kit.tasks.check",
    "serve": "kit.tasks.openenv.server",
    "plan": "kit.api",
    "evaluate": "kit.api",
    "warm_start": "kit.api",
    "grpo": "kit.api",
    "GRPOTrainer": "kit.train.trainer",
    "GRPOConfig": "kit.train.script_config",
    "plot": "kit.plots",
    "publish": "kit.publishing.publish",
    "publish_model": "kit.publishing.publish",
    "doctor": "kit.diagnosis.report",
    "preview": "kit.notebook.views",
    "playground": "kit.notebook.playground",
    "replay": "kit.notebook.views",
    "launch": "kit.hub.jobs.launch",
    "Job": "kit.hub.jobs.handle",
    "compare": "kit.lifecycle.comparing",
}

__all__ = [*_HOMES, "rewards"]


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("kit.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'kit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
