import json
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.diagnosis import read
from tests.diagnosis.simulated import broken, healthy

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT.parent / "shared" / "samples" / "logs"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.exists() else {}
ROWS = [(5 * i, i / 32, 0.75) for i in range(1, 31)]  # step, reward, share truncated
TRL = [{"step": s, "loss": 0.0, "reward": r, "completions/clipped_ratio": c} for s, r, c in ROWS]


def lines(template, head=""):
    return head + "".join(template.format(s=s, r=r, c=c) + "\n" for s, r, c in ROWS)


HEAD = "step,reward,completions/clipped_ratio\n"
LOGS = {
    "trainer state": json.dumps(
        {"log_history": [*TRL, {"step": 150, "eval_reward": 9}, {"step": 150, "train_loss": 0}]},
        indent=1,
    ),
    "fenced": f"```json\n// my run\n{json.dumps(TRL, indent=1)}\n```\n",
    "list": json.dumps(TRL),
    "list under a key": json.dumps({"config": {}, "history": TRL}),
    "columns": json.dumps({key: [row[key] for row in TRL] for key in TRL[0]}),
    "json lines": "\n".join(map(json.dumps, [{"stage": "sft", "step": 1, "loss": 3}, *TRL])),
    "logger": "\n".join(json.dumps(row | {"level": "INFO"}) for row in TRL),
    "resumed": "\n".join(map(json.dumps, [*TRL[:9], TRL[9] | {"reward": 99}, *TRL[5:]])),
    "ms-swift": lines(
        '{{"reward": {r}, "completions/clipped_ratio": {c}, "global_step/max_steps": "{s}/150"}}'
    ),
    "finished ms-swift": lines(
        '{{"reward": {r}, "completions/clipped_ratio": {c}, "global_step/max_steps": "{s}/150"}}',
        '{"train_dataset": "88.1±9.5, min=60, max=130, size=600"}\n',
    )
    + '{"train_runtime": 9.1, "train_loss": 0.01, "global_step/max_steps": "150/150"}\n'
    + json.dumps({"last_model_checkpoint": "out", "global_step": 150, "log_history": TRL}),
    "verl file": lines(
        '{{"step": {s}, "data": {{"critic/score/mean": {r}, "response_length/clip_ratio": {c}}}}}'
    ),
    "csv": lines("{s},{r},{c}", HEAD),
    "csv under a title": lines("{s},{r},{c},\n,,,", "\ufeffReward\n\n" + HEAD.upper()),
    "csv with a total": lines("{s},{r},{c}", HEAD) + "Total,99,99\n",
    "decimal commas": lines("{s};{r};{c}", HEAD.replace(",", ";")).replace(".", ","),
    "tabs and percentages": lines("{s}\t{r}\t{c:.0%}", "Step\tMean Reward\ttruncation_rate\n"),
    "counts": lines("{s},{r},8,6", "round,solve_rate,n_rollouts,n_truncated\n"),
    "wandb chart": lines(
        '"{s}","{r}","0","{c}"',
        '"train/global_step","a - b - train/reward","a - b - train/reward__MIN",'
        '"a - b - train/completions/clipped_ratio"\n',
    ),
    "wandb history": lines(
        "1{s},,,\n2{s},{s},{r},{c}",
        "_step,train/global_step,train/reward,train/completions/clipped_ratio\n",
    ),
    "trl console": lines(
        "\r 5%|█ | 1/9 [00:01<00:09]\x1b[A\x1b[32m{{'loss': '0', 'reward': '{r}', "
        "'completions/clipped_ratio': np.float64({c}), 'step': {s}}}\x1b[0m",
        "Loading, with tasks {'reward', 'embed'}\n",
    ),
    "verl console": lines(
        "\x1b[36m(TaskRunner pid=7)\x1b[0m step:{s} - actor/pg_clipfrac:0.0 - "
        "critic/score/mean:np.float64({r}) - response_length/clip_ratio:{c}",
        "step:0 - val-core/gsm8k/reward/mean@1:0.5\n",
    ),
}


@pytest.fixture
def doctor(tmp_path):
    def of_text(text):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        return kit.doctor(tmp_path / "log")

    return of_text


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_same_diagnosis(doctor, name):
    found = doctor(LOGS[name])
    assert (found.rows, found.first_step, found.last_step, found.trend) == (30, 5, 150, "rising")
    assert (found.reward_first, found.reward_last) == (2 / 32, 29 / 32)
    assert [finding.code for finding in found.findings] == ["truncated"]


