import random
import re

import pytest

import kit
from kit.tasks.data.presets import PRESETS
from kit.tasks.load import reload_task
from kit.types import KitError

OWN = """
import kit

class Mine(kit.Task):
    def __init__(self, depth=1):
        self.depth = depth

made, other = Mine(5), 3
"""


def test_a_task_loads_from_a_file_as_a_class_or_an_instance(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    task = kit.load_task(f"{tmp_path}/own.py:Mine", depth=2)
    assert (task.depth, task.source["options"]) == (2, {"depth": 2})
    assert kit.load_task(f"{tmp_path}/own.py:made").depth == 5
    assert kit.load_task(task) is task
    with pytest.raises(KitError, match="not a task"):
        kit.load_task(f"{tmp_path}/own.py:other")


def test_a_task_is_loaded_again_from_where_its_file_has_moved(tmp_path):
    (tmp_path / "a.csv").write_text("front,back\n" + "".join(f"q{n},{n}\n" for n in range(9)))
    task = kit.load_task(tmp_path / "a.csv", prompt="front", answer="back")
    moved = (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    with pytest.raises(KitError, match="give its new place"):
        reload_task(task.source)
    again = reload_task(task.source, str(moved))
    assert (again.fingerprint, again.source["source"]) == (task.fingerprint, str(moved))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(KitError, match="layout, guess, lookup, sql, exercises, bins, gsm8k"):
        kit.load_task("layuot")


@pytest.fixture
def hub_copy(tmp_path, monkeypatch):
    """Lay out a dataset's repo in a folder of its name, which `datasets` reads as the Hub's."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def save(preset, config, **splits):
        repo = tmp_path / PRESETS[preset][0]
        (repo / config).mkdir(parents=True)
        for split, rows in splits.items():
            datasets.Dataset.from_list(rows).to_parquet(repo / config / f"{split}-0.parquet")
        card = f"---\nconfigs:\n- config_name: {config}\n  data_dir: {config}\n---\n"
        (repo / "README.md").write_text(card)

    return save


def test_the_gsm8k_preset_holds_out_the_test_split(hub_copy):
    rows = [{"question": f"Twice {n}?", "answer": f"{n}+{n}\n#### {2 * n}"} for n in range(9)]
    hub_copy("gsm8k", "main", train=rows[:6], test=rows[6:])
    task = kit.load_task("GSM8K", max_new_tokens=99)
    assert {row["prompt"] for row in task.splits["test"]} == {r["question"] for r in rows[6:]}
    assert task.max_new_tokens == 99
    assert kit.audit(task).ok
    with pytest.raises(KitError, match="Can't load the dataset openai/gsm8k"):
        kit.load_task("gsm8k", subset="missing")


def test_a_dataset_that_declares_too_many_rows_is_refused_unread(hub_copy, tmp_path):
    hub_copy("gsm8k", "main", train=[{"question": "q", "answer": "1"}])
    card = tmp_path / "openai/gsm8k/README.md"
    size = "dataset_info:\n  config_name: main\n  splits:\n  - {name: train, num_examples: 3000000}"
    card.write_text(card.read_text().replace("configs:", f"{size}\nconfigs:"))
    with pytest.raises(KitError, match="more rows than the limit"):
        kit.load_task("gsm8k")


def test_the_dapo_preset_reads_chat_prompts_and_nested_answers(hub_copy):
    rows = [
        {
            "prompt": [{"content": f"Twice {n}?", "role": "user"}],
            "reward_model": {"ground_truth": str(2 * n), "style": "rule"},
        }
        for n in range(5)
    ]
    hub_copy("dapo-math-17k", "default", train=rows * 2)
    task = kit.load_task("dapo-math-17k")
    problem = task.problem("test", 0, 0)
    reply = task.demonstrate(task.start(problem), random.Random(0), True)
    assert re.fullmatch(r"Answer: \d", reply)
    assert (task.mark(problem, reply), task.mark(problem, "Answer: 99")) == (1, 0)


def prompts(task, split, count, level=0):
    return [task.problem(split, level, index).data["prompt"] for index in range(count)]


@pytest.mark.parametrize("name", ["lookup", "reasoning-gym:chain_sum,leg_counting"])
def test_generated_tasks_repeat_exactly_and_keep_their_splits_apart(name):
    task = kit.load_task(name)
    assert prompts(task, "test", 5) == prompts(kit.load_task(name), "test", 5)
    assert not set(prompts(task, "train", 300)) & set(prompts(task, "test", 300))
    easy, hard = (len("".join(prompts(task, "train", 30, n))) for n in (0, task.levels - 1))
    assert easy < hard
    assert not kit.audit(task).findings


def test_a_mix_follows_its_weights_and_its_config():
    config = {"chain_sum": {"min_terms": 5, "max_terms": 5}}
    task = kit.load_task("reasoning-gym:chain_sum,leg_counting", weights=[4, 1], config=config)
    rows = [task.problem("train", 0, index).data for index in range(100)]
    sums = [row["prompt"] for row in rows if row["dataset"] == "chain_sum"]
    assert 65 < len(sums) < 95
    assert {len(re.findall(r"\d+", prompt)) for prompt in sums} == {5}


def test_a_checker_that_evaluates_sees_formulas_but_never_code(tmp_path):
    task = kit.load_task("reasoning-gym:countdown")
    problem = task.problem("train", 0, 0)
    assert task.mark(problem, f"<answer>({problem.data['answer']})</answer>") == 1
    assert task.mark(problem, f"<answer>open('{tmp_path}/ran', 'w')</answer>") == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("chainsum", {}, "Try: chain_sum"),
        ("chain_sum", {"weights": [1, 2]}, "one number"),
        ("chain_sum", {"config": {"chain_sum": {"terms": 3}}}, "fields: min_terms"),
    ],
)
def test_a_mistaken_reasoning_task_says_why(name, options, cause):
    with pytest.raises(KitError, match=cause):
        kit.load_task(f"reasoning-gym:{name}", **options)
