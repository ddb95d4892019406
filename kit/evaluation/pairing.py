"""Lines results up problem by problem, even if they were played on different sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from kit.evaluation.results import Evaluation, paired, side_by_side
from kit.pictures import SHOWN
from kit.types import KitError

# What a saved episode's problem is known by, if anything.
Key = Callable[[Mapping[str, Any]], object]


def _by_id(episode: Mapping[str, Any]) -> object:
    return episode.get("problem") and (episode["problem"], episode.get("answer"))


def _by_question(episode: Mapping[str, Any]) -> object:
    """This finds a row to which a column was added, or whose run saved no ids."""
    question = episode.get("question")
    return question and SHOWN not in question and (question, episode.get("answer"))


def _places(result: Evaluation, key: Key) -> dict[object, int]:
    keys = [*map(key, result.episodes)]
    counts = Counter(keys)
    return {one: place for place, one in enumerate(keys) if one and counts[one] == 1}


def _are_of_one_set(results: Mapping[str, Evaluation]) -> bool:
    if len({result.score_name for result in results.values()}) > 1:
        told = ", ".join(f"{name} by {result.score_name}" for name, result in results.items())
        raise KitError(
            f"These weren't scored in the same way: {told}. Evaluate each on the same problems, "
            "with the same rewards."
        )
    series = {result.series for result in results.values()}
    one_series = len(series) == 1 and "" not in series  # each run plans how many problems it plays
    return one_series or len({result.problems for result in results.values()}) == 1


def on_same_problems(results: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Pair results that must be of one task, with the same rewards."""
    if not _are_of_one_set(results):
        raise KitError(
            f"{', '.join(results)} weren't all evaluated on the same problems, so they can't be "
            "paired. Evaluate each with the same task, rewards and settings."
        )
    return paired(results)


def on_shared_problems(results: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Keep the problems that all the results have, in one order."""
    if _are_of_one_set(results):
        return paired(results)

    def shared(key: Key) -> list[list[int]]:
        places = [_places(result, key) for result in results.values()]
        return [[p[one] for p in places] for one in places[0] if all(one in p for p in places)]

    if not (rows := max(map(shared, (_by_id, _by_question)), key=len)):
        raise KitError(
            f"{', '.join(results)} have no held-out problem in common, so they can't be paired. "
            "Evaluate each on the same problems, with the same task."
        )
    columns = zip(results.items(), zip(*rows, strict=True), strict=True)
    return side_by_side({name: result.picked(own) for (name, result), own in columns})
