"""Does GRPO beat the same minutes of more SFT at the layout gym's hard levels?

python -m tests.scripts.hard_levels FOLDER --minutes 30 --attempts edits episodes mistakes

Every arm goes on from one expert warm start. The same command again resumes, and skips what is
done. The arm `sft` imitates the expert on new pages, and the attempts are four kinds of GRPO:

edits     Each sampled edit is paid for what it changes, as in the full schedule.
imitation The same, but where a whole group fails, the expert's edit joins it.
episodes  The model plays each sampled edit's episode out, and the edit is paid the whole gain.
mistakes  Edits are paid for what they change, but only where the model's own play first goes
          wrong. SFT never sees those pages, and one such mistake can waste the rest of an episode.

The time that the model spends on that play counts as training time.
"""

import argparse
import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch

import kit
from kit.bench.learning.arms import train_until
from kit.evaluation.intervals import paired_interval, verdict
from kit.evaluation.measure import Plan, measure
from kit.restore import at_stage
from kit.rollout import play
from kit.runs import stages
from kit.runs.files import read_json, write_json
from kit.tasks.layout.env import LayoutEnv
from kit.tasks.layout.task import LayoutTask
from kit.types import Problem, Query, Sampling

LIKELIEST = Sampling(LayoutTask.max_new_tokens, temperature=0.0)
COMMON = {"schedule": "full", "curriculum": "uniform", "validate_every": 0, "guards": False}
ATTEMPTS = {
    "edits": {},
    "imitation": {"imitation": True},
    # The exploration rule goes by whether one edit succeeded, which isn't what is paid here.
    "episodes": {"exploration": "off"},
    "mistakes": {"group_size": 32},
}


class ResumableEnv(LayoutEnv):
    """Hands rewards a copy of itself, so that they can play on from there."""

    def step(self, reply):
        step = super().step(reply)
        return replace(step, info={**step.info, "after": copy.copy(self)})


class Hard(LayoutTask):
    """Some of the gym's levels, taken in turn as one level."""

    name, levels = "hard layout", 1
    player = None  # a policy whose mistakes are the training states

    def __init__(self, chosen):
        super().__init__()
        self.gym, self.chosen, self.fingerprint = LayoutTask(), chosen, str(chosen)

    def inner(self, problem):
        index, place = divmod(problem.index, len(self.chosen))
        return self.gym.problem(problem.split, self.chosen[place], index)

    def problem(self, split, level, index):
        return Problem(split, level, index)

    def start(self, problem):
        if "env" in problem.data:
            return copy.copy(problem.data["env"])
        env = self.gym.start(self.inner(problem))
        return ResumableEnv(env.page, env.level)

    def lead_in(self, problem, rng):
        if not self.player:
            return self.gym.lead_in(self.inner(problem), rng)
        env, replies = self.start(problem), []
        while True:
            query = Query(env.prompt())
            reply = self.player.sample([query], 1, LIKELIEST)[0][0].text
            step = env.step(reply)
            if step.done or not step.info["solved"]:
                return replies
            replies.append(reply)


def whole_episode(policy, task):
    def episode_gain(completions, after, gain, trainer_state, **_):
        if isinstance(trainer_state, SimpleNamespace):  # the run is only checking its rewards
            return gain

        def state(env):
            return env.page, env.edits_left, repr(env.prompt())

        going = {state(env): env for env in after if not env.done}
        problems = [Problem("train", 0, 0, {"env": env}) for env in going.values()]
        played = play(policy, task, problems, LIKELIEST)
        later = dict(zip(going, map(task.score, played), strict=True))
        return [g + (0 if e.done else later[state(e)]) for g, e in zip(gain, after, strict=True)]

    return episode_gain


def more_sft(given, task, start):
    """Take as many steps as fit at the warm start's pace, since the rate must fall to 0 by then."""
    policy = kit.load_model(
        given.model, backend=given.backend, adapter=stages.weights_of(start.path, "sft")
    )
    steps = round(60 * given.minutes / fmean(row["step_time"] for row in start.metrics()))
    run = kit.Run(
        given.folder / "sft", **COMMON, seed=given.seed + 1, warm_start_steps=max(1, steps)
    )
    kit.warm_start(policy, task, run)
    return policy, run.metrics()


