"""After a short warm start on a table, what is the best use of about as long again?

python -m tests.scripts.after_teaching TABLE FOLDER [ACCURACY]

The arms are more teaching, GRPO, and GRPO with imitation. They are scored on 200 of the table's
training rows, which they don't see, so its held-out rows stay unused.
"""

import json
import shutil
import sys
from pathlib import Path

import kit

SHARED = {"schedule": "smoke", "demonstrations": "expert", "warm_start_steps": 60, "steps": 0}
SHARED |= {"warm_start_batch": 8, "warm_start_learning_rate": 7e-4, "warm_start_lora_plus": 5.0}
SHARED |= {"groups": 6, "group_size": 8, "learning_rate": 1e-4, "lr_schedule": "linear"}
SHARED |= {"warmup_steps": 2, "max_new_tokens": 112, "validate_every": 0, "guards": False}
ARMS = {
    "start": {},
    "grpo": {"steps": 20},
    "imitation": {"steps": 20, "imitation": True},
    "teaching": {"warm_start_steps": 140},
}


def resplit(source, folder, accuracy):
    whole = kit.load_task(source)
    splits = ("train", "validation")
    rows = [whole.problem(s, 0, i).data for s in splits for i in range(whole.size(s))]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": rows[:320] + rows[520:], "test": rows[320:520]}.items():
        lines = (json.dumps({"text": row["prompt"], "answer": row["answer"]}) for row in part)
        (folder / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return kit.load_task(folder, accuracy=accuracy)


def main(source, folder, accuracy="auto"):
    task, runs = resplit(source, folder / "table", accuracy), {}
    policy = kit.load_model(backend="transformers")
    for arm, own in ARMS.items():
        if runs and not (folder / arm).exists():
            shutil.copytree(folder / "start", folder / arm)
        runs[arm] = run = kit.Run(folder / arm, eval_episodes=200, **SHARED | own)
        kit.warm_start(policy, task, run)
        kit.grpo(policy, task, run)
        kit.evaluate(policy, task, run)
        print(f"{arm}: {sum(row['step_time'] for row in run.metrics()[60:]):.0f} s more")
    print(kit.compare(grpo=runs.pop("grpo"), **runs))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
