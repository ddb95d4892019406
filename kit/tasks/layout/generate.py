"""Make a good page, and the brief that it meets."""

from __future__ import annotations

import random
import textwrap
from dataclasses import replace

from kit.tasks.layout import themes
from kit.tasks.layout.metrics import white_space
from kit.tasks.layout.page import (
    GAP,
    LEADING,
    REGIONS,
    SIDES,
    Box,
    Brief,
    Element,
    Look,
    Page,
    Place,
    text_width,
)
from kit.tasks.layout.templates import FAMILIES, Part, Template

_MIRROR = {"left": "right", "center": "center", "right": "left"}
_GUTTER = 20.0
_INSET = 28.0


def good_page(family: str, rng: random.Random, unseen: bool, keep_out: bool = False) -> Page:
    """Return a well-made page. `unseen` picks templates, styles and goals kept from training."""
    templates = FAMILIES[family].templates
    name = rng.choice([name for name in templates if templates[name].unseen == unseen])
    style = rng.choice([s for s in themes.STYLES if (s in themes.UNSEEN_STYLES) == unseen])
    goal = rng.choice([g for g in themes.CALLS if (g in themes.UNSEEN_GOALS) == unseen])
    theme = rng.choice(themes.THEMES)
    font, palettes = themes.STYLES[style]
    paper, ink, accent, second, light = rng.choice(palettes).split()
    look = Look(paper, ink, accent, second, light, font, theme.scene, rng.getrandbits(30))
    page = Page(family, (), look=look, name=name)
    page = _arrange(page, templates[name], _texts(theme, goal, rng), rng)

    followers = {member.id for members in page.groups.values() for member in members[1:]}
    places = tuple(
        Place(e.id, page.region_of(e.box), (e.side, e.box.edge(e.side), e.box.middle))
        for e in page.elements
        if e.side and e.id not in followers
    )
    taken = {page.region_of(e.box) for e in page.elements if e.kind != "image"}
    free = [region for region in REGIONS if region not in taken]
    clear = rng.choice(free) if keep_out and free else None
    return replace(page, brief=Brief(style, goal, places, round(white_space(page), 1), clear))


def _texts(theme: themes.Theme, goal: str, rng: random.Random) -> dict[str, str]:
    title = rng.choice(theme.titles)
    stories = rng.sample(theme.stories, 5)
    return {
        **dict(zip(("lead", "story", "extra", "caption", "note"), stories, strict=True)),
        "title": rng.choice((title, title.upper())),
        "masthead": rng.choice(theme.mastheads).upper(),
        "subtitle": rng.choice(theme.lines),
        "cta": rng.choice(themes.CALLS[goal]),
        "logo": theme.brand,
        "badge": rng.choice(themes.BADGES),
        "price": rng.choice(themes.PRICES),
        "details": rng.choice(themes.DETAILS),
        "teaser": rng.choice(themes.TEASERS),
        "sponsors": rng.choice(themes.SPONSORS),
    }


def _typeset(text: str, size: float, width: float, most_lines: int) -> tuple[str, float, float]:
    """Wrap text into even lines, shrinking it to fit. Return it with its width and height."""
    for count in range(1, most_lines + 1):
        wraps = (textwrap.wrap(text, n, break_long_words=False) for n in range(1, len(text) + 1))
        lines = next(wrap for wrap in wraps if len(wrap) <= count)
        widest = max(map(text_width, lines))
        if widest * size <= width:
            break
    size = min(size, width / widest)
    return "\n".join(lines), widest * size, len(lines) * size * LEADING


def _element(name: str, part: Part, text: str, width: float, rng: random.Random) -> Element:
    """Return an element at its natural size. A picture's height is settled by its row."""
    match part.kind:
        case "heading" if name == "masthead":
            text, w, h = _typeset(text, 120, rng.uniform(0.85, 1) * width, 1)
        case "heading":
            text, w, h = _typeset(text, rng.uniform(56, 72), 0.88 * width, 2)
        case "text":
            size = rng.uniform(21, 25) if name == "subtitle" else rng.uniform(17, 19)
            text, w, h = _typeset(text, size, min(width, 400), 3)
        case "label":
            text, w, h = _typeset(text, 34 if part.importance > 1 else 23, 290, 1)
            w, h = w + 0.6 * h, 1.4 * h
        case "button":
            h = rng.uniform(48, 56)
            w = (0.42 * text_width(text) + 1.1) * h
        case "logo":
            h = rng.uniform(38, 44)
            w = (0.45 * text_width(text) + 1.35) * h
        case "badge":
            w = h = rng.uniform(92, 116)
        case "barcode":
            w, h = 104, 66
        case "strip":
            w, h = width, 36
        case _:
            w, h = width, 0
    box = Box(0, 0, round(w), round(h))
    return Element(name, part.kind, box, importance=part.importance, group=part.group, text=text)


