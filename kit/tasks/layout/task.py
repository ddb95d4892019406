"""The built-in task: improve a flawed page, one edit at a time."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from kit.tasks.layout.edits import FINALIZE, VERBS, Edit, candidates
from kit.tasks.layout.env import MOST_EDITS, REWARDS, LayoutEnv
from kit.tasks.layout.expert import expert_edit, guess
from kit.tasks.layout.flaws import FLAWS_AT_LEVEL, flawed_page
from kit.tasks.layout.keywords import keyword_edit
from kit.tasks.layout.page import Page
from kit.tasks.layout.prompts import UNMARKED_LEVEL
from kit.tasks.layout.reader import EXAMPLE, parse_pages
from kit.tasks.layout.search import greedy_edit, random_edit
from kit.tasks.layout.svg import draw
from kit.tasks.layout.templates import FAMILIES
from kit.tasks.layout.variety import varied
from kit.types import SPLITS, Episode, KitError, Policy, Problem, Reward, Scorecard, Scripted, Task

_PAGE = TypeAdapter(Page)
_SPLITS = (*SPLITS, "unseen")
_FAMILIES_AT_LEVEL = (("poster",), ("poster", "cover"), *[tuple(FAMILIES)] * 3)
_HELP_AT_LEVEL = (
    "a poster has one flaw, and a critic names it",
    "a page has two flaws, the prompt marks most kinds of flaw, and a critic names the worst",
    "a page has three flaws, the prompt marks most kinds of flaw, and a critic names the worst",
    "a page has five flaws, and there is no critic, but the prompt still marks most kinds of flaw",
    "a page has five flaws, and the prompt gives boxes and sizes but names no flaw",
)
_CHANGING_VERBS = [verb for verb in VERBS if verb != "finalize"]
# This share of a lead-in's moves are guesses, so that training sees edits that did nothing.
_GUESSES = 0.7


def gain(gain: float) -> float:
    """Pay the signed change in quality."""
    return gain


def phase_bonus(phase_bonus: float) -> float:
    """Pay a tenth more for a new best that is reached by an edit that suits the phase."""
    return phase_bonus


def brief_gain(brief_gain: float) -> float:
    """Pay signed progress on the brief."""
    return brief_gain


def repeat_cost(repeat_cost: float) -> float:
    """Charge for repeating or undoing an edit."""
    return repeat_cost


def invalid_cost(invalid_cost: float) -> float:
    """Charge for an unreadable or refused edit."""
    return invalid_cost


def finish(finish: float) -> float:
    """Pay for a timely `finalize`, and charge for an early one."""
    return finish


_COMPONENTS = (gain, phase_bonus, brief_gain, repeat_cost, invalid_cost, finish)


class LayoutTask(Task):
    """The layout gym. `family` keeps every level to posters, covers or flyers.

    With `see`, each prompt also holds a picture of the page.
    """

    name = "layout"
    levels = len(FLAWS_AT_LEVEL)
    credit = "state"
    max_turns = MOST_EDITS
    max_new_tokens = 12
    score_name = "quality gain"
    example_problem = EXAMPLE

    def __init__(
        self, reward: str = "anchored", family: str | None = None, see: bool = False
    ) -> None:
        if reward not in REWARDS:
            raise KitError(f"The layout task has no reward `{reward}`. Use {_or(*REWARDS)}.")
        if family is not None and family not in FAMILIES:
            raise KitError(f"The layout task has no family `{family}`. Use {_or(*FAMILIES)}.")
        self.reward, self.family, self.see = reward, family, see
        self.fingerprint = (family or "") + "seen" * see
        self.rewards = tuple(Reward(f) for f in _COMPONENTS if f.__name__ in REWARDS[reward])

    def problem(self, split: str, level: int, index: int) -> Problem:
        if split not in _SPLITS:
            raise KitError(f"The layout task has no split `{split}`. Use {_or(*_SPLITS)}.")
        if not 0 <= level < self.levels:
            raise KitError(f"The layout task has no level {level}. Use 0 to {self.levels - 1}.")
        families = _FAMILIES_AT_LEVEL[level]
        family = self.family or families[index % len(families)]
        return Problem(split, level, index, {"family": family})

    @staticmethod
    def problem_of(page: Page, level: int = 0) -> Problem:
        """Return a problem that starts on a given page. `level` picks the style of prompt."""
        return Problem("own", level, 0, {"page": asdict(page), "name": page.name})

    def start(self, problem: Problem) -> LayoutEnv:
        if "page" in problem.data:
            page = _PAGE.validate_python(problem.data["page"])
        else:
            unseen = problem.split == "unseen"
            page = flawed_page(problem.data["family"], problem.level, problem.seed, unseen)
            # A third of the easiest training pages. Saved runs are checked on the first ones.
            if (problem.split, problem.level) == ("train", 0) and problem.index // 32 % 3 == 2:
                page = varied(page, problem.seed)
        return LayoutEnv(page, problem.level, self.reward, self.see)

    def lead_in(self, problem: Problem, rng: random.Random) -> list[str]:
        """Lead to a fresh start, a finished page, a step on the way, or a random edit's result."""
        env, draw = self.start(problem), rng.random()
        flaws = FLAWS_AT_LEVEL[problem.level]
        finished = 0.2 / flaws  # the longer the episode, the less of it is its end
        if draw < finished:
            searched, wandered = MOST_EDITS, 0
        elif draw < finished + 0.1:
            searched, wandered = rng.randrange(flaws), rng.randint(1, 1 + problem.level)
        else:
            searched, wandered = rng.randrange(flaws + problem.level // 2), 0
        replies, marked = [], 0 < problem.level < UNMARKED_LEVEL
        for turn in range(searched + wandered):
            if turn >= searched:
                edit = random_edit(env.page, rng, _CHANGING_VERBS)
            elif (edit := _expert(env, rng)).verb in ("anchor", "reflow") and marked:
                edit = guess(env.page, env.touched, rng) if rng.random() < _GUESSES else edit
            if edit == FINALIZE or env.edits_left == 1:
                break
            replies.append(str(edit))
            env.step(replies[-1])
        return replies

    def demonstrate(self, env: LayoutEnv, rng: random.Random, expert: bool) -> str:
        return str(_expert(env, rng) if expert else random_edit(env.page, rng))

    def baselines(self) -> Mapping[str, Policy]:
        return {
            "nothing": Scripted(lambda env, rng: str(FINALIZE)),
            "random": Scripted(lambda env, rng: str(random_edit(env.page, rng))),
            "always_promote": Scripted(
                lambda env, rng: str(random_edit(env.page, rng, ["promote"]))
            ),
            "keywords": Scripted(
                lambda env, rng: str(keyword_edit(env.prompt()[-1]["content"], env.edits))
            ),
            "greedy": Scripted(lambda env, rng: str(greedy_edit(env.page))),
        }

    def picture(self, env: LayoutEnv) -> str:
        return draw(env.page)

    def score(self, episode: Episode) -> float:
        """Return the final quality less the starting quality."""
        return float(sum(turn.step.info["gain"] for turn in episode.turns))

    def introduction(self, levels: int) -> str:
        flaws = f"At the easiest level, {_HELP_AT_LEVEL[0]}."
        if levels == 1:
            flaws += " This run used only that level."
        else:
            flaws += f" At the hardest level of this run, {_HELP_AT_LEVEL[levels - 1]}."
        return (
            "The model mends a flawed page, one short edit at a time. Quality gain is the rise in "
            f"a layout score that runs from 0 to 1. {flaws} Of the scripted baselines, greedy "
            "tries every legal edit at each turn, keywords follows the prompt's words and reads "
            "none of its numbers, random makes any legal edit, always_promote makes any element "
            "more prominent, and nothing leaves the page alone."
        )

    def scorecard(self, env: LayoutEnv) -> Scorecard:
        report = env.report
        return Scorecard(report.quality, report.metrics, env.note, env.refusal, env.edits_left)

    def reply_menu(self, env: LayoutEnv) -> dict[str, list[str]]:
        return {verb: [str(edit) for edit in candidates(env.page, verb)] for verb in VERBS}

    def read_problems(self, data: Path | bytes | str, source: str, level: int = 0) -> list[Problem]:
        return [self.problem_of(page, level) for page in parse_pages(data, source)]


def _expert(env: LayoutEnv, rng: random.Random) -> Edit:
    """Use greedy search at level 0, whose prompt lacks the marks that the expert goes by."""
    if env.level == 0:
        return greedy_edit(env.page)
    return expert_edit(env.page, rng, search=env.level < UNMARKED_LEVEL)


def _or(*names: str) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
