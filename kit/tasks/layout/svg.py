"""Draw a page as SVG that stands alone: no scripts, links or font files."""

from __future__ import annotations

import math
import random
from functools import lru_cache
from html import escape

from kit.pictures import Picture
from kit.tasks.layout.art import circle, illustration, mix, polygon, rect
from kit.tasks.layout.page import FAINT, LEADING, LOUD, SIDES, Element, Look, Page, text_width

_FONTS = {"sans-serif": "Helvetica,Arial,sans-serif", "serif": "Georgia,Times,serif"}


def draw(page: Page) -> str:
    """Return a page as an SVG document."""
    width, height = f"{page.width:.4g}", f"{page.height:.4g}"
    layers = sorted(page.elements, key=lambda element: element.z)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="{_FONTS[page.look.font]}">'
        f"{rect(0, 0, page.width, page.height, page.look.paper)}"
        f"{''.join(_framed(element, page.look) for element in layers)}</svg>"
    )


@lru_cache(maxsize=256)
def photograph(page: Page) -> Picture:
    """Return a page as pixels. The fonts are matplotlib's, so that every machine draws the same."""
    import matplotlib
    from resvg_py import svg_to_bytes

    png = svg_to_bytes(
        draw(page),
        zoom=512 / max(page.width, page.height),
        skip_system_fonts=True,
        font_dirs=[f"{matplotlib.get_data_path()}/fonts/ttf"],
        serif_family="DejaVu Serif",
        sans_serif_family="DejaVu Sans",
    )
    return Picture.of(bytes(png))


def _framed(element: Element, look: Look) -> str:
    """Draw an element at its locked ratio and fit that to its box, so that a stretch shows."""
    x, y, w, h = element.box
    natural = h * element.ratio if element.ratio else w
    shapes = _shapes(element, natural, h, look)
    clip = "" if element.kind == "image" else ' overflow="visible"'
    drawn = (
        f'<svg x="{x:.4g}" y="{y:.4g}" width="{w:.4g}" height="{h:.4g}" '
        f'viewBox="0 0 {natural:.4g} {h:.4g}" preserveAspectRatio="none"{clip}>{shapes}</svg>'
    )
    if element.emphasis == FAINT:
        return f'<g opacity=".22">{drawn}</g>'
    if element.emphasis == LOUD:
        drawn += (
            f'<path d="M{x - 4:.0f} {y - 4:.0f}h{w + 8:.0f}v{h + 8:.0f}h{-w - 8:.0f}z" '
            f'fill="none" stroke="{look.accent}" stroke-width="4"/>'
        )
    return drawn


def _shapes(element: Element, w: float, h: float, look: Look) -> str:
    text, kind = element.text, element.kind
    match kind:
        case "image":
            return illustration(w, h, look, element.id)
        case "button":
            plate = _outlined(rect(0, 0, w, h, look.accent, h / 2), look)
            return plate + _type(text, w / 2, h / 2, 0.42 * h, 0.9 * w, look.paper)
        case "badge":
            return _badge(text, w, h, look)
        case "logo":
            mark = [(0.3 * h, 0.64 * h), (0.5 * h, 0.29 * h), (0.7 * h, 0.64 * h)]
            return (
                rect(0, 0, w, h, mix(look.paper, look.ink, 0.08), h / 2)
                + circle(h / 2, h / 2, 0.38 * h, look.ink)
                + polygon(mark, look.paper)
                + _type(text, h, h / 2, 0.45 * h, w - h, look.ink, "left")
            )
        case "label":
            plate, ink = (
                (look.ink, look.paper) if element.importance > 1 else (look.paper, look.ink)
            )
            size = h / 1.4 / LEADING
            return rect(0, 0, w, h, plate) + _type(text, w / 2, h / 2, size, 0.95 * w, ink)
        case "strip":
            plate = rect(0, 0, w, h, mix(look.paper, look.ink, 0.12))
            return plate + _type(text, w / 2, h / 2, 0.42 * h, 0.95 * w, look.ink, bold=False)
        case "barcode":
            return _barcode(w, h, look.seed)
        case "table":
            rules = "".join(
                f"M0 {h * n / 6:.0f}h{w:.0f}M{w * n / 6:.0f} 0v{h:.0f}" for n in range(7)
            )
            return f'<path d="{rules}" stroke="{look.second}"/>' + rect(0, 0, w, h / 6, look.second)
    if not text:
        return _placeholder(kind, w, h, look)
    side = element.side or "left"
    size = element.type_size
    return _type(text, SIDES[side] * w, h / 2, size, w, look.ink, side, kind == "heading")


def _outlined(shape: str, look: Look) -> str:
    """Outline a shape in the paper's colour, so that it stands out from a picture beneath."""
    return f'<g stroke="{look.paper}" stroke-width="3" stroke-linejoin="round">{shape}</g>'


def _type(
    text: str,
    edge: float,
    middle: float,
    size: float,
    room: float,
    colour: str,
    side: str = "center",
    bold: bool = True,
) -> str:
    """Set lines of type. Their lengths are fixed, so they fit whichever font the viewer has."""
    lines, spans = text.split("\n") if text else [], []
    for number, line in enumerate(lines):
        length = max(1.0, min(room, size * text_width(line)))
        baseline = middle + size * (LEADING * (number - (len(lines) - 1) / 2) + 0.35)
        spans.append(
            f'<text x="{edge - SIDES[side] * length:.4g}" y="{baseline:.4g}" '
            f'textLength="{length:.4g}" lengthAdjust="spacingAndGlyphs">{escape(line)}</text>'
        )
    weight = ' font-weight="700"' if bold else ""
    return f'<g font-size="{size:.3g}" fill="{colour}"{weight}>{"".join(spans)}</g>'


def _badge(text: str, w: float, h: float, look: Look) -> str:
    rays = [(math.tau * n / 32, 0.5 - 0.06 * (n % 2)) for n in range(32)]
    star = [(w * (0.5 + r * math.cos(a)), h * (0.5 + r * math.sin(a))) for a, r in rays]
    return _outlined(polygon(star, look.ink), look) + _type(
        text, w / 2, h / 2, 0.22 * h, 0.72 * w, look.paper
    )


def _barcode(w: float, h: float, seed: int) -> str:
    rng = random.Random(seed)
    dashes = " ".join(f"{rng.randint(1, 3) * w / 100:.2g}" for _ in range(17))
    return (
        rect(0, 0, w, h, "#ffffff")
        + f'<path d="M{0.08 * w:.0f} {0.42 * h:.0f}h{0.84 * w:.0f}" stroke="#111" '
        f'stroke-width="{0.6 * h:.0f}" stroke-dasharray="{dashes}"/>'
        + _type(f"{seed:010}", w / 2, 0.85 * h, 0.19 * h, 0.84 * w, "#111", bold=False)
    )


def _placeholder(kind: str, w: float, h: float, look: Look) -> str:
    """Draw bars for a box of text that came without its words."""
    if kind == "heading":
        return rect(0, 0.1 * h, w, 0.8 * h, look.ink, 2)
    count = max(1, round(h / 12))
    lines = "".join(
        f"M0 {(n + 0.5) * h / count:.1f}h{w * (0.6 if 0 < n == count - 1 else 1):.0f}"
        for n in range(count)
    )
    return f'<path d="{lines}" stroke="{look.ink}" stroke-width="5" opacity=".35"/>'