def grpo(given, task, start, policy, attempt):
    """Lower the rate in four stairs, as a linear schedule would need the number of steps."""
    folder = given.folder / attempt
    if not stages.steps_taken(folder):
        shutil.copytree(start, folder, dirs_exist_ok=True)
    task = copy.copy(task)
    task.player = policy if attempt == "mistakes" else None
    rewards = [whole_episode(policy, task)] if attempt == "episodes" else None
    settings = {"lr_schedule": "constant", "on_change": "continue", "save_every": 0}
    settings |= {"learning_rate": start.config.learning_rate, **ATTEMPTS[attempt], **given.settings}
    for stair in range(4):
        lowered = settings | {"learning_rate": settings["learning_rate"] * (1 - stair / 4)}
        seconds = 15 * given.minutes * (stair + 1)
        rows = train_until(seconds, policy, task, folder, lowered, rewards=rewards)
    return folder, rows


def report(given, results):
    def shown(after, before):
        gain = paired_interval(after, before)
        ends = "" if gain["low"] is None else f" [{gain['low']:.3f}, {gain['high']:.3f}]"
        return f"{gain['mean']:+.3f}{ends}, {verdict(gain)}"

    count = len(given.levels)
    parts = {"all levels": slice(None)} if count > 1 else {}
    parts |= {f"level {level}": slice(i, None, count) for i, level in enumerate(given.levels)}
    for label, part in parts.items():
        scores = {name: result["scores"][part] for name, result in results.items()}
        print(f"\n{label}, {len(scores['greedy'])} {given.split} problems")
        print("| policy | minutes | steps | score | share of greedy | less start | less more SFT |")
        print("| --- " * 7 + "|")
        for name, own in scores.items():
            trained = name in ("sft", *ATTEMPTS)
            cells = [
                name,
                f"{results[name]['seconds'] / 60:.1f}",
                results[name]["steps"],
                f"{fmean(own):.3f}",
                f"{fmean(own) / fmean(scores['greedy']):.0%}",
                shown(own, scores["start"]) if trained else "",
                shown(own, scores["sft"]) if name in ATTEMPTS and "sft" in scores else "",
            ]
            print(f"| {' | '.join(map(str, cells))} |")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--attempts", nargs="*", choices=ATTEMPTS, default=list(ATTEMPTS))
    parser.add_argument("--minutes", type=float, default=30, help="for each arm")
    parser.add_argument("--warm-start-steps", type=int, default=600)
    parser.add_argument("--levels", nargs="+", type=int, default=[3, 4])
    parser.add_argument("--split", choices=("validation", "test", "unseen"), default="test")
    parser.add_argument("--episodes", type=int, default=96)
    parser.add_argument("--settings", type=json.loads, default={}, help="for GRPO, as JSON")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model")
    parser.add_argument("--backend")
    parser.add_argument("--matmul-precision", default="highest", help="torch's, for fp32")
    given = parser.parse_args(arguments)
    torch.set_float32_matmul_precision(given.matmul_precision)

    task, plan = Hard(given.levels), Plan(given.split, given.episodes, (0,), LIKELIEST)
    file = given.folder / f"scores-{given.split}-{given.episodes}.json"
    results = read_json(file) or {}

    def evaluate(name, player, rows=()):
        if name not in results or results[name]["steps"] != len(rows):
            scores = list(measure(player, task, plan, task.rewards).scores)
            seconds = sum(row["step_time"] for row in rows)
            results[name] = {"steps": len(rows), "seconds": seconds, "scores": scores}
            write_json(file, results)

    policy = kit.load_model(given.model, backend=given.backend)
    steps = given.warm_start_steps
    start = kit.Run(given.folder / "start", **COMMON, seed=given.seed, warm_start_steps=steps)
    kit.warm_start(policy, task, start)
    for name in ("keywords", "greedy"):
        evaluate(name, task.baselines()[name])
    evaluate("start", policy, start.metrics())
    evaluate("sft", *more_sft(given, task, start))
    for attempt in given.attempts:
        folder, rows = grpo(given, task, start, policy, attempt)
        with at_stage(policy, kit.Run(folder), "grpo"):
            evaluate(attempt, policy, rows)
    report(given, results)


if __name__ == "__main__":
    main()
