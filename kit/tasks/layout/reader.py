"""Read users' own pages from JSON boxes."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from kit.tasks.data.json_files import unfenced
from kit.tasks.layout.page import (
    FLOATING,
    LEADING,
    REGIONS,
    Box,
    Brief,
    Element,
    Page,
    Place,
    text_width,
)
from kit.types import KitError

MOST_BYTES = 20_000_000
MOST_PAGES = 5_000
MOST_ELEMENTS = 100
_MOST_TEXT = 2_000

EXAMPLE = """{"canvas": {"w": 600, "h": 800}, "elements": [
  {"type": "title", "text": "Night Market", "x": 40, "y": 190, "w": 420, "h": 80},
  {"type": "image", "x": 60, "y": 240, "w": 480, "h": 360},
  {"type": "button", "text": "Join us", "x": 380, "y": 700, "w": 160, "h": 50}]}"""

# Pages are scaled to this longer side, which the metrics' tolerances are set for.
_LONG_SIDE = 800.0
_LEAST_MARGIN = 16.0

_KINDS = {
    **{kind: kind for kind in (*FLOATING, "table", "strip")},
    **dict.fromkeys(("image", "figure", "picture", "photo", "hero", "illustration"), "image"),
    **dict.fromkeys(("heading", "title", "headline", "masthead"), "heading"),
    "cta": "button",
}
_IMPORTANCE = {"heading": 3, "image": 2, "button": 2}
_ALIASES = {
    "width": "w",
    "height": "h",
    "left": "x",
    "top": "y",
    "kind": "type",
    "category": "type",
    "boxes": "elements",
    "pages": "layouts",
}
_SHAPE = (
    'A page is {"canvas": {"w": 600, "h": 800}, '
    '"elements": [{"type": "title", "x": 40, "y": 40, "w": 520, "h": 90}]}.'
)


def parse_pages(data: Path | bytes | str, source: str = "The layout") -> list[Page]:
    """Return the pages in a JSON file, or in JSON text. Errors call the input `source`."""
    found = parse(data, source)
    return found if isinstance(found, list) else [found]


def parse(data: Path | bytes | str, source: str) -> Page | list[Page]:
    """Return one page or a list, whichever the JSON holds."""
    if isinstance(data, Path):
        try:
            with data.expanduser().open("rb") as file:
                data = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise KitError(f"Can't read {data!s}: {error.strerror}. Give a JSON file.") from None
    if len(data) > MOST_BYTES:
        raise KitError(f"{source} is over {MOST_BYTES // 10**6} MB. Split it into smaller files.")
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        value = json.loads(unfenced(text))
    except (ValueError, RecursionError) as error:
        raise KitError(
            f"{source} is not one JSON value ({error}). It must be whole, with no comments "
            f"or trailing commas. {_SHAPE}"
        ) from None
    if isinstance(value, dict):
        value = _fields(value, source).get("layouts", value)
    if not isinstance(value, list):
        return _page(value, source, "page")
    if not 0 < len(value) <= MOST_PAGES:
        raise KitError(f"{source} has {len(value)} pages. Give it 1 to {MOST_PAGES}.")
    return [_page(item, f"{source}, page {n}", f"page {n}") for n, item in enumerate(value, 1)]


def boxes_of(page: Page) -> list[dict[str, Any]]:
    """Return each element's id, box and stacking order, in the units of the page's file."""
    return [
        {"id": e.id, **{k: round(v / page.scale, 4) for k, v in e.box._asdict().items()}, "z": e.z}
        for e in page.elements
    ]


def _fields(value: Any, where: str) -> dict[str, Any]:
    """Return an object's fields under their usual names, without the empty ones."""
    if not isinstance(value, dict):
        raise KitError(f"{where} is not a JSON object. {_SHAPE}")
    fields = {key.strip().lower(): item for key, item in value.items() if item not in (None, "")}
    return {_ALIASES[key]: fields[key] for key in fields if key in _ALIASES} | fields


def _number(fields: dict[str, Any], key: str, where: str, positive: bool = False) -> float:
    if key not in fields:
        raise KitError(f"{where} has no `{key}`. {_SHAPE}")
    try:
        number = float(str(fields[key]))
    except ValueError:
        number = math.nan
    if not abs(number) < 1e9 or (positive and number < 1e-9):
        wanted = "a number above 0" if positive else "a number"
        raise KitError(
            f"{where} has `{key}` = {fields[key]!r:.40}. Make it {wanted}, such as 12.5."
        )
    return number


def _word(value: object) -> str:
    """Return a name as one lower-case word, which an edit can spell."""
    return re.sub(r"\W+", "_", str(value).lower()).strip("_")[:24]


def _printable(value: object) -> str:
    return "".join(filter(str.isprintable, " ".join(str(value).split())))


