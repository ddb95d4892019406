"""The files that a live Space has besides the static ones: an app, and the adapter it runs."""

from __future__ import annotations

import json
from pathlib import Path

from kit.hub import bundle
from kit.hub.jobs.dependencies import project_of
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.publishing.space.first_screen import first_screen
from kit.publishing.targets import Files
from kit.runs.folder import Run
from kit.types import KitError

LIVE_METADATA = {
    "sdk": "gradio",
    "sdk_version": "6.34.0",
    "python_version": "3.12",  # ZeroGPU runs only some versions
    "app_file": "app.py",
}
_MOST_BASE_BYTES = 900_000_000  # a Space holds 1 GB
_UNUSED = {"torch", "huggingface-hub", "ipywidgets", "matplotlib"}  # ZeroGPU has the first two
_UNUSED |= {"unsloth", "unsloth-zoo", "trl", "bitsandbytes", "torchao", "gguf"}


def live_files(run: Run, facts: Facts, adapter: Files) -> Files:
    if tools := ", ".join(facts.record.task.tools):
        raise KitError(
            f"The model was trained with tools ({tools}), and a live Space doesn't run your code. "
            "Publish the static Space."
        )
    source, system = facts.record.task.source, facts.record.task.system or ""
    settings = {
        "title": facts.title,
        "first_screen": first_screen(facts, {"ask": "Try it yourself"}),
        "base": facts.model if facts.model_on_hub else None,
        "task": source.model_dump() if source and facts.task else None,
        "levels": run.config.levels,
        "system": system,
        "thinking": facts.record.model.thinking,
        "image_size": facts.record.model.image_size * facts.record.task.pictures,
        "example": facts.fixed_question or next(map(facts.question, facts.last_episodes), ""),
        "labels": facts.record.task.labels,
        "label_replies": facts.label_replies,
        "max_new_tokens": facts.max_new_tokens,
    }
    # ZeroGPU chooses torch, and Gradio chooses huggingface_hub.
    pins = [pin for pin in bundle.requirements() if project_of(pin) not in _UNUSED]
    pins += ["torchvision"] * facts.record.task.pictures
    texts = {
        "app.py": render("app.py"),
        "app.json": json.dumps(settings, indent=1),
        "requirements.txt": "\n".join(["spaces", "torch", *pins, ""]),
    }
    return {
        **{name: text.encode() for name, text in texts.items()},
        **{f"adapter/{name}": content for name, content in adapter.items()},
        **({} if facts.model_on_hub else _local_base(Path(run.record.model.name))),
    }


def _local_base(folder: Path) -> Files:
    """A base model that isn't on the Hub is uploaded with the app."""
    paths = [*folder.glob("*.safetensors*"), *folder.glob("config.json")]
    paths += folder.glob("generation_config.json")
    if sum(path.stat().st_size for path in paths) > _MOST_BASE_BYTES:
        raise KitError(
            f"The base model in {folder} is over {_MOST_BASE_BYTES // 10**6} MB, too large for a "
            "Space. Train from a model on the Hub, or publish the static Space."
        )
    return {f"base/{path.name}": path for path in paths}
