"""Fill in the templates of a Space or a model card, and format what goes into them."""

from __future__ import annotations

import math
import re

from kit import templating


def render(template: str, /, **values: object) -> str:
    """Fill in a template from publishing/templates, which may call the functions below."""
    helpers = {"number": number, "md": escape_markdown, "fenced": fenced}
    return templating.render(f"publishing/templates/{template}", **helpers, **values)


def number(value: float | str | None, sign: str = "") -> str:
    value = math.nan if value is None else float(value)
    return f"{value:{sign}.3f}".replace("-", "−") if math.isfinite(value) else "n/a"


def escape_markdown(value: object) -> str:
    """Keep a name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&$#~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))


def fenced(code: str) -> str:
    """Put Python in a Markdown fence that is longer than any run of backticks within it."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    return f"{fence}python\n{code}\n{fence}"
