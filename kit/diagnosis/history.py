"""A log's rows as aligned arrays, under one set of names."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kit.diagnosis import names
from kit.types import KitError

if TYPE_CHECKING:
    from kit.runs.record import RunRecord

LogEntry = Mapping[str, Any]
Values = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

_WATCHED = ("reward", "loss", "grad_norm", "kl", "entropy")
_HAS_NUMBER = re.compile(r"^\W*(\d|nan$|inf(inity)?$)", re.IGNORECASE)
_CHANGES_THE_REWARD = re.compile(r"(the )?(reward|task|levels)")
_LARGEST = 1e100  # squares of anything larger overflow


@dataclass(frozen=True)
class History:
    """One entry per training row. NaN marks a value that is absent or not finite.

    `series` has those keys of `names.NAMES` that the log gives or implies; `used`, `solved` and
    `dead` are shares of the groups. Where the log has no steps, `steps` counts rows from 1.
    `changes` are the rows from which the rewards or the task were other ones, by the user's choice.
    """

    steps: Values
    has_steps: bool
    series: Mapping[str, Values]
    components: Mapping[str, Values]
    verbs: Mapping[str, Values]
    non_finite: Mapping[str, Mask]
    validation: tuple[Values, Values]
    repeated: int = 0
    skipped: int = 0
    changes: tuple[int, ...] = ()
    warm_start: History | None = None  # for a plot that shows it beside the later rows

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def is_rl(self) -> bool:
        return "reward" in self.series or "reward" in self.non_finite

    @property
    def window(self) -> int:
        """How many rows a rule averages: enough to calm noise, few enough to see a bad patch."""
        return min(max(len(self) // 10, 5), 20)

    @property
    def unit(self) -> str:
        return "step" if self.has_steps else "row"


def history(rows: Sequence[LogEntry], record: RunRecord | None = None) -> History:
    """Read the rows that have a reward or, failing those, the rows that have a loss."""
    rows = [row for row in rows if row.get("stage") != "sft"] or rows
    table = _Table(rows)
    parts = {name: table.column(key) for key in table.keys if (name := names.component(key))}
    columns = {name: found for name in names.NAMES if (found := table.find(name))}
    if "reward" not in columns and parts:
        values, masks = zip(*parts.values(), strict=True)
        columns["reward"] = np.nansum(values, axis=0), np.any(masks, axis=0)

    nothing = np.zeros(len(rows)), np.zeros(len(rows), bool)
    kept = np.flatnonzero((columns.get("reward") or columns.get("loss", nothing))[1])
    columns.pop("step", None)
    all_steps, given = table.find("step", kept) or nothing
    # A step such as 1.100 was written with a thousands separator, and can't be trusted.
    has_steps = bool(given.any() and (all_steps[kept] % 1 == 0).all())
    logged = len(kept)
    if has_steps:
        # A resumed run logs some steps twice, and the later row is the one that counted.
        kept = kept[::-1][np.unique(all_steps[kept[::-1]], return_index=True)[1]]
    else:
        all_steps = np.cumsum(np.isin(np.arange(len(rows)), kept), dtype=float)

    scores = columns.pop("validation", (np.full(len(rows), np.nan), nothing[1]))[0]
    scored = np.flatnonzero(np.isfinite(scores) & np.isfinite(all_steps))
    scored = scored[np.argsort(all_steps[scored], kind="stable")]
    verbs = {key[6:]: table.column(key)[0][kept] for key in table.keys if key.startswith("verbs/")}
    # A step whose gradient wasn't finite was thrown away. Only its reward still counts.
    skipped = np.array([str(row.get("skipped")).lower() == "true" for row in rows], dtype=bool)
    broken = {
        name: (given & np.isnan(values) & (~skipped | (name == "reward")))[kept]
        for name, (values, given) in columns.items()
        if name in _WATCHED
    }
    return History(
        steps=all_steps[kept],
        has_steps=has_steps,
        series=_with_data(_implied({name: column[0][kept] for name, column in columns.items()})),
        components=_with_data({name: column[0][kept] for name, column in parts.items()}),
        verbs={verb: np.nan_to_num(share) for verb, share in _with_data(verbs).items()},
        non_finite={name: mask for name, mask in broken.items() if mask.any()},
        validation=(all_steps[scored], scores[scored]),
        repeated=logged - len(kept),
        skipped=int(skipped[kept].sum()),
        changes=_changes(all_steps[kept], [given[kept] for _, given in parts.values()], record),
    )


def warm_start_history(rows: Sequence[LogEntry]) -> History | None:
    taught = [row for row in rows if row.get("stage") == "sft"]
    return history(taught) if taught else None


def _changes(steps: Values, components: list[Mask], record: RunRecord | None) -> tuple[int, ...]:
    """Return the rows at which a run recorded a change, or a reward came or went for good."""
    rows = {
        int(np.searchsorted(steps, change.step, "right"))
        for change in (record.changes if record else ())
        if any(map(_CHANGES_THE_REWARD.match, change.changes))
    }
    for given in components:
        # One that is logged only in the first or last few rows may just apply seldom.
        switches = np.flatnonzero(np.diff(given))
        if len(switches) == 1 and min(given.sum(), (~given).sum()) >= 5:
            rows.add(int(switches[0]) + 1)
    return tuple(sorted(rows - {0, len(steps)}))


class _Table:
    def __init__(self, rows: Sequence[LogEntry]) -> None:
        self.rows = rows
        shapes = dict.fromkeys(map(tuple, rows))
        self.keys = [key for key in dict.fromkeys(chain(*shapes)) if isinstance(key, str)]
        self.keys = [key for key in self.keys if not key.upper().endswith(("__MIN", "__MAX"))]
        self.by_name = {names.plain(key): key for key in self.keys}
        runs = {names.split_run(key)[0] for key in self.keys if names.plain(key) in names.KNOWN}
        if len(runs := runs - {""}) > 1:
            raise KitError(
                f"This export holds {len(runs)} runs ({', '.join(sorted(runs)[:5])}). "
                "Select one run in W&B and export again."
            )

    def find(self, quantity: str, needed: Indices | None = None) -> tuple[Values, Mask] | None:
        """Return a quantity's column, under the best name that the `needed` rows all use.

        A trainer's closing summary may use a better name than its steps do, so without `needed`
        a name that is in several rows comes first.
        """
        candidates = names.NAMES[quantity]
        if quantity == "validation":
            candidates = [*candidates, *filter(names.VERL_VALIDATION.fullmatch, self.by_name)]
        partial = None
        for name in filter(self.by_name.__contains__, candidates):
            values, given = self.column(self.by_name[name])
            if given.sum() > 1 if needed is None else given[needed].all():
                return values, given
            if partial is None and given.any():
                partial = values, given
        return partial

    def column(self, key: str) -> tuple[Values, Mask]:
        """Return a key's values, and which rows give one."""
        cells = [row.get(key) for row in self.rows]
        if set(map(type, cells)) != {float}:
            # A column of words only shares a metric's name, like a logger's "level": "INFO".
            numeric = (type(cell) is int or _HAS_NUMBER.search(str(cell)) for cell in cells)
            if names.plain(key) not in names.NAMES["reward"] and not any(numeric):
                cells = [None] * len(cells)
            cells = [_number(cell, key, index) for index, cell in enumerate(cells)]
        values = np.array(cells, dtype=float)
        values[~(np.abs(values) < _LARGEST)] = np.nan
        return values, np.array([cell is not None for cell in cells], dtype=bool)


