"""The planner's choices and their reasons. docs/planning.md explains them to users."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kit.config import SETTINGS, Config
from kit.display import waiting
from kit.model.policy import LoraPolicy
from kit.tasks.tools import questions_of
from kit.train.demonstrations import demonstrations
from kit.train.planning.speed import (
    FEWEST_TO_VALIDATE,
    Lengths,
    Speed,
    problems_that_fit,
    speed_of,
    steps_that_fit,
)
from kit.train.planning.survey import Survey, rewards_want, survey
from kit.train.planning.teaching import choose_warm_start
from kit.types import Episode, Reward, Task

WARM_START = ("demonstrations", *(name for name in SETTINGS if name.startswith("warm_start")))
EVALUATION = ("max_new_tokens", "eval_episodes")
GRPO = ("steps", "groups", "group_size", "learning_rate", "warmup_steps", "imitation")
VALIDATION = ("validate_every", "validation_episodes", "keep_best", "patience")
PLANNED = (*WARM_START, *EVALUATION, *GRPO, *VALIDATION)

# The most seconds for each part when the user sets no budget.
_GRPO_SECONDS, _EVALUATION_SECONDS = 1800, 180
_RARE = 0.15  # a success rate at which small groups would often hold no success
_PROBED = 150  # about how many replies a run marks to notice an edit of its rewards


@dataclass(frozen=True)
class Done:
    """The steps that a run has taken already, and their seconds."""

    warm_start: int = 0
    grpo: int = 0
    seconds: float = 0.0


class Planner:
    """Fills in the `open` settings. The policy must have the weights that training goes on from.

    `began` is when the work that counts against the run's time started.
    """

    def __init__(
        self,
        policy: LoraPolicy,
        task: Task,
        rewards: Sequence[Reward],
        config: Config,
        open: Collection[str],
        began: float,
        done: Done,
    ) -> None:
        self.policy, self.task, self.rewards, self.began = policy, task, rewards, began
        self.config, self.open, self.done = config, open, done
        self.reasons: dict[str, str] = {}  # by setting
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = {"done already": done.seconds} if done.seconds else {}
        self.shown: list[list[Episode]] = []  # some of the warm start's examples, state by state
        self.no_warm_start = ""  # why there is none
        self.taught_steps = 0  # how many the warm start is expected to take
        self.is_short = False  # whether the warm start has fewer steps than it should
        self.validated: int | None = None  # how many problems, if validation was planned

    def choose(self, reason: str = "", **settings: Any) -> None:
        """Take those of the settings that are open. The reason is that of the first one."""
        self.config = replace(self.config, **{k: v for k, v in settings.items() if k in self.open})
        if reason and (first := next(iter(settings))) in self.open:
            self.reasons[first] = reason

    def plan(self, warm_start: bool, warmed: bool) -> None:
        """`warm_start` says whether one is still to come, and `warmed` whether one is done."""
        no_warm_start = self._look_for_demonstrations() if warm_start else "it isn't to be run"
        if self.config.demonstrations == "none" or not self.config.warm_start_steps:
            self.shown = []
        self.seen = self._survey()
        if no_warm_start := no_warm_start or self._needs_no_warm_start():
            self.shown = []
            self.choose(demonstrations="none")
            self.no_warm_start = no_warm_start if warm_start else ""
        shown = [episode for group in self.shown for episode in group]
        self.lengths = Lengths.of(shown or self.seen.episodes)  # of replies, as GRPO will see them
        # Timing costs a few passes, which a run whose size is given can do without.
        sizes = {"steps", "groups", "group_size", "warm_start_steps" if shown else ""}
        self.timed = bool(self.config.minutes or sizes & {*self.open})
        self._choose_reply_limit()
        self._choose_held_out()
        if shown:
            choose_warm_start(self)
        self._choose_grpo(taught=bool(shown or warmed) and self.config.demonstrations == "expert")
        self._warn_of_no_signal()

    @cached_property
    def speed(self) -> Speed:
        if not self.timed:
            return Speed(0, 0, 0)
        episodes = [episode for group in self.shown or self.seen.groups for episode in group]
        with waiting("Timing this machine", seconds=10):
            speed = speed_of(self.policy, self.seen, episodes)
        self.seconds["getting ready"] = time.monotonic() - self.began
        return speed

    def seconds_for(self, share: float, otherwise: float) -> float:
        """Return a share of what is left of the budget, or `otherwise` if there is none."""
        left = 60 * self.config.minutes - sum(self.seconds.values())
        return share * max(left, 0) if self.config.minutes else otherwise

    def _look_for_demonstrations(self) -> str:
        """Find some examples for a warm start, or else return the reason for having none."""
        task, config = self.task, self.config
        if config.demonstrations == "none" or not config.warm_start_steps:
            return "you turned it off"
        free = "demonstrations" in self.open
        # Any legal move teaches a game's format. But a question's only reply should be right.
        is_game = task.demonstrates == "moves" and task.max_turns > 1
        for kind in ("format", "expert") if is_game else ("expert",):
            self.choose(demonstrations=kind)
            count = 8 if task.demonstrates == "moves" else 64
            if shown := list(demonstrations(self.policy, task, self.config, count)):
                break
        else:
            return "the task has no replies to show"
        if free and "warm_start_steps" in self.open:
            if task.demonstrates == "answers":
                return "only final answers are known, and the model should keep its reasoning"
            if self.policy.renderer.thinks and task.demonstrates in ("labels", "phrases"):
                return "bare answers would teach the model not to think"
        if free and not rewards_want(task, self.rewards, [group[0] for group in shown]):
            column = getattr(getattr(task, "column_map", None), "answer", "") or "answer"
            self.warnings.append(
                f"Your rewards don't pay for the text in `{column}` as a reply, so it isn't "
                'taught. If it only lacks a format, give load_task one, as in reply="<answer>'
                '{answer}</answer>". demonstrations="expert" teaches it regardless.'
            )
            return "your rewards don't pay for the rows' answers"
        self.shown = shown
        return ""

    def _needs_no_warm_start(self) -> str:
        if not {"demonstrations", "warm_start_steps"} <= {*self.open}:
            return ""
        seen, kind = self.seen, self.task.demonstrates
        if kind == "phrases" and (seen.success or 0) >= _RARE:
            return "the model already finds such answers in its own way"
        if kind == "moves" and seen.rewards_differ and (seen.valid or seen.success or 0) >= 0.9:
            return "the model already follows the format"
        return ""

    @cached_property
    def _limit_is_open(self) -> bool:
        guessed = self.task.max_new_tokens == questions_of(self.task).guessed_max_new_tokens
        return guessed and "max_new_tokens" in self.open

    def _limit(self, tokens: float) -> int:
        return min(16 * math.ceil(tokens / 16), self.policy.loaded.max_length // 4)

    def _longest_true_reply(self) -> int:
        lengths = [len(turn.reply.ids) for group in self.shown for turn in group[0].turns]
        lengths += [
            len(self.policy.renderer.encode(label)) + 1
            for label in questions_of(self.task).answer_labels
        ]
        return max(lengths)

    def _limit_for_demonstrations(self) -> int:
        """The usual cap on a reply gives way to the true ones, as far as the prompts leave room."""
        longest = self._longest_true_reply()
        usual = self._limit((1 if self.task.demonstrates == "labels" else 1.25) * longest + 2)
        prompt = max(len(turn.reply.prompt_ids) for group in self.shown for turn in group[0].turns)
        return max(usual, min(longest + 2, self.policy.loaded.max_length - prompt))

    def _survey(self) -> Survey:
        """Leave the model room to reason, unless it is about to be taught what to say."""
        if self._limit_is_open and self.shown and self.task.demonstrates != "phrases":
            self.choose(max_new_tokens=self._limit_for_demonstrations())
        elif self._limit_is_open:
            room = 1024 if self.policy.renderer.thinks else 256
            self.choose(max_new_tokens=self._limit(max(room, self.task.max_new_tokens)))
        return survey(self.policy, self.task, self.rewards, self.config)

    def _choose_reply_limit(self) -> None:
        ended = [len(reply.ids) for reply in self.seen.replies if not reply.truncated]
        limit, why = self.config.sampling(self.task).max_new_tokens, ""
        if self._limit_is_open:
            if self.shown:
                limit, why = self._limit_for_demonstrations(), "the true replies fit in that"
            elif self.seen.cut_off > 0.25 and ended:
                limit, why = self._limit(2 * limit), f"many replies needed more than {limit}"
                self.lengths = replace(self.lengths, reply=1.3 * self.lengths.reply, longest=limit)
            elif ended:
                limit = min(limit, self._limit(1.5 * max(ended)))
                why = "most of the model's replies fit in that"
            self.choose(why or "longer ones would be slow", max_new_tokens=limit)

    def evaluation_seconds(self, count: int) -> float:
        task, speed, config, size = self.task, self.speed, self.config, self.task.size("test")
        stages = [Lengths.of(self.seen.episodes)]
        stages += [self.lengths] * (bool(self.shown) + bool(config.steps))
        played = count * config.eval_seeds
        played = min(played, played if size is None else size * config.levels_of(task))
        best_of = config.eval_best_of * (config.eval_best_of > 1)
        each = (speed.evaluation(task, lengths, played * (1 + best_of)) for lengths in stages)
        marked = played * len(task.baselines()) + _PROBED * bool(count)
        return sum(each) + speed.reward * marked + speed.pictures * played

    def _choose_held_out(self) -> None:
        """More problems narrow the score's interval, so play all that there is time for."""
        if self.timed:
            most = min(self.task.size("test") or 64, 1000)
            fewest = 16 if self.config.minutes else 64
            allowed = self.seconds_for(0.25, _EVALUATION_SECONDS)
            self.choose(
                eval_episodes=problems_that_fit(most, fewest, self.evaluation_seconds, allowed)
            )
        self.seconds["evaluation"] = self.evaluation_seconds(self.config.eval_episodes)

    def _choose_grpo(self, taught: bool) -> None:
        polishing = taught and self.task.demonstrates == "labels"
        success, short = self.seen.success, self.lengths.short
        # Where success is unknown, groups that all tie are the sign that a better reply is rare.
        rare = not taught and (not self.seen.rewards_differ if success is None else success < _RARE)
        size = 16 if rare or (short and not taught) else 8
        why = f"replies are {'short' if short else 'long'} and "
        if taught:
            why += "good ones are likely after the warm start"
        elif success is None:
            why += f"their rewards {'seldom ' * rare}differ"
        else:
            why += f"success is {'rare' if rare else 'common'}"
        groups = 6 if short else 8 if self.policy.loaded.hardware.gpu else 32 // size
        self.choose(why, group_size=size, groups=groups)
        if taught:  # a high rate would undo what the warm start taught
            self.choose(learning_rate=5e-5 if polishing else 1e-4)
            # Part marks already rank a group's replies, and imitation gained nothing beside them.
            is_right_or_wrong = self.task.score_name != "similarity"
            self.choose(imitation=is_right_or_wrong and self.task.demonstrates != "moves")
        if not self.config.steps:
            return
        groups, size = self.config.groups, self.config.group_size

        step = self.speed.grpo_step(self.lengths, groups, size)
        # A picture is encoded once, and the warm start will have seen those of a table.
        distinct = self.task.size("train") or math.inf
        new = 0 if taught and distinct < math.inf else min(groups, distinct / Config().steps)
        step += self.speed.pictures * new
        # A warm start that stalls hands its time over, and then the clock ends GRPO.
        inherits = bool(self.config.minutes and self.config.warm_start_validate_every)
        if inherits:
            wanted, why = 2000, "it has the time that the warm start leaves"
        elif polishing:
            wanted, why = 4, "the warm start should leave little to learn"
        elif self.config.minutes:
            wanted, why = 2000, "they fit the budget"
        else:
            wanted, why = Config().steps, "that is usually enough to see a gain"
        done, spare = self.done.grpo, self.seconds_for(1, _GRPO_SECONDS)
        left, most = max(wanted - done, 0), spare + inherits * self.seconds.get("warm start", 0)
        steps = done + (left and steps_that_fit(left, 1.25 * step, most))
        if steps < wanted and not self.config.minutes:
            why = "they fit in half an hour (`minutes` allows more)"
        self.choose(why, steps=steps, warmup_steps=min(Config().warmup_steps, steps // 4))
        if "steps" in self.open:
            self.choose(patience=4 if rare else 3)  # a rare success takes a while to be found
        else:
            self.choose(warmup_steps=Config().warmup_steps)
        steps = self.config.steps
        self.seconds["GRPO"] = max(steps - done, 0) * step
        self._choose_validation()
        if inherits and "steps" in self.open:
            self.seconds["GRPO"] = min(self.seconds["GRPO"], spare)

    def _choose_validation(self) -> None:
        task, steps, size = self.task, self.config.steps, self.task.size("validation")
        if not self.timed and steps < self.config.validate_every:
            return
        self.choose(
            validate_every=min(max(steps // 6, 10), 40, steps if "steps" in self.open else 40)
        )
        every = self.config.validate_every
        rounds = 1 + math.ceil(steps / every) if every else 0

        def seconds(count: int) -> float:
            return rounds * self.speed.evaluation(task, self.lengths, min(count, size or count))

        if self.timed and not self.config.warm_start_validate_every:
            allowed = 0.2 * (self.seconds["GRPO"] + self.seconds.get("warm start", 0))
            self.choose(
                validation_episodes=problems_that_fit(min(size or 64, 200), 16, seconds, allowed)
            )
        count = min(self.config.validation_episodes, math.inf if size is None else size)
        if count < FEWEST_TO_VALIDATE:
            self.choose(validate_every=0)
            self.validated = None if self.config.validate_every else int(count)
        elif every and steps >= every:
            self.choose(keep_best=True)
            self.seconds["GRPO"] += seconds(int(count))
            self.validated = int(count)

    def _warn_of_no_signal(self) -> None:
        seen = self.seen
        if self.shown or seen.right != 0 or seen.rewards_differ or not self.config.steps:
            return
        fixes = [
            "a system prompt that says how to answer",
            "a reward that gives part marks",
            "easier problems or a larger model",
            "true replies for a warm start",
        ]
        if seen.cut_off > 0.5:
            fixes.insert(0, f"a higher max_new_tokens, as {seen.cut_off:.0%} were cut off")
        if self.task.demonstrates == "answers" and self.task.own_rewards:
            fixes.append('demonstrations="expert", if the bare answers are the replies you want')
        self.warnings.append(
            f"None of the {len(seen.episodes)} sampled replies earned anything over the others, "
            f"so GRPO may have nothing to learn from. These would help: {'; '.join(fixes)}."
        )
