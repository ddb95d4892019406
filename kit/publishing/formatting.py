"""Fill in the templates of a Space or a model card, and format what goes into them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable

from kit import templating
from kit.display import duration
from kit.evaluation.scale import number


def render(template: str, /, **values: object) -> str:
    """Fill in a template from publishing/templates, which may call the functions named here."""
    helpers = {"number": number, "md": escape_markdown, "fenced": fenced, "duration": duration}
    return templating.render(f"publishing/templates/{template}", **helpers, **values)


def axis(values: Iterable[float | None]) -> Callable[[float], float]:
    """Return where a value lies, in percent, on an axis that holds zero and these values."""
    ends = [0.0, *(value for value in values if value is not None and math.isfinite(value))]
    low, span = min(ends), max(ends) - min(ends) or 1.0
    return lambda value: round(min(100, max(0, 100 * (value - low) / span)), 2)


def escape_markdown(value: object) -> str:
    """Keep a name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&$#~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))


def fenced(code: str) -> str:
    """Put Python in a Markdown fence that is longer than any run of backticks within it."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    return f"{fence}python\n{code}\n{fence}"
