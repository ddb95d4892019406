"""One episode on one page, and what each edit earns."""

from __future__ import annotations

from functools import lru_cache

from kit.messages import answer_of
from kit.pictures import placed
from kit.tasks.layout import critic, prompts
from kit.tasks.layout.edits import FINALIZE, Edit, apply, parse
from kit.tasks.layout.metrics import assess
from kit.tasks.layout.page import Page
from kit.tasks.layout.svg import photograph
from kit.tasks.layout.templates import FAMILIES
from kit.tasks.layout.tools import Refused
from kit.types import KitError, Message, Step

# Each reward's components. They are columns of `Step.info`, and `Step.reward` is their sum.
REWARDS = {
    "anchored": ("gain", "phase_bonus", "brief_gain", "repeat_cost", "invalid_cost", "finish"),
    "delta_phase": ("gain", "phase_bonus", "invalid_cost", "finish"),
}
MOST_EDITS = 10

_PHASE_SHARE = 0.1
_BRIEF_SHARE = 0.1
_REPEAT = -0.01
_INVALID = -0.05
_TIMELY = 0.1
_PREMATURE = -0.05

# The replies of a group all start from one page, and many are alike.
_assess = lru_cache(maxsize=1024)(assess)


class LayoutEnv:
    """An episode. Every field is immutable, so `copy.copy` branches it.

    `page` is the page as it stands, `report` its quality and metrics, `refusal` why the last
    reply changed nothing (or ""), `edits` the edits so far, refused ones included, and
    `edits_left` how many replies remain.
    """

    def __init__(
        self, page: Page, level: int = 0, reward: str = "anchored", see: bool = False
    ) -> None:
        self.page, self.level, self.reward, self.see = page, level, reward, see
        self.report = _assess(page)
        self.refusal = ""
        self.done = False
        self.edits_left = FAMILIES[page.family].edits if page.family in FAMILIES else MOST_EDITS
        self._best = self.report.quality
        self._bonus_paid = 0.0
        self._last: Edit | None = None
        self.edits: tuple[Edit, ...] = ()
        self._seen: tuple[object, ...] = (self._appearance(),)

    @property
    def phase(self) -> str:
        return critic.phase(self.report)

    @property
    def note(self) -> str:
        return critic.note(self.report)

    @property
    def touched(self) -> set[str]:
        return {edit.target for edit in self.edits}

    def prompt(self) -> list[Message]:
        messages = prompts.messages(self.page, self.report, self.level, self.refusal, self.touched)
        return placed(messages, [photograph(self.page)]) if self.see else messages

    def step(self, reply: str) -> Step:
        if self.done:
            raise KitError("This episode is over. Start another with task.start(problem).")
        edit, earned = parse(answer_of(reply)), dict.fromkeys(REWARDS["anchored"], 0.0)
        try:
            if edit is None:
                raise Refused("that was not an edit")
            self.edits += (edit,)
            earned |= self._take(edit, apply(self.page, edit))
            self.refusal = ""
        except Refused as refusal:
            self.refusal, earned["invalid_cost"] = str(refusal), _INVALID
        self.edits_left -= 1
        self.done = edit == FINALIZE or self.edits_left == 0
        components = {name: earned[name] for name in REWARDS[self.reward]}
        info = {
            "verb": edit.verb if edit else None,
            "valid": not self.refusal,
            "solved": earned["gain"] >= critic.NOTABLE or earned["finish"] > 0,
            "quality": self.report.quality,
            **components,
        }
        return Step(sum(components.values()), self.done, info)

    def _take(self, edit: Edit, page: Page) -> dict[str, float]:
        before, phase = self.report, self.phase
        if edit == FINALIZE:
            return {"finish": _TIMELY if phase == "finalize" else _PREMATURE}
        self.page, self.report = page, _assess(page)
        quality = self.report.quality
        gain = quality - before.quality
        bonus = 0.0
        if gain < 0:
            # A loss takes back bonus that was paid, or mending and breaking would earn it.
            bonus = max(_PHASE_SHARE * gain, -self._bonus_paid)
        elif edit.verb in critic.PHASES[phase]:
            bonus = _PHASE_SHARE * max(0.0, quality - self._best)
        appearance = self._appearance()
        undone = appearance != self._seen[-1] and appearance in self._seen
        repeated = edit == self._last
        self._best, self._bonus_paid = max(self._best, quality), self._bonus_paid + bonus
        self._last, self._seen = edit, (*self._seen, appearance)
        progress = self.report.metrics.get("brief", 0.0) - before.metrics.get("brief", 0.0)
        return {
            "gain": gain,
            "phase_bonus": bonus,
            "brief_gain": _BRIEF_SHARE * progress,
            "repeat_cost": _REPEAT if undone or repeated else 0.0,
        }

    def _appearance(self) -> object:
        boxes = tuple(round(value) for element in self.page.elements for value in element.box)
        return boxes, round(self.report.quality, 6)