def _arrange(page: Page, template: Template, texts: dict[str, str], rng: random.Random) -> Page:
    parts, content = FAMILIES[page.family].parts, page.content
    mirrored, bleeds, row_gap = rng.random() < 0.4, rng.random() < 0.6, rng.choice((24, 28, 32))

    def cell(words: list[str], x: float, width: float) -> list[Element]:
        side = _MIRROR[words[-1]] if mirrored else words[-1]
        made = [_element(n, parts[n], texts.get(n, ""), width, rng) for n in words[:-1]]
        edge = x + SIDES[side] * width
        return [replace(e, side=side, box=e.box.at(side, edge, 0)) for e in made]

    rows = []
    for row in template.rows:
        specs = row.split("|")[:: -1 if mirrored else 1]
        width = (content.w - _GUTTER * (len(specs) - 1)) / len(specs)
        starts = [content.x + n * (width + _GUTTER) for n in range(len(specs))]
        rows.append([cell(spec.split(), x, width) for spec, x in zip(specs, starts, strict=True)])

    heights = [max(map(_height, row)) for row in rows]
    pictured = [any(stack[0].kind == "image" for stack in row) for row in rows]
    fixed = sum(h for h, flexes in zip(heights, pictured, strict=True) if not flexes)
    share = (content.h - fixed - row_gap * (len(rows) - 1)) / sum(pictured)
    placed: list[Element] = []
    y = content.y
    for cells, natural, flexes in zip(rows, heights, pictured, strict=True):
        height = share if flexes else natural
        for stack in cells:
            if stack[0].kind == "image":
                stack[0] = stack[0].placed(stack[0].box._replace(h=height - _height(stack)))
            placed += _stacked(stack, y + (height - _height(stack)) / 2)
        y += height + row_gap
    reading = [e.id for e in placed if e.kind in ("heading", "text")]

    hero = next(e for e in placed if e.id == "hero")
    if hero.side == "center":
        wide = _widened(page, hero.box, bleeds or page.family == "cover")
        placed[placed.index(hero)] = hero = hero.placed(wide)
    top = max(hero.box.y + _INSET, content.y)
    bottom = min(hero.box.bottom - _INSET, content.bottom)
    for overlay in template.overlays:
        end, *words = overlay.split()
        stack = cell(words, content.x, content.w)
        placed += _stacked(stack, top if end == "top" else bottom - _height(stack))

    finished = {
        e.id: replace(
            e,
            z=int(e.kind != "image"),
            order=reading.index(e.id) + 1 if e.id in reading else None,
            limits=(e.box.size / 1.25, e.box.size * 1.25),
            ratio=None if e.kind == "image" else e.box.w / e.box.h,
        )
        for e in placed
    }
    guides = {(side, content.edge(side)) for side in SIDES}
    guides |= {(e.side, round(e.box.edge(e.side))) for e in placed if e.side}
    elements = tuple(finished[name] for name in parts)
    return replace(page, elements=elements, guides=tuple(sorted(guides)))


def _height(stack: list[Element]) -> float:
    return sum(element.box.h for element in stack) + GAP * (len(stack) - 1)


def _stacked(stack: list[Element], y: float) -> list[Element]:
    placed = []
    for element in stack:
        placed.append(element.placed(element.box._replace(y=y)))
        y += element.box.h + GAP
    return placed


def _widened(page: Page, box: Box, bleeds: bool) -> Box:
    """Run a picture off the page's edges, or narrow it so that overlays straddle its sides."""
    if not bleeds:
        return Box(box.x + 30, box.y, box.w - 60, box.h)
    top = 0 if box.y <= page.margin + 1 else box.y
    bottom = page.height if box.bottom >= page.content.bottom - 1 else box.bottom
    return Box(0, top, page.width, bottom - top)
