"""Tables and pictures for the manual, from finished layout runs.

python -m tests.scripts.report table RUN [FILE]   scores by level and family; FILE is eval.json
python -m tests.scripts.report pair RUN RUN       the second's GRPO score less the first's, paired
python -m tests.scripts.report picture RUN PNG    the reward curve and the first held-out pages
python -m tests.scripts.report poster RUN...      how each model edits notebook 01's own poster
"""

import io
import json
import sys
from pathlib import Path
from statistics import fmean

import kit
from kit.evaluation.results import read_policies

QUICKSTART = "notebooks/01_quickstart.ipynb"


def table(folder, file="eval.json"):
    saved, task = json.loads(Path(folder, file).read_text()), kit.load_task("layout")
    count = len(saved["levels"])
    problems = [
        task.problem(saved["split"], i % count, i // count) for i in range(saved["episodes"])
    ]
    scores = {name: entry["scores"] for name, entry in saved["policies"].items()}
    scores |= {f"{k}, best of {v['n']}": v["scores"] for k, v in saved["best_of"].items()}
    names = [name for name in scores if name not in ("nothing", "random", "always_promote")]
    groups = {"all": range(len(problems))}
    for label in ("level {level}", "{family}", "level {level}, {family}"):
        for i, problem in enumerate(problems):
            groups.setdefault(label.format(level=problem.level, **problem.data), []).append(i)
    print(f"| problems | n | {' | '.join(names)} | grpo / greedy |")
    for label, members in groups.items():
        means = {name: fmean(scores[name][i] for i in members) for name in names}
        cells = " | ".join(f"{mean:.3f}" for mean in means.values())
        share = means.get("grpo", float("nan")) / means["greedy"]
        print(f"| {label} | {len(members)} | {cells} | {share:.0%} |")


def pair(*folders):
    first, second = (read_policies(kit.Run(folder).evaluations())["grpo"] for folder in folders)
    print(kit.compare(first=first, second=second))


def poster(*folders):
    notebook = json.loads(Path(__file__).parents[2].joinpath(QUICKSTART).read_text())
    (cell,) = (cell for cell in notebook["cells"] if cell["id"] == "try")
    exec("".join(cell["source"][:-1]), names := {})  # all but the line that opens the playground
    task = kit.load_task("layout")
    (problem,) = task.read_problems(json.dumps(names["page"]), QUICKSTART)
    for folder in folders:
        policy, env, edits = kit.load_model(folder), task.start(problem), []
        before = env.report.quality
        while not env.done:
            edits += policy([env.prompt()])
            env.step(edits[-1])
        print(f"{folder}: quality {before:.2f} to {env.report.quality:.2f}, by {edits}")


def picture(folder, target):
    import matplotlib.pyplot as plt
    import numpy as np
    from playwright.sync_api import sync_playwright

    from kit.templating import data_address

    run = kit.Run(folder)
    episodes = run.episodes("grpo")[:4]
    figure = plt.figure(figsize=(12, 4.6), layout="constrained")
    grid = figure.add_gridspec(2, 5, width_ratios=[3.4, 1, 1, 1, 1])
    axes = figure.add_subplot(grid[:, 0])
    rewards = [row["reward"] for row in run.metrics() if row["stage"] == "grpo"]
    steps = np.arange(1, len(rewards) + 1)
    axes.plot(steps, rewards, color="C0", alpha=0.3, label="each step")
    axes.plot(steps[4:-4], np.convolve(rewards, np.ones(9) / 9, "valid"), "C0", label="mean of 9")
    axes.set(xlabel="GRPO step", ylabel="reward of an edit")
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path="/usr/bin/chromium").new_page()
        for column, episode in enumerate(episodes, 1):
            edits = "\n".join(turn["reply"] for turn in episode["turns"])
            pictures = {"before": episode["picture"], edits: episode["turns"][-1]["picture"]}
            for row, (label, svg) in enumerate(pictures.items()):
                page.set_content(f'<img width="300" src="{data_address(svg)}">')
                axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
                axes.imshow(plt.imread(io.BytesIO(page.locator("img").screenshot())))
                axes.set_title(label, fontsize=9)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    reports = {"table": table, "pair": pair, "picture": picture, "poster": poster}
    reports[sys.argv[1]](*sys.argv[2:])
