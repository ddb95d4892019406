"""Generated illustrations. Each fills a box of any shape with a look's colours."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from kit.tasks.layout.page import Look

Shapes = Iterator[str]


def mix(one: str, other: str, share: float) -> str:
    """Return the colour that is `share` of the way from one to the other."""
    pairs = zip(bytes.fromhex(one[1:]), bytes.fromhex(other[1:]), strict=True)
    return "#" + bytes(round(a + share * (b - a)) for a, b in pairs).hex()


def rect(x: float, y: float, w: float, h: float, fill: str, radius: float = 0) -> str:
    corner = f' rx="{radius:.0f}"' if radius else ""
    return f'<rect x="{x:.4g}" y="{y:.4g}" width="{w:.4g}" height="{h:.4g}"{corner} fill="{fill}"/>'


def circle(x: float, y: float, radius: float, fill: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius:.3g}" fill="{fill}"/>'


def polygon(points: list[tuple[float, float]], fill: str) -> str:
    return f'<path d="M{" ".join(f"{x:.0f} {y:.0f}" for x, y in points)}z" fill="{fill}"/>'


def _shade(look: Look, depth: float) -> str:
    """Return the second colour, from hazy at depth 0 to dark at depth 1."""
    if depth < 0.5:
        return mix(look.light, look.second, 0.4 + 1.2 * depth)
    return mix(look.second, "#0b1020", depth - 0.5)


def _sky(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    for band in range(4):
        yield rect(0, band * h / 7, w, h, mix(look.light, look.accent, 0.42 - 0.12 * band))
    x, y, radius = rng.uniform(0.35, 0.65) * w, 0.34 * h, 0.17 * min(w, h)
    yield circle(x, y, 1.3 * radius, mix(look.light, "#ffffff", 0.4))
    yield circle(x, y, radius, look.accent)


def _hills(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    yield from _sky(w, h, look, rng)
    for layer in range(4):
        base, count = (0.5 + 0.13 * layer) * h, 7 - layer
        ridge = [
            (w * n / count, base + (-1) ** (n + layer) * rng.uniform(0.03, 0.11) * min(w, h))
            for n in range(count + 1)
        ]
        yield polygon([(0, h), *ridge, (w, h)], _shade(look, layer / 3))


def _waves(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    yield from _sky(w, h, look, rng)
    for layer in range(5):
        y, step = (0.56 + 0.09 * layer) * h, w / (12 - 2 * layer)
        swell = f"q{step / 2:.0f} {-step / 4:.0f} {step:.0f} 0" + f"t{step:.0f} 0" * 13
        start = -rng.uniform(0, step)
        yield f'<path d="M{start:.0f} {y:.0f}{swell}V{h:.0f}H0z" fill="{_shade(look, layer / 4)}"/>'
        if layer == 1:
            x, y, s = rng.uniform(0.3, 0.7) * w, 0.72 * h, 0.3 * min(w, h)
            deck = y - 0.16 * s
            yield polygon([(x, y - 1.2 * s), (x + 0.55 * s, deck), (x, deck)], "#ffffff")
            yield polygon([(x - 4, y - s), (x - 4, deck), (x - 0.42 * s, deck)], look.light)
            hull = [(-0.5, -0.12), (0.62, -0.12), (0.4, 0.14), (-0.34, 0.14)]
            yield polygon([(x + a * s, y + b * s) for a, b in hull], _shade(look, 1))


def _city(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    yield from _sky(w, h, look, rng)
    for layer, count in enumerate((9, 7)):
        wide, tops = w / count, [rng.uniform(0.36, 0.6) * h + layer * h / 5 for _ in range(count)]
        steps = [((n + end) * wide, top) for n, top in enumerate(tops) for end in (0, 1)]
        yield polygon([(0, h), *steps, (w, h)], _shade(look, 0.25 + 0.7 * layer))
    windows = "".join(
        f"M{(n + across) * wide:.0f} {top + wide / 4:.0f}V{h:.0f}"
        for n, top in enumerate(tops)
        for across in (0.3, 0.7)
    )
    pane = wide / 7
    yield (
        f'<path d="{windows}" stroke="{look.light}" stroke-width="{pane:.0f}" '
        f'stroke-dasharray="{pane:.1f} {1.6 * pane:.1f}"/>'
    )


def _records(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    yield rect(0, 0, w, h, look.second)
    for n in range(14):
        tall = rng.uniform(0.15, 0.7) * h
        colour = (mix(look.second, "#ffffff", 0.25), _shade(look, 0.75))[n % 2]
        yield rect((n + 0.12) * w / 14, h - tall, 0.76 * w / 14, h, colour, w / 40)
    x, y, radius = rng.uniform(0.42, 0.58) * w, 0.48 * h, 0.4 * min(w, h)
    for ring in range(7):
        yield circle(x, y, radius * (1 - 0.08 * ring), ("#14141c", "#262633")[ring % 2])
    yield circle(x, y, 0.36 * radius, look.light)
    yield circle(x, y, 0.24 * radius, look.accent)
    yield circle(x, y, 0.04 * radius, "#14141c")


def _garden(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    yield rect(0, 0, w, h, mix(look.second, "#ffffff", 0.45))
    yield circle(0.25 * w, h + 0.3 * w, 0.3 * (w + h), _shade(look, 0.4))
    for n in range(5):
        x, y = (n + 0.5) * w / 5, (0.3 + 0.25 * (n % 2) + rng.uniform(-0.08, 0.08)) * h
        radius, green = min(w / 14, h / 9) * rng.uniform(0.85, 1.15), _shade(look, 0.8)
        leaf = (-1) ** n * 1.3 * radius
        yield rect(x - radius / 12, y, radius / 6, h, green)
        yield (
            f'<path d="M{x:.0f} {y + 3 * radius:.0f}q0 {-radius:.0f} {leaf:.0f} {-radius:.0f}'
            f'q0 {radius:.0f} {-leaf:.0f} {radius:.0f}" fill="{green}"/>'
        )
        petal, heart = (look.accent, look.light) if n % 2 == 0 else ("#ffffff", look.accent)
        # Round dashes of no length, on a ring, are the petals.
        yield (
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{0.8 * radius:.1f}" fill="none" '
            f'stroke="{petal}" stroke-width="{0.85 * radius:.1f}" stroke-linecap="round" '
            f'stroke-dasharray="0 {0.8 * radius * math.tau / 6:.2f}"/>'
        )
        yield circle(x, y, 0.52 * radius, heart)


def _space(w: float, h: float, look: Look, rng: random.Random) -> Shapes:
    x, y, radius = rng.uniform(0.42, 0.58) * w, 0.5 * h, 0.26 * min(w, h)
    yield rect(0, 0, w, h, _shade(look, 0.85))
    yield circle(x, y, 2.4 * radius, _shade(look, 0.75))
    yield circle(x, y, 1.7 * radius, _shade(look, 0.62))
    stars = "".join(f"M{rng.uniform(0, w):.0f} {rng.uniform(0, h):.0f}h0" for _ in range(40))
    yield f'<path d="{stars}" stroke="#fff" stroke-width="3" stroke-linecap="round"/>'
    ring = (
        f'<path d="M{x - 1.7 * radius:.0f} {y:.0f}a{1.7 * radius:.0f} {0.4 * radius:.0f} 0 0 %d '
        f'{3.4 * radius:.0f} 0" fill="none" stroke="{look.light}" stroke-width="{radius / 8:.0f}" '
        f'stroke-linecap="round" transform="rotate(-18 {x:.0f} {y:.0f})"/>'
    )
    yield from (ring % 1, circle(x, y, radius, look.accent), ring % 0)
    yield circle(x - 1.4 * radius, y - 1.1 * radius, radius / 6, look.light)


_SCENES = {
    "hills": _hills,
    "waves": _waves,
    "city": _city,
    "records": _records,
    "garden": _garden,
    "space": _space,
}


def illustration(w: float, h: float, look: Look, name: str) -> str:
    """Return the shapes of a look's scene. Each name gets its own variation."""
    if name != "hero":
        look = replace(look, accent=look.second, second=look.accent)
    return "".join(_SCENES[look.scene](w, h, look, random.Random(f"{look.seed} {name}")))
