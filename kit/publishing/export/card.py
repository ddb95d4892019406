"""The model card."""

from __future__ import annotations

from typing import Any

from kit.publishing.export.weights import Check
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.rollout import first_prompt
from kit.types import Message


def model_card(facts: Facts, name: str, merged: bool, check: Check) -> str:
    """`name` is what `from_pretrained` is given. Only a built-in task lends the card a prompt."""
    messages: list[Message] = [{"role": "user", "content": "Your prompt"}]
    if task := facts.task:
        messages = first_prompt(task, task.problem("test", 0, 0))
    elif system := facts.record.task.system:
        messages.insert(0, {"role": "system", "content": system})
    return render("card.md", facts=facts, name=name, merged=merged, check=check, messages=messages)


def card_metadata(facts: Facts, merged: bool) -> dict[str, Any]:
    return {
        **({"base_model": facts.model} if facts.model_on_hub else {}),
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["grpo", "lora", "trl", "grpo-kit"],
    }
