"""Finding a teacher's model and adapters, and loading them beside the student."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from peft import load_peft_weights
from torch import Tensor
from trl.trainer.utils import use_adapter

from kit.model.cache import resolved
from kit.model.load import inspect_model, load_model
from kit.model.own_adapter import config_of, folder_of, is_adapter
from kit.model.policy import LoraPolicy
from kit.model.tree import Pair
from kit.runs import stages
from kit.runs.folder import Run
from kit.seeds import fingerprint_of
from kit.teacher import Teacher
from kit.types import KitError


@dataclass(frozen=True)
class Found:
    """A base model's name, and the folders of two adapters for it. None is the base itself."""

    model: str
    after: Path | None = None
    before: Path | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Hash what the teacher computes: its weights, with alpha / rank folded into B."""
        digest = hashlib.sha256(self.model.encode())
        for folder in filter(None, (self.after, self.before)):
            config = config_of(folder)
            scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
            for name, weight in sorted(load_peft_weights(str(folder), device="cpu").items()):
                if not re.search(r"(?<!lm_head)\.lora_[AB]\.weight$", name):
                    raise KitError(
                        f"The teacher {folder} isn't a plain LoRA adapter: it has {name}. Merge it "
                        "into its model, save that and name the folder."
                    )
                digest.update(
                    (weight.float() * (scale if ".lora_B." in name else 1)).numpy().tobytes()
                )
        return digest.hexdigest()[:16]


def _with_base(after: Path, before: Path | None = None) -> Found:
    return Found(resolved(config_of(after).base_model_name_or_path), after, before)


def find(teacher: Teacher, student: LoraPolicy) -> Found:
    """Read a run, an adapter or a model's name, and refuse one that can't teach this student."""
    source = resolved(teacher.source)
    if Path(source).is_dir() and Run(source).started:
        stage = stages.latest(Path(source))
        if not stage or (teacher.mode == "shift" and stage != "grpo"):
            raise KitError(f"The teacher {source} hasn't been trained with GRPO. Train it first.")
        found = _with_base(*(stages.weights_of(Path(source), name) for name in (stage, "sft")))
    else:
        found = _with_base(folder_of(source)) if is_adapter(source) else Found(source)
    try:
        words = inspect_model(found.model)[1].get_vocab()
    except KitError as error:
        raise KitError(
            f"The teacher {teacher.source} must be a run folder, an adapter or a model. {error}"
        ) from None
    if words != inspect_model(student.loaded.name)[1].get_vocab():
        raise KitError(
            f"The teacher {teacher.source} has a different tokenizer from {student.loaded.name}, "
            "so it can't score the student's tokens. Choose a teacher of the same model family."
        )
    if teacher.mode == "shift" and not found.after:
        raise KitError(
            f"`shift` compares a teacher with itself before GRPO, but {teacher.source} is a whole "
            'model. Name its run folder or its adapter, or use mode="distill".'
        )
    return found


def host_of(name: str, student: LoraPolicy) -> LoraPolicy:
    """Return a teacher's base model. The student's serves, unless it has more than LoRA on it."""
    like = student.loaded
    if name == like.name and not like.adapter:
        return student
    template = student.tokenizer.get_chat_template()  # the teacher may have none
    alike = {
        key: getattr(like, key) for key in ("backend", "precision", "max_length", "image_size")
    }
    return load_model(name, chat_template=template, shard=like.shards > 1, **alike)


def log_probs(
    host: LoraPolicy, folder: Path | None, pairs: Sequence[Pair], temperature: float
) -> dict[Pair, Tensor]:
    """Score replies with the adapter in a folder, which PEFT keeps beside the host's own."""
    name = folder and f"teacher_{fingerprint_of(str(folder))}"
    if name and name not in host.model.peft_config:
        host.model.load_adapter(str(folder), name, torch_device="cpu")
    with use_adapter(host.model, name):
        return {pair: s[:, 0].cpu() for pair, s in host.scorer.score(pairs, temperature).items()}
