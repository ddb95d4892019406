"""The model card."""

from __future__ import annotations

from typing import Any

from kit.pictures import without_pictures
from kit.publishing.export.form import QUESTION
from kit.publishing.export.quantized import Conversion, Scores
from kit.publishing.export.weights import Check
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.rollout import first_prompt, text_of
from kit.secrets import redact
from kit.types import Message


def model_card(facts: Facts, name: str, kind: str, check: Check) -> str:
    """`name` is what `from_pretrained` is given. Only a built-in task lends the card a prompt."""
    messages: list[Message] = [{"role": "user", "content": facts.fixed_question or "Your prompt"}]
    if task := facts.task:
        messages = first_prompt(task, task.problem("test", 0, 0))
        messages = [
            {"role": m["role"], "content": without_pictures(m["content"])} for m in messages
        ]
    elif system := facts.record.task.system:
        messages.insert(0, {"role": "system", "content": system})
    return render("card.md", facts=facts, name=name, kind=kind, check=check, messages=messages)


def gguf_card(facts: Facts, check: Check, conversion: Conversion, scores: Scores | None) -> str:
    """The card shows the task's prompt template, since the file applies only the chat template."""
    form, prompt = conversion.form, ""
    if form and form.labels != [QUESTION]:
        filled = form.filled([f"{{{label}}}" for label in form.labels])
        prompt = redact(text_of([m for m in filled if m["content"] != conversion.system]))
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
