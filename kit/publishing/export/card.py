"""The model card."""

from __future__ import annotations

from huggingface_hub import ModelCardData

from kit.publishing.export.model import Check
from kit.publishing.facts import TEMPLATES, Facts
from kit.rollout import messages_of
from kit.tasks.load import load_task
from kit.types import Message


def model_card(facts: Facts, name: str, merged: bool, check: Check) -> str:
    """`name` is what `from_pretrained` is given. Only a built-in task lends the card a prompt."""
    messages: list[Message] = [{"role": "user", "content": "Your prompt"}]
    if facts.source and facts.built_in:
        task = load_task(facts.source["source"], **facts.source["options"])
        messages = messages_of(task.start(task.problem("test", 0, 0)))
    elif facts.system:
        messages.insert(0, {"role": "system", "content": facts.system})
    usage = TEMPLATES.get_template("usage.py.jinja").render(
        name=repr(name),
        base=repr(facts.model),
        on_hub=facts.model_on_hub,
        merged=merged,
        messages=[repr(message) for message in messages],
        limit=facts.max_new_tokens,
    )
    data = ModelCardData(
        base_model=facts.model if facts.model_on_hub else None,
        library_name="transformers" if merged else "peft",
        pipeline_tag="text-generation",
        tags=["grpo", "lora", "trl", "grpo-kit"],
    )
    body = TEMPLATES.get_template("card.md.jinja").render(
        facts=facts, merged=merged, check=check, usage=usage.strip()
    )
    return f"---\n{data.to_yaml()}\n---\n\n{body}"