def _number(cell: object, key: str, index: int) -> float | None:
    if cell is None or isinstance(cell, int | float):
        return math.inf if isinstance(cell, int) and abs(cell) > _LARGEST else cell
    text = unicodedata.normalize("NFKC", str(cell)).strip()
    if text.lower() in {"", "-", "none", "null", "n/a", "na", "#n/a"}:
        return None
    if "step" in key.lower():
        text = text.partition("/")[0]  # ms-swift writes "5/100"
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text.replace("−", "-"))
    except ValueError:
        if text.upper() in {"#NUM!", "#DIV/0!"}:
            return math.nan
        raise KitError(
            f"Row {index + 1} has {text[:40]!r} for `{key}`, where a number belongs. Write one "
            "number, with a decimal point and no thousands separator, or leave it empty."
        ) from None


def _implied(series: dict[str, Values]) -> dict[str, Values]:
    """Turn counts into shares and means."""
    if "replies" in series:
        replies = np.where(series["replies"] > 0, series["replies"], np.nan)
        for total, mean in (("replies_truncated", "truncated"), ("reply_tokens", "length")):
            if total in series:
                series.setdefault(mean, series[total] / replies)
    counts = {kind: series.pop(kind) for kind in ("used", "solved", "dead") if kind in series}
    if len(counts) == 3:
        drawn = np.sum(list(counts.values()), axis=0) + np.nan_to_num(series.get("unrated", 0.0))
        series |= {kind: n / np.where(drawn > 0, drawn, np.nan) for kind, n in counts.items()}
        logged = series.get("tied", np.nan)  # for rows with no count of the solved
        series["tied"] = np.where(np.isnan(drawn), logged, 1 - series["used"])
    return series


def _with_data(series: Mapping[str, Values]) -> dict[str, Values]:
    return {name: values for name, values in series.items() if not np.isnan(values).all()}
