"""The part of a static Space that runs the model in the visitor's browser."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kit.publishing.export.form import pieces, values_in
from kit.publishing.export.quantized import FILE, Conversion, Scores
from kit.publishing.export.weights import NothingLearned
from kit.publishing.facts import Facts
from kit.publishing.space.wllama import wllama_files
from kit.publishing.targets import Files
from kit.runs.folder import Run
from kit.secrets import redact
from kit.types import KitError, Task

MOST_BYTES = 900_000_000  # a Space holds 1 GB, and a browser needs the whole model in memory
_PROMPT_TOKENS = 2048  # a browser sets aside the memory for these when the model starts
# A browser allows threads only on a page with these headers. Without them, wllama uses one.
_HEADERS = {
    "cross-origin-embedder-policy": "require-corp",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "cross-origin",
}


@dataclass(frozen=True)
class Browser:
    """What the Space needs to run the model, or in `absent` why it doesn't."""

    absent: str = ""
    files: Files = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # for ask.js
    labels: Sequence[str] = ()
    wording: str = ""
    megabytes: int = 0
    scores: Scores | None = None


def browser_part(
    run: Run, facts: Facts, task: Task | None, scratch: Path, examples: bool
) -> Browser | None:
    """With `examples`, a visitor can fill in one of the held-out questions that the page shows."""
    if task and task.max_turns > 1:
        print("Only a task of single questions runs in the browser. This Space has its replays.")
        return None
    conversion = Conversion(run, facts, task, "q8_0")
    if not (form := conversion.form):
        raise KitError(
            "The Space can't prompt the model as in training without the run's task. Pass it as "
            "task=, or name it with --task."
        )
    if absent := _absence(conversion):
        return _without_model(absent)
    runtime = wllama_files()
    try:
        file, _ = conversion.write(scratch)
    except NothingLearned:
        return _without_model("Training left the model as it was, so there is no new model to try.")
    sizes = {name: len(data) for name, data in runtime.items()} | {FILE: file.stat().st_size}

    renderer = conversion.renderer
    shown = [renderer.render(p) for p in map(form.prompt_of, facts.last_episodes) if p]
    longest = max((len(renderer.encode(prompt)) for prompt in shown), default=0)
    text, begun = renderer.template.prompt(form.messages)
    settings = {
        "file": FILE,
        "sizes": sizes,
        "prompt": pieces(text),
        "replyStart": pieces(begun),
        "examples": [
            values for prompt in shown if examples and (values := values_in(prompt, text))
        ],
        "labels": facts.label_replies,
        "maxNewTokens": facts.max_new_tokens,
        "context": min(conversion.context, max(_PROMPT_TOKENS, 2 * longest) + facts.max_new_tokens),
    }
    script = Path(__file__).parents[1] / "templates" / "ask.js"
    return Browser(
        files={FILE: file, "ask.js": script, **runtime},
        metadata={"custom_headers": _HEADERS},
        settings=redact(settings),
        labels=form.labels,
        wording=form.wording(conversion.system),
        megabytes=math.ceil((sizes[FILE] + sizes["wllama/main.wasm"]) / 1e6),
        scores=conversion.scores(),
    )


def _without_model(reason: str) -> Browser:
    print(f"{reason} The Space is built without it.")
    return Browser(reason)


def _absence(conversion: Conversion) -> str:
    if conversion.obstacle:
        return f"This model can't run in a browser: {conversion.obstacle}."
    if conversion.size > MOST_BYTES:
        return (
            f"This model is too large to run in a browser: it takes {conversion.size / 1e6:,.0f} "
            f"MB, and the limit is {MOST_BYTES / 1e6:,.0f} MB."
        )
    return ""
