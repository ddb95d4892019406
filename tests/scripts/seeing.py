"""Does a picture of the page help at the layout gym's level 4, where the prompt names no flaw?

python -m tests.scripts.seeing FOLDER --arm seeing
python -m tests.scripts.seeing FOLDER --arm blind

Both arms have SmolVLM imitate the expert on the same pages, and are scored on the same episodes.
Whichever ends last prints the comparison.
"""

import argparse
from pathlib import Path
from statistics import fmean

import kit
from kit.evaluation.intervals import paired_interval
from kit.hardware import Hardware
from kit.rollout import play
from kit.runs.files import read_json, write_json
from kit.tasks.layout.task import LayoutTask
from kit.types import Problem, Sampling

LIKELIEST = Sampling(LayoutTask.max_new_tokens, temperature=0.0)


class Level4(LayoutTask):
    levels = 1

    def problem(self, split, level, index):
        return Problem(split, 4, index, LayoutTask().problem(split, 4, index).data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arm", choices=("seeing", "blind"), required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=24)
    parser.add_argument("--precision")
    given = parser.parse_args()

    task = Level4(see=given.arm == "seeing")
    policy = kit.load_model(
        Hardware.default_vision_model, backend="transformers", precision=given.precision
    )
    settings = {"schedule": "full", "warm_start_steps": given.steps, "warm_start_batch": 2}
    kit.warm_start(policy, task, run := kit.Run(given.folder / given.arm, **settings))
    problems = [task.problem("test", 0, index) for index in range(given.episodes)]
    losses = [row["loss"] for row in run.metrics()]
    scores = {
        name: [*map(task.score, play(player, each, problems, LIKELIEST))]
        for name, player, each in (
            ("model", policy, task),
            ("greedy", task.baselines()["greedy"], Level4()),
        )
    }
    write_json(given.folder / f"{given.arm}.json", scores | {"loss": losses[len(losses) // 2 :]})

    seeing, blind = (read_json(given.folder / f"{arm}.json") for arm in ("seeing", "blind"))
    if seeing and blind:
        for name in ("model", "loss"):
            difference = paired_interval(seeing[name], blind[name])
            print(
                f"{name}: seeing {fmean(seeing[name]):.3f}, blind {fmean(blind[name]):.3f},",
                difference,
            )
        print(f"greedy search: {fmean(seeing['greedy']):.3f}")


if __name__ == "__main__":
    main()