def _page(value: Any, where: str, name: str) -> Page:
    fields = _fields(value, where)
    items = fields.get("elements")
    if not isinstance(items, list) or not items:
        raise KitError(f"{where} has no list of `elements`. {_SHAPE}")
    if len(items) > MOST_ELEMENTS:
        raise KitError(
            f"{where} has {len(items)} elements. Merge them to {MOST_ELEMENTS} or fewer."
        )
    canvas = _fields(fields.get("canvas", fields), f"{where}: the canvas")
    width, height = (_number(canvas, key, f"{where}: the canvas", True) for key in "wh")
    scale = _LONG_SIDE / max(width, height)
    boxes = [_fields(item, f"{where}, element {n}") for n, item in enumerate(items, 1)]
    ids = _ids(boxes, where)
    elements = tuple(
        _element(box, id_, scale, f"{where}, element {n}")
        for n, (box, id_) in enumerate(zip(boxes, ids, strict=True), 1)
    )
    if max(width, height) > 10 and all(max(e.box) <= scale for e in elements):
        raise KitError(
            f"{where} has boxes that are fractions of a {width:g} by {height:g} canvas. "
            "Give the boxes in the canvas's units."
        )
    shorter = scale * min(width, height)
    if "margin" in fields:
        margin = scale * _number(fields, "margin", where)
        if not 0 <= margin < shorter / 2:
            raise KitError(f"{where} has a `margin` that leaves no page. Give it in canvas units.")
    else:
        margin = min(shorter / 10, _margin_in_use(elements, width * scale, height * scale))
    brief = _brief(fields["brief"], ids, f"{where}: the brief") if "brief" in fields else None
    name = _printable(fields.get("id", fields.get("name", name)))[:80]
    return Page(
        "page", elements, brief, width * scale, height * scale, margin, name=name, scale=scale
    )


def _margin_in_use(elements: tuple[Element, ...], width: float, height: float) -> float:
    """Return how near to the canvas's edge the page goes, leaving out pictures that bleed."""
    clear = [
        (e, min(e.box.x, e.box.y, width - e.box.right, height - e.box.bottom)) for e in elements
    ]
    kept = [room for element, room in clear if element.kind != "image" or room > _LEAST_MARGIN]
    return max(_LEAST_MARGIN, min(kept, default=0.0))


def _ids(boxes: list[dict[str, Any]], where: str) -> list[str]:
    """Name each box by its id, or else by its type, which is numbered if several share it."""
    given = [_word(box.get("id", "")) for box in boxes]
    for id_, count in Counter(filter(None, given)).items():
        if count > 1:
            raise KitError(f"{where} has {count} elements with the id `{id_}`. Give each its own.")
    types = [_word(box.get("type", "")) or "text" for box in boxes]
    for index, kind in enumerate(types):
        if not given[index]:
            names = [f"{kind}{n}" for n in range(1, len(boxes) + 1)]
            names = [kind, *names] if types.count(kind) == 1 else names
            given[index] = next(name for name in names if name not in given)
    return given


def _element(fields: dict[str, Any], id_: str, scale: float, where: str) -> Element:
    box = Box(*(scale * _number(fields, key, where, positive=key in "wh") for key in "xywh"))
    if max(map(abs, box)) > 10 * _LONG_SIDE:
        raise KitError(f"{where} is far off the canvas. Give the boxes in the canvas's units.")
    kind = _KINDS.get(_word(fields.get("type", "")), "text")
    whole = {
        key: int(_number(fields, key, where))
        for key in ("z", "importance", "order")
        if key in fields
    }
    text = _printable(fields.get("text", ""))[:_MOST_TEXT]
    return Element(
        id_,
        kind,
        box,
        z=whole.get("z", 0),
        importance=whole.get("importance", _IMPORTANCE.get(kind, 1)),
        group=_word(fields.get("group", "")) or None,
        order=whole.get("order"),
        text=_wrapped(text, box) if text and kind in ("heading", "text") else text,
        limits=(box.size / 1.25, box.size * 1.25),
        ratio=box.w / box.h if kind in ("logo", "badge", "barcode") else None,
    )


def _wrapped(text: str, box: Box) -> str:
    """Break text into as many lines as fill the box."""
    count = math.ceil(math.sqrt(text_width(text) * box.h / LEADING / box.w) - 0.1)
    width = math.ceil(1.1 * len(text) / max(1, count))
    return "\n".join(textwrap.wrap(text, width, break_long_words=False))


def _brief(value: Any, ids: list[str], where: str) -> Brief:
    fields = _fields(value, where)

    def region(name: object) -> str:
        if _word(name) not in REGIONS:
            raise KitError(f"{where} has no region `{_word(name)}`. Use {', '.join(REGIONS)}.")
        return _word(name)

    regions = fields.get("regions", {})
    if not isinstance(regions, dict):
        raise KitError(f'{where} needs `regions` as an object, such as {{"title": "top"}}.')
    places = tuple(Place(_word(id_), region(name)) for id_, name in regions.items())
    for place in places:
        if place.id not in ids:
            raise KitError(f"{where} names `{place.id}`. Use one of the ids {', '.join(ids)}.")
    return Brief(
        _printable(fields.get("style", "plain"))[:40],
        _printable(fields.get("goal", "inform"))[:80],
        places,
        _number(fields, "white_space", where) if "white_space" in fields else 0.2,
        region(fields["keep_out"]) if "keep_out" in fields else None,
    )
