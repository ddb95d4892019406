import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import kit


def test_train_writes_the_folder_resumes_and_eval_adds_best_of_n(command, tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text("def short(completion):\n    return -len(completion)\n")
    settings = "--backend transformers --reward mine.py:short --json"
    first = "--steps 2 --warm-start-steps 2 --groups 2 --group-size 4 --eval-episodes 3"
    code, output = command("train", "--model", tiny_model, *f"{settings} {first}".split())
    policies = json.loads(output)["policies"]
    assert code == 0
    assert list(policies) == [
        "base",
        "sft",
        "grpo",
        "nothing",
        "random",
        "always_promote",
        "keywords",
        "greedy",
    ]
    for entry in policies.values():
        assert len(entry["scores"]) == 3 and entry["low"] <= entry["mean"] <= entry["high"]
    run = kit.Run("runs/layout")
    names = {"run.json", "metrics.jsonl", "samples.jsonl", "eval.json", "checkpoints", "adapter"}
    assert names <= {path.name for path in run.path.iterdir()}
    keys = {"loss", "reward", "step_time", "rewards/short/mean", "groups/used", "groups/solved"}
    keys |= {"groups/dead", "completions/clipped_ratio", "tokens_per_second"}
    assert keys <= run.metrics()[-1].keys()

    assert command("train", "--steps", 3, *settings.split())[0] == 0
    assert [row["step"] for row in run.metrics()] == [1, 2, 1, 2, 3]
    assert (
        "group_size was 4 and is now 6" in command("train", "--group-size", 6, *settings.split())[0]
    )

    single = run.evaluations()["policies"]
    report = json.loads(command("eval", run.path, "--eval-best-of", 2, "--json")[1])
    assert report["policies"] == single
    assert {name: entry["n"] for name, entry in report["best_of"].items()} == {"sft": 2, "grpo": 2}
    assert "grpo - sft" in command("eval", run.path, "--split", "unseen")[1]
    assert run.evaluations() == report


def test_a_run_can_teach_another_but_not_be_its_model(command, tiny_model, trained_run):
    sizes = "--steps 1 --warm-start-steps 0 --groups 1 --group-size 2 --eval-episodes 0"
    common = ["train", "--backend", "transformers", *sizes.split(), "--model"]
    assert "Pass it as --teacher" in command(*common, trained_run)[0]
    assert command(*common, tiny_model, "--teacher", f"{trained_run},weight=0.5, fade=9")[0] == 0
    run = kit.Run("runs/layout")
    assert [(t.weight, t.fade) for t in run.record.teachers] == [(0.5, 9)]
    assert run.metrics()[0]["teacher/term"] < 0 < run.metrics()[0]["grad_norm"]
    assert command(*common, tiny_model, "--teacher", trained_run, "--out", "bare")[0] == 0
    assert [(t.weight, t.floor) for t in kit.Run("bare").record.teachers] == [(2, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --group-size 1", "at least 2"),
        ("train --num-generations 4", "Use `group_size`"),
        ("train --task nothing.csv", "nothing.csv"),
        ("train --model ./nothing --backend transformers", "Can't load the model"),
        ("train --teacher runs/small,mood=shift", "runs/small,mode=shift"),
        ("train --teacher runs/small,weight=much", "Can't read --teacher"),
        ("eval nowhere", "holds no run"),
        ("bench --work 2,200", "2,200,16,8"),
    ],
)
def test_a_mistake_gets_a_message(command, arguments, message):
    code, _ = command(*arguments.split())
    assert code.startswith("Error: ") and message in code


def run_alone(*arguments):
    command = [sys.executable, "-m", "kit", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return json.loads(done.stdout)


def test_the_deep_check_proves_both_back_ends_whole_and_in_4_bits():
    report = run_alone("check", "--deep")
    assert report["versions"]["trl"] and report["memory_gb"] > 0
    passed = [row for row in report["deep"] if len(row["checks"]) == 5]
    tried = {(row["backend"], row["model"], row["precision"]) for row in passed}
    kinds = (report["precision"], "4-bit")
    assert tried >= set(product(("unsloth", "transformers"), ("Llama", "Qwen2"), kinds))


def test_the_benchmark_gives_each_trainer_the_same_work():
    given = "bench --model random-small --work 2,20,4,2-9 --steps 1"
    (row,) = run_alone(*given.split())["rows"]
    ours, theirs = row["trainers"]["kit"], row["trainers"]["trl"]
    assert {one["reply_tokens"] for one in row["trainers"].values()} == {5.5}
    assert theirs["kit_speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    assert ours["tokens_per_second"] == pytest.approx(44 / ours["seconds"])
    assert ours["engine"] == "fast engine" and ours["waits_per_token"] == 1
    assert ours["peak_gb"] > 0 and ours["times_floor"] > 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_the_output_gets_one_line():
    data = Path(__file__).parents[1] / "runs" / "saved" / "sums.csv"
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "kit", "data", data, "--json"]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "Error: No space left on device\n")
