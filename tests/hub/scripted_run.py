"""Run folders made without a model: scripted policies play real tasks in the stages' places."""

import random
import statistics
from dataclasses import asdict

from kit import rollout
from kit.config import configure
from kit.runs.files import append_rows, write_json
from kit.tasks.load import load_task
from kit.types import Sampling, Scripted

HOSTILE = "</script></pre><img src=x onerror='window.hacked=1'><script>window.hacked=1</script>"


def layout_run(path, problems=5):
    task = load_task("layout")
    scripts = task.baselines()
    chatty = Scripted(lambda env, rng: "Sure! Here is a revised version of")
    policies = {"base": chatty, "sft": scripts["random"], "grpo": scripts["greedy"]}
    policies |= {name: scripts[name] for name in ("greedy", "always_promote")}
    return write_run(path, task, policies, problems)


def text_run(path, reply=HOSTILE):
    data = path.with_name("secret plans.csv")
    rows = "".join(f"Is row {n} <b>bold</b>?,{n}\n" for n in range(100, 140))
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text(f"question,answer\n{rows}")
    task = load_task(data, system="Answer with a number.")
    right = Scripted(lambda env, rng: str(env.problem.data["answer"]) * rng.randint(1, 2))
    return write_run(path, task, {"base": Scripted(lambda env, rng: reply), "grpo": right}, 4)


def interval(scores):
    mean, half = statistics.fmean(scores), 2 * statistics.stdev(scores) / len(scores) ** 0.5
    return {"mean": mean, "low": mean - half, "high": mean + half, "scores": scores}


def write_run(path, task, policies, count):
    write_json(
        path / "run.json",
        {
            "format": 1,
            "id": "scripted",
            "config": asdict(configure(steps=30, seed=7, mirror="tester/hidden-mirror")),
            "model": {"name": "tester/base-model", "lora_rank": 16, "lora_alpha": 32},
            "task": {
                "name": task.name,
                "source": task.source,
                "system": getattr(task, "system", ""),
                "max_new_tokens": task.max_new_tokens,
            },
            "rewards": [{"name": reward.name, "weight": reward.weight} for reward in task.rewards],
            "environment": {"backend": "transformers", "versions": {"trl": "1.15.0"}},
        },
    )
    add_steps(path, range(1, 31))
    problems, scores = [task.problem("test", 0, index) for index in range(count)], {}
    for name, policy in policies.items():
        episodes = rollout.play(policy, task, problems, Sampling())
        scores[name] = [task.score(episode) for episode in episodes]
        write_json(path / "episodes" / f"{name}.json", [saved(task, e) for e in episodes])
    differences = {
        f"grpo - {name}": interval([a - b for a, b in zip(scores["grpo"], other, strict=True)])
        for name, other in scores.items()
        if name != "grpo"
    }
    summary = {name: interval(values) for name, values in scores.items()}
    evaluated = {"score": task.score_name, "policies": summary, "differences": differences}
    write_json(path / "eval.json", evaluated)
    return path


def add_steps(path, steps):
    rng = random.Random(0)
    rows = [
        {"stage": "grpo", "step": step, "loss": 0.0, "step_time": 3.0}
        | {"reward": step / 100 + rng.gauss(0, 0.02), "reward_std": 0.1}
        | {"completions/clipped_ratio": 0.9, "completions/mean_length": 12}
        for step in steps
    ]
    append_rows(path / "metrics.jsonl", rows)


def saved(task, episode):
    start, *pictures = rollout.pictures_of(task, rollout.State(episode.problem), episode.turns)
    turns = [
        {"prompt": rollout.text_of(turn.prompt), "reply": turn.reply.text, "picture": picture}
        | {"reward": turn.step.reward, "info": dict(turn.step.info)}
        for turn, picture in zip(episode.turns, pictures, strict=True)
    ]
    place = {"index": episode.problem.index, "level": episode.problem.level}
    return {**place, "score": task.score(episode), "picture": start, "turns": turns}
