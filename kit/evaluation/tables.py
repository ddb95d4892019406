"""The tables of a comparison."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from kit.evaluation.results import Evaluation
from kit.evaluation.text import Table, with_interval

_WIDTH = 100  # characters, past which further columns go in a table of their own
_CONFUSIONS = 5  # how many are shown

Block = Table | Sequence[str]  # a table, or lines of text


def figures(policies: Mapping[str, Evaluation]) -> list[Table]:
    """Give each result a row: its score, its successes, its cut-off share and each reward."""
    rows = {
        name if result.n == 1 else f"{name}, best of {result.n}": result
        for name, single in policies.items()
        for result in filter(None, (single, single.best_of))
    }
    results = list(rows.values())

    def column(title: str, cell: Callable[[Evaluation], str]) -> list[str]:
        return [title, *map(cell, results)]

    def means(
        title: str, name: str, among: Callable[[Evaluation], Mapping[str, float]]
    ) -> list[str]:
        return column(title, lambda r: f"{among(r)[name]:+z.3f}" if name in among(r) else "")

    score = results[0].score_name
    own = dict.fromkeys(name for result in results for name in result.task_score)
    rewards = dict.fromkeys(name for result in results for name in result.rewards if name != score)
    columns = [
        column(f"{score} [95% interval]", lambda r: with_interval(r.interval)),
        *(means(f"task's own {name}", name, lambda r: r.task_score) for name in own),
        column("succeeded", _succeeded),
        column("cut off", lambda r: "" if r.truncated is None else f"{r.truncated:.0%}"),
        column("valid", lambda r: "" if r.valid_rate is None else f"{r.valid_rate:.0%}"),
        *(means(name, name, lambda r: r.rewards) for name in rewards),
        column("verbs", _verbs),
    ]
    return _fitted(["policy", *rows], [one for one in columns if any(one[1:])])


def _succeeded(result: Evaluation) -> str:
    return f"{sum(result.successes)} of {len(result.successes)}" if result.successes else ""


def _verbs(result: Evaluation) -> str:
    verbs = sorted(result.verbs.items(), key=lambda item: -item[1])
    return ", ".join(f"{verb} {share:.0%}" for verb, share in verbs)


def _fitted(names: list[str], columns: Sequence[list[str]]) -> list[Table]:
    """Share columns among as many tables as a terminal needs. Each begins with the `names`."""
    tables = [[names]]
    for column in columns:
        width = sum(max(map(len, one)) + 2 for one in (*tables[-1], column))
        if width > _WIDTH and len(tables[-1]) > 1:
            tables.append([names])
        tables[-1].append(column)
    return [list(zip(*table, strict=True)) for table in tables]


def passes(chances: Mapping[str, Mapping[int, float]]) -> list[Block]:
    if not chances:
        return []
    most = min(map(len, chances.values()))
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    rows = [[name, *(f"{each[k]:.1%}" for k in ks)] for name, each in chances.items()]
    note = "pass@k is the chance that at least one of k sampled replies succeeds."
    return [[note], [["policy", *(f"pass@{k}" for k in ks)], *rows]]


def confused(name: str, result: Evaluation) -> list[Block]:
    if not (found := result.confusions):
        return []
    rows = [[c["expected"], c["given"], str(c["count"])] for c in found[:_CONFUSIONS]]
    note = f"The labels that {name} confuses most ({len(rows)} of {len(found)} pairs):"
    return [[note], [["expected", "replied", "problems"], *rows]]
