"""Tries teachers and curricula as arms of the learning benchmark, on validation problems.

python -m tests.scripts.trials FOLDER teacher --teacher RUN   # a layout run of another seed
python -m tests.scripts.trials FOLDER shift --teacher RUN     # a lookup run on the easiest level
python -m tests.scripts.trials FOLDER curriculum

A trial's arms have one start and equal minutes, and the first is the control.
The same command again resumes.
"""

import argparse
from pathlib import Path

import torch

from kit.bench.learning import curves
from kit.bench.learning.arms import train_arm
from kit.evaluation.intervals import paired_interval, verdict

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def trials(teacher):
    """Return each trial's task, model, minutes at which to score, shared settings and arms."""

    def taught(mode, weight, floor):
        return {"teachers": [{"source": teacher, "mode": mode, "weight": weight, "floor": floor}]}

    distilled = {
        "alone": {},
        "distill-1": taught("distill", 1, None),
        "distill-2-floor": taught("distill", 2, 0),
    }
    # `shift` should help when the student is stronger than its teacher.
    stronger = {"warm_start_steps": 0, "levels": 3, "eval_episodes": 64}
    shifted = distilled | {"shift-2-floor": taught("shift", 2, 0)}
    # The adaptive curriculum should help when the harder levels cost more and pay less at first.
    graded = {"levels": 3, "eval_episodes": 24}
    curricula = {name: {"curriculum": name} for name in ("uniform", "adaptive")}
    return {
        "teacher": ("layout", SMALL, [1.5, 3], {"seed": 1, "eval_episodes": 48}, distilled),
        "shift": ("lookup", LARGE, [1, 2], stronger, shifted),
        "curriculum": ("layout", SMALL, [7], graded, curricula),
    }


def report(folder, arms):
    found = {arm: curve for arm in (curves.START, *arms) if (curve := curves.read(folder / arm))}
    control = {point.minutes: point for point in found[arms[0]].points} if arms[0] in found else {}
    print(f"| arm | minutes | steps | score | less {arms[0]} |\n" + "| --- " * 5 + "|")
    for arm, curve in found.items():
        for point in curve.points:
            lead = ""
            if arm != arms[0] and point.minutes in control:
                gain = paired_interval(point.scores, control[point.minutes].scores)
                ends = "" if gain["low"] is None else f" [{gain['low']:.3f}, {gain['high']:.3f}]"
                lead = f"{gain['mean']:+.3f}{ends}, {verdict(gain)}"
            print(f"| {arm} | {point.minutes:g} | {point.steps} | {point.mean:.3f} | {lead} |")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("trial", choices=trials(None))
    parser.add_argument("--teacher", help="the run that teaches")
    parser.add_argument("--arms", nargs="*", help="those to train; by default all")
    parser.add_argument("--minutes", type=float, nargs="+", help="when to score each arm")
    parser.add_argument("--model")
    parser.add_argument("--matmul-precision", default="highest", help="torch's, for fp32")
    given = parser.parse_args(arguments)
    torch.set_float32_matmul_precision(given.matmul_precision)

    task, model, minutes, shared, arms = trials(given.teacher)[given.trial]
    folder = given.folder / given.trial
    setup = {"model": given.model or model, "split": "validation", "settings": shared}
    for arm in arms if given.arms is None else given.arms:
        train_arm(arm, str(folder), {"source": task}, given.minutes or minutes, setup, arms[arm])
    report(folder, list(arms))


if __name__ == "__main__":
    main()
