"""What `passes_tests` costs for a reply: python -m tests.scripts.measure_sandbox"""

import time
from statistics import median

import kit

REPLIES = {
    "returns": "def {name}(xs):\n    return sum(xs) + {n}",
    "never ends": "def {name}(xs):\n    while {n} + 1: pass",
}

if __name__ == "__main__":
    task, reward = kit.load_task("exercises"), kit.rewards.passes_tests()
    for kind, reply in REPLIES.items():
        seconds = []
        for n in range(21):
            tests = task.problem("train", 0, n).data["tests"]
            name, began = tests[0].split()[1].partition("(")[0], time.process_time()
            reward(reply.format(name=name, n=n), tests=tests)
            seconds.append(time.process_time() - began)
        print(f"A reply that {kind}: {1000 * median(seconds):.0f} ms of processor time")
