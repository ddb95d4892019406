"""The layout gym's baselines and speed: python -m tests.scripts.measure_gym"""

import random
import time
from functools import partial
from statistics import mean

import kit
from kit.rollout import play
from kit.types import Sampling, Scripted

task = kit.load_task("layout")
for level in range(task.levels):
    problems = [task.problem("validation", level, i) for i in range(48 if level else 200)]
    print(f"level {level}: start {mean(task.start(p).report.quality for p in problems):.2f}")
    policies = {**task.baselines(), "expert": Scripted(partial(task.demonstrate, expert=True))}
    gains = {
        name: mean(map(task.score, play(policy, task, problems, Sampling())))
        for name, policy in policies.items()
    }
    for name, gain in gains.items():
        print(f"  {name} {gain:.3f}, {gain / gains['greedy']:.0%} of greedy's gain")

task, rng = kit.load_task("layout", family="flyer"), random.Random(0)
problems = [task.problem("train", 2, index) for index in range(100)] * 15
replies = [task.demonstrate(task.start(problem), rng, expert=False) for problem in problems]
began = time.process_time()
for problem, reply in zip(problems, replies, strict=True):
    task.start(problem).step(reply)
print(f"{len(replies) / (time.process_time() - began):.0f} edits a second")
