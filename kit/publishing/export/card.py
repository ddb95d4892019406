"""The model card."""

from __future__ import annotations

from typing import Any

from kit.pictures import without_pictures
from kit.publishing.export.quantized import Conversion, Scores
from kit.publishing.export.weights import Check
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.rollout import first_prompt
from kit.types import Message


def usage(facts: Facts, name: str, kind: str, base: str | None = None) -> str:
    """Return Python that asks the model at `name`. Only a built-in task lends it a prompt."""
    messages: list[Message] = [{"role": "user", "content": facts.fixed_question or "Your prompt"}]
    if task := facts.task:
        messages = first_prompt(task, task.problem("test", 0, 0))
        messages = [
            {"role": m["role"], "content": without_pictures(m["content"])} for m in messages
        ]
    elif system := facts.record.task.system:
        messages.insert(0, {"role": "system", "content": system})
    values = {"name": name, "kind": kind, "base": base or facts.model, "messages": messages}
    return render("usage.py", facts=facts, **values).strip()


def model_card(facts: Facts, name: str, kind: str, check: Check) -> str:
    return render("card.md", facts=facts, kind=kind, check=check, usage=usage(facts, name, kind))


def gguf_card(facts: Facts, check: Check, conversion: Conversion, scores: Scores | None) -> str:
    """The card shows the task's prompt template, since the file applies only the chat template."""
    prompt = conversion.form.wording(conversion.system) if conversion.form else ""
    shown = {"system": conversion.system, "quantization": conversion.quantization}
    return render(
        "card.md", facts=facts, kind="gguf", check=check, scores=scores, prompt=prompt, **shown
    )


def card_metadata(facts: Facts, kind: str) -> dict[str, Any]:
    return {
        **({"base_model": facts.model} if facts.model_on_hub else {}),
        "library_name": {"model": "peft", "merged": "transformers", "gguf": "gguf"}[kind],
        "pipeline_tag": "image-text-to-text" if facts.record.task.pictures else "text-generation",
        "tags": ["grpo", "lora", "trl", "grpo-kit"],
    }
