"""The static Space: one page that holds everything it shows, beside the kit and its notebooks."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kit import plots
from kit.diagnosis.history import history, warm_start_history
from kit.hub import bundle
from kit.publishing.export.card import usage
from kit.publishing.facts import STAGES, Facts
from kit.publishing.formatting import axis, render
from kit.publishing.notebooks import colab_link, standalone
from kit.publishing.recipe import recipe_notebook
from kit.publishing.space.browser import Browser
from kit.publishing.space.first_screen import first_screen
from kit.publishing.space.replay import replay_of
from kit.publishing.space.write_up import CURVES, write_up_html
from kit.runs.folder import Run

_TEMPLATES = Path(__file__).parents[1] / "templates"


def space_files(
    run: Run,
    facts: Facts,
    recipe: str,
    blog: str,
    pictures: Mapping[str, bytes],
    public_repo: str | None,
    scratch: Path,
    browser: Browser | None = None,
    weights: Sequence[str] = (),
) -> dict[str, bytes]:
    """Return the Space's files. Colab can open only the notebooks of a public repo.

    With a `browser`, the page has a box in which a visitor asks the model. `weights` names the
    files of a live Space's model.
    """
    wheel = bundle.wheel(scratch)
    examples = standalone(scratch, wheel)
    notebooks = {"reproduce.ipynb": recipe_notebook(recipe, examples[0])}
    notebooks |= {path.name: path.read_bytes() for path in examples}
    files = {**pictures, **{f"notebooks/{name}": data for name, data in notebooks.items()}}
    files[wheel.name] = wheel.read_bytes()
    home = f"https://huggingface.co/spaces/{public_repo}" if public_repo else ""
    rows = run.metrics()
    log = history(rows) if facts.steps else None
    curves = plots.panel_pictures(log) if log else {}
    if log and curves:
        files[CURVES] = plots.png(plots.figure({"run": log}))
    is_taught = facts.record.config.demonstrations == "expert"
    taught = warm_start_history(rows) if is_taught else None
    script = (_TEMPLATES / "space.js").read_text("utf-8")
    links = {"ask": "Ask the model"} if browser else {}
    links |= {"replay": "Watch it work"} if facts.episodes else {}
    is_held = bool(browser and browser.files)
    links |= {"use": "Use the model"} if weights or is_held else {}
    page = render(
        "space.html",
        browser=browser,
        recipe=recipe,
        facts=facts,
        first_screen=first_screen(facts, links | {"reproduce": "Reproduce it"}),
        stages=STAGES,
        axis=axis,
        replay=replay_of(facts),
        curves=curves,
        warm_start_curves=plots.panel_pictures(taught) if taught else {},
        weights="gguf" if is_held else weights,
        usage=usage(facts, "adapter", "model", base=None if facts.model_on_hub else "base"),
        notebooks=[(name, colab_link(home, name)) for name in notebooks],
        wheel=wheel.name,
        blog=write_up_html(blog, files),
        style=(_TEMPLATES / "space.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    texts = {"index.html": page, "Blog.md": blog}
    return files | {name: text.encode(errors="replace") for name, text in texts.items()}


def space_metadata(facts: Facts) -> dict[str, Any]:
    return {
        "title": facts.title[:100],
        "emoji": "📈",
        "colorFrom": "indigo",
        "colorTo": "purple",
        "short_description": "A small model trained with GRPO, and the evidence",
        "tags": ["grpo", "lora", "grpo-kit"],
        "sdk": "static",
    }
