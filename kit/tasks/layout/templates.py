"""The three families: their elements, and the arrangements that good pages start from."""

from __future__ import annotations

from typing import NamedTuple


class Part(NamedTuple):
    kind: str
    importance: int
    group: str | None = None


class Template(NamedTuple):
    """Rows from the top, and what lies on the hero picture.

    A row is one or two cells, split by `|`. A cell is a stack of elements and then a side.
    An overlay is `top` or `bottom`, and then a cell. Any template may be mirrored.
    """

    rows: tuple[str, ...]
    overlays: tuple[str, ...]
    unseen: bool


class Family(NamedTuple):
    edits: int
    parts: dict[str, Part]
    templates: dict[str, Template]


def _template(rows: str, overlays: str, unseen: bool = False) -> Template:
    return Template(tuple(rows.split("/")), tuple(overlays.split("/")), unseen)


_HEAD = "title subtitle"
_STORIES = "lead story extra"

FAMILIES = {
    "poster": Family(
        7,
        {
            "title": Part("heading", 3, "text"),
            "subtitle": Part("text", 1, "text"),
            "hero": Part("image", 2),
            "cta": Part("button", 2),
            "logo": Part("logo", 1),
            "badge": Part("badge", 1),
        },
        {
            "classic": _template(
                f"{_HEAD} left / hero center / cta left | logo right", "top badge right"
            ),
            "gallery": _template(
                f"hero center / {_HEAD} left / cta left", "top logo left / bottom badge right"
            ),
            "centred": _template(
                f"{_HEAD} center / hero center / cta center", "top badge left / bottom logo right"
            ),
            "stage": _template(
                f"logo left / {_HEAD} left / hero center", "top badge right / bottom cta left"
            ),
            "banner": _template(
                f"hero center / {_HEAD} center / logo left | cta right", "top badge left"
            ),
            "curtain": _template(
                f"{_HEAD} left / hero center / logo left", "top badge left / bottom cta right"
            ),
            "plinth": _template(
                f"logo center / hero center / {_HEAD} center",
                "top badge right / bottom cta left",
                unseen=True,
            ),
            "ticket": _template(
                f"logo left | cta right / hero center / {_HEAD} left",
                "bottom badge right",
                unseen=True,
            ),
        },
    ),
    "cover": Family(
        9,
        {
            "masthead": Part("heading", 3),
            "hero": Part("image", 2),
            "lead": Part("label", 2, "stories"),
            "story": Part("label", 1, "stories"),
            "extra": Part("label", 1, "stories"),
            "teaser": Part("text", 1),
            "barcode": Part("barcode", 1),
            "logo": Part("logo", 1),
        },
        {
            "newsstand": _template(
                "teaser center / masthead center / hero center",
                f"bottom {_STORIES} left / bottom barcode right / top logo right",
            ),
            "journal": _template(
                "masthead left / hero center / teaser left | logo right",
                f"top {_STORIES} left / bottom barcode right",
            ),
            "review": _template(
                "logo left | teaser right / masthead center / hero center",
                f"top {_STORIES} right / bottom barcode left",
            ),
            "quarterly": _template(
                "hero center / masthead left / teaser left | barcode right",
                f"bottom {_STORIES} left / top logo right",
                unseen=True,
            ),
        },
    ),
    "flyer": Family(
        10,
        {
            "title": Part("heading", 3),
            "hero": Part("image", 2, "main"),
            "caption": Part("text", 1, "main"),
            "photo": Part("image", 1, "side"),
            "note": Part("text", 1, "side"),
            "price": Part("badge", 2),
            "details": Part("text", 1),
            "cta": Part("button", 2),
            "sponsors": Part("strip", 1),
        },
        {
            "pair": _template(
                "title center / hero caption left | photo note left"
                " / details left | cta right / sponsors center",
                "top price left",
            ),
            "feature": _template(
                "title left / hero caption center / photo note left | details cta left"
                " / sponsors center",
                "top price right",
            ),
            "showcase": _template(
                "hero caption left | photo note left / title left / details left | cta right"
                " / sponsors center",
                "bottom price left",
            ),
            "bulletin": _template(
                "sponsors center / title left / details cta left | photo note left"
                " / hero caption center",
                "bottom price right",
                unseen=True,
            ),
        },
    ),
}
