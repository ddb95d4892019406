"""The kit's one Jinja environment. Whatever goes into an HTML template is escaped."""

from __future__ import annotations

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, /, **values: object) -> str:
    """Fill in a template, named by its path in the kit, such as "notebook/templates/a.html"."""
    return TEMPLATES.get_template(f"{template}.jinja").render(values)


def data_address(data: bytes | str, kind: str = "image/svg+xml") -> str:
    """Return a picture as the `src` of an <img>, where scripts in an SVG don't run."""
    encoded = b64encode(data.encode() if isinstance(data, str) else data).decode()
    return f"data:{kind};base64,{encoded}"


def shortened(text: str, limit: int = 1200) -> str:
    """Keep both ends of a long text: a reply's answer is usually at its end."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[…]\n{text[-limit // 2 :]}"


TEMPLATES.filters.update(address=data_address, shortened=shortened)