@pytest.mark.parametrize("name", EXPECTED)
def test_real_logs_give_their_known_figures(name):
    found, expected = kit.doctor(SAMPLES / name).as_json(), dict(EXPECTED[name])
    assert set(expected.pop("findings_include")) <= {f["code"] for f in found["findings"]}
    expected["trend"] = expected["trend"] or found["trend"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_steps_with_thousands_points_are_not_read_as_fractions(doctor):
    found = doctor("step;reward\n900;0,1\n1.000;0,2\n1.100;０．３\n")
    assert (found.first_step, found.reward_first, found.reward_last) == (None, 0.1, 0.3)


def test_a_console_without_steps_counts_rows_and_reads_nan(doctor):
    found = doctor("{'reward': 1.0, 'kl': 0.1}\n{'reward': 2.0, 'kl': nan}\n")
    assert (found.rows, found.first_step) == (2, None)
    assert (found.findings[0].code, found.findings[0].where) == ("non_finite", "row 2")


@pytest.mark.parametrize("extra", [{}, {"rewards/chosen": 1.0, "rewards/margins": 2.0}])
def test_supervised_and_preference_logs_are_not_rl(extra):
    found = kit.doctor([{"step": step, "loss": 1 / step, **extra} for step in range(1, 41)])
    assert (found.trend, found.rows, found.reward_first) == ("not_rl", 40, None)


@pytest.mark.parametrize("name, cut", [("json lines", 9), ("csv", 8), ("trl console", 30)])
def test_a_cut_off_last_line_is_left_out_and_mentioned(doctor, name, cut):
    found = doctor(LOGS[name][:-cut])
    assert found.rows == 29 and "cut off" in found.notes[0]


@pytest.mark.parametrize(
    "text, cause",
    [
        (LOGS["trainer state"][:900], "cut off"),
        (LOGS["list"][:900], "cut off"),
        ("", "empty"),
        ("Dear reader,\nthe reward is in the post.", "doesn't look like a training log"),
        ("name,price\ntea,3\n", "doesn't look like a training log"),
        ('[{"question": "2+2", "answer": 4}]', "question, answer"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"reward": ' + "9" * 5000 + "}", "can't be read as a log", id="long number"),
        ('{"reward": [1, 2]}\n' * 2, "where a number belongs"),
        ("42", "doesn't look like a training log"),
        ("PK\3\4\0\0", "isn't UTF-8"),
        ("step,reward\n", "no rows"),
        ("step,reward\n1,high\n", "'high' for `reward`"),
        ("step,reward\n1,0,5\n", "Line 2"),
        ("Step,a - train/reward,b - train/reward\n1,0.5,0.6\n", "2 runs"),
    ],
)
def test_a_damaged_or_unrelated_file_gets_its_cause(doctor, text, cause):
    with pytest.raises(kit.KitError, match=cause):
        doctor(text)


def test_half_an_emoji_a_deep_row_and_a_huge_number_do_no_harm(tmp_path):
    deep = {}
    for _ in range(5000):
        deep = {"inner": deep}
    rows = broken(healthy(20), 1, 20, {"rewards/\ud83d/mean": 0, "extra": deep, "kl": 10**400})
    found = kit.doctor(rows)
    assert [finding.code for finding in found.findings] == ["non_finite", "dead_reward"]
    assert b"<code>?</code>" in found._repr_html_().encode()


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(read.MAX_BYTES + 1)
    with pytest.raises(kit.KitError, match="over 100 MB"):
        kit.doctor(tmp_path / "log")


def test_a_trainers_folder_is_read_from_its_newest_checkpoint(tmp_path):
    with pytest.raises(kit.KitError, match="holds no"):
        kit.doctor(tmp_path)
    for step in (50, 100):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = json.dumps({"log_history": TRL[: step // 5]})
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    assert kit.doctor(tmp_path).last_step == 100


def test_the_report_explains_the_loss_and_shows_names_as_text():
    found = kit.doctor(broken(healthy(40), 1, 40, {"rewards/<img src=x>/mean": 0}))
    assert "loss near zero is normal" in str(found) and "dead_reward (steps 1-40)" in str(found)
    assert "&lt;img src=x&gt;" in found._repr_html_() and "<img" not in found._repr_html_()


def command(*arguments):
    python = [sys.executable, "-X", "importtime", "-m", "kit", "doctor", *map(str, arguments)]
    return subprocess.run(python, cwd=ROOT, capture_output=True, text=True)


def test_the_command_prints_json_without_importing_torch(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, healthy(2000))))
    done = command(tmp_path, "--json")
    found = json.loads(done.stdout)
    assert (found["rows"], found["trend"], found["findings"]) == (2000, "rising", [])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "matplotlib", "IPython", "pandas"}


def test_the_command_reports_a_mistake_without_a_traceback(tmp_path):
    done = command(tmp_path / "missing.json")
    assert done.returncode and "no file or folder" in done.stderr and "Traceback" not in done.stderr
