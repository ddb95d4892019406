"""What is settled before a job costs anything. test_jobs_run.py has jobs that really train."""

import io
import json
import os
import shutil
import sys
import zipfile
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from kit.cli import main
from kit.config import configure
from kit.hub import bundle
from kit.hub.auth import sign_in
from kit.hub.jobs import archive, cost, dependencies, pickling, rehearsal
from kit.hub.jobs.dependencies import Dependencies
from kit.hub.jobs.plan import plan
from kit.notebook.example import example_pictures
from kit.rewards.source import load_reward
from kit.types import KitError

MODEL = "tester/model-0.5B"
KEY = "a-key-of-the-judge"


@pytest.fixture(autouse=True)
def account(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    hub.execute = False
    account = sign_in("test")
    account.api.create_repo(MODEL)
    return account


@pytest.fixture
def unrehearsed(monkeypatch):
    """Spare a process where the rehearsal isn't what is tested."""
    monkeypatch.setattr(rehearsal, "_run", lambda *_: rehearsal.outline(kit.load_task("guess")))


def cell(source, **names):
    """Define things as a notebook's cell does."""
    namespace = {"__name__": "__main__", "kit": kit, **names}
    exec(source, namespace)
    return namespace


def launch(**options):
    return kit.launch("guess", "run", **{"model": MODEL, "yes": True, **options})


def command(monkeypatch, capsys, *words):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["kit", "job", *words])
    with pytest.raises(SystemExit) as exit:
        main()
    assert not exit.value.code
    return capsys.readouterr().out


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_dry_run_shows_the_cost_first_and_writes_nothing(hub, capsys, unrehearsed):
    hub.requests.clear()
    assert launch(yes=False, hours=2) is None
    assert capsys.readouterr().out.startswith("At most:  $1.80: $0.90 an hour (the Hub's price")
    assert {request.method for request in hub.requests} == {"GET"}
    with pytest.raises(KitError, match="Only yes=True"):
        launch(yes="no")


def test_a_dry_run_needs_no_token_or_connection_but_a_launch_does(hub, capsys, unrehearsed):
    hub.sign_out()
    hub.requests.clear()
    kit.launch("guess", "run")
    assert "list price" in capsys.readouterr().out
    assert not hub.requests
    with pytest.raises(KitError, match="token is needed"):
        launch()


def test_a_launch_is_the_full_schedule_on_a_gpu_with_the_token_only_a_secret(hub, unrehearsed):
    launch()
    spec = dict(hub.jobs[0].spec)
    assert spec.pop("secrets") == {"HF_TOKEN": hub.token}
    files = unzipped(hub.files("tester/run")[archive.NAME])
    assert hub.token not in json.dumps(spec)
    assert not any(hub.token.encode() in data for data in files.values())
    assert hub.repo("tester/run").private
    assert spec["flavor"] == "l4x1"
    assert spec["timeoutSeconds"] > 1800
    assert set(bundle.requirements()) - set(spec["command"]) <= {"cloudpickle>=3.0"}  # made exact
    sent = json.loads(files["job.json"])["config"]
    assert configure(**sent) == configure(schedule="full", mirror="tester/run")


def test_a_repeated_launch_pays_once_and_another_may_not_share_the_repo(hub, unrehearsed):
    launch()
    assert launch().status().stage == "SCHEDULING"
    with pytest.raises(KitError, match="still writing"):
        launch(steps=7)
    assert len(hub.jobs) == 1
    kit.Job("run").cancel()
    launch(steps=7)
    assert [job.stage for job in hub.jobs] == ["CANCELED", "SCHEDULING"]
    assert kit.Job("tester/run").status().id == hub.jobs[1].id


def test_a_launch_whose_answer_is_lost_is_not_sent_twice(hub, unrehearsed):
    hub.fail(504, "POST /api/jobs/", after=True)
    with pytest.raises(KitError, match="504"):
        launch()
    launch()
    assert len(hub.jobs) == 1


@pytest.mark.parametrize("task", ["guess", "layout"])
def test_the_same_launch_resumes_a_run_of_an_older_release(hub, account, unrehearsed, task):
    config = vars(configure(schedule="full"))
    info = {"format": 2, "config": config, "model": {"name": MODEL}, "task": {"name": task}}
    account.api.create_repo("run", private=True)
    for name, value in {"run.json": info, "checkpoints/step-000020/complete.json": {}}.items():
        data = json.dumps(value).encode()
        account.api.upload_file(path_or_fileobj=data, path_in_repo=name, repo_id="tester/run")
    with pytest.raises(KitError, match=r"differently: exploration was '\w+' and is now '\w+'\."):
        launch(exploration="on" if task == "guess" else "off")
    launch()
    job = json.loads(unzipped(hub.files("tester/run")[archive.NAME])["job.json"])
    assert "exploration" not in job["config"]


def test_a_resumed_run_keeps_the_settings_that_are_not_given_again(hub, account, unrehearsed):
    config = vars(configure(schedule="full", groups=3, warm_start_steps=11))
    info = {"format": 3, "config": config, "model": {"name": MODEL}, "task": {"name": "guess"}}
    account.api.create_repo("run", private=True)
    for name, value in {"run.json": info, "checkpoints/step-000020/complete.json": {}}.items():
        data = json.dumps(value).encode()
        account.api.upload_file(path_or_fileobj=data, path_in_repo=name, repo_id="tester/run")
    with pytest.raises(KitError, match="groups was 3 and is now 5"):
        launch(groups=5)
    launch(steps=300)
    sent = json.loads(unzipped(hub.files("tester/run")[archive.NAME])["job.json"])["config"]
    assert sent["steps"] == 300 and not {"groups", "warm_start_steps"} & sent.keys()


def test_the_time_out_allows_for_the_groups_that_exploration_retries():
    on, off = (
        cost.minutes_for(configure(exploration=rule), kit.Task(), 500, "a/b-1B", cost.LISTED[1])
        for rule in ("on", "off")
    )
    assert on > off


def test_a_mirrored_run_with_teachers_or_another_model_is_named_before_launch(
    hub, account, unrehearsed
):
    info = {"format": 1, "model": {"name": MODEL}, "teachers": [{"source": "runs/small"}]}
    account.api.create_repo("run", private=True)
    for name, value in {"run.json": info, "checkpoints/step-000020/complete.json": {}}.items():
        data = json.dumps(value).encode()
        account.api.upload_file(path_or_fileobj=data, path_in_repo=name, repo_id="tester/run")
    with pytest.raises(KitError, match=r"has teachers \(runs/small\).*go on without them"):
        launch()
    account.api.create_repo("other")
    with pytest.raises(KitError, match="can't continue on tester/other"):
        launch(model="tester/other", on_change="continue")
    assert not hub.jobs
    launch(on_change="continue")
    assert len(hub.jobs) == 1


def test_no_credit_no_job_and_no_run_are_each_explained(hub, unrehearsed):
    hub.credit = False
    with pytest.raises(KitError, match=r"402.*Add credit"):
        launch()
    hub.fail(403, "POST /api/jobs/")
    with pytest.raises(KitError, match=r"403.*credit at https"):
        launch()
    with pytest.raises(KitError, match="launched no job"):
        kit.Job("run").logs()
    with pytest.raises(KitError, match="no run yet"):
        kit.Job("run").pull()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"flavor": "t5-huge"}, "no flavor.*t4-small"),
        ({"model": "tester/absent"}, "give a job the model"),
        ({"model": "."}, "model folder"),
        ({"model": object()}, "loaded model"),
        ({"hours": -1}, "`hours`.*greater than 0"),
        ({"stepz": 3}, "Did you mean `steps`"),
        ({"mirror_private": False}, "in private"),
        ({"backend": "vllm"}, "`backend`.*unsloth"),
        ({"precision": "int3"}, "precision"),
        ({"lora_rank": 0}, "lora_rank"),
        ({"on_change": "yes"}, "`on_change`.*restart"),
        ({"files": ["absent.txt"]}, "no file"),
        ({"files": "a.txt"}, "`files`.*list"),
        ({"packages": ["--index-url=x"]}, "isn't a package"),
        ({"secrets": {"A B": "12345678"}}, "Name each secret"),
        ({"report_to": "wandb"}, "WANDB_API_KEY"),
        ({"rewards": []}, "no rewards"),
        ({"teachers": [7]}, "A teacher is a run"),
        ({"server": "http://localhost:8000"}, "starts a server of its own"),
        ({"server": True}, "flavor with several"),
        ({"shard": True, "load_in_4bit": True}, "can't be sharded"),
    ],
)
def test_a_wrong_option_is_refused_before_launch(hub, unrehearsed, options, cause):
    with pytest.raises(KitError, match=cause):
        launch(**options)
    assert not hub.jobs


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        ("__import__('threading').Lock()", "lock.*stay on this machine"),
        ("'http://127.0.0.1:8000/v1'", "server at 127.0.0.1"),
        ("kit.rewards.Judge('?', 'm', url='http://localhost:1/v1')", "server at localhost"),
        (f"{{'api_key': {KEY!r}}}", "holds a key.*secrets="),
        ("'sk-' + 'a1' * 20", "looks like an API key"),
        ("type('Model', (), {'state_dict': 0})()", "loaded model"),
        ("__import__('os').path.abspath('words.txt')", "words.txt.*files="),
        ("lambda: open('words.txt')", "words.txt.*files="),
    ],
)
def test_what_cannot_travel_is_named_before_launch(hub, tmp_path, held, cause):
    (tmp_path / "words.txt").write_text("one")
    reward = cell(f"held = {held}\ndef mine(completion):\n    return float(bool(held))")["mine"]
    with pytest.raises(KitError, match=f"The reward `mine` can't be sent.*{cause}") as refusal:
        launch(rewards=[reward])
    assert KEY not in str(refusal.value)
    assert not hub.jobs


def test_a_file_with_the_token_or_too_large_is_refused(hub, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text(f"token: {hub.token}")
    with pytest.raises(KitError, match=r"notes.txt would be uploaded with the secret HF_TOKEN"):
        launch(files=["notes.txt"])
    monkeypatch.setattr(dependencies, "MOST_BYTES", 10)
    with pytest.raises(KitError, match="Hub dataset"):
        launch(files=["notes.txt"])


def test_secrets_in_a_reward_travel_apart_and_are_put_back(hub, monkeypatch):
    source = f"def mine(completion):\n    return ['Bearer {KEY}', token]"
    secrets = {"JUDGE": KEY, "HF_TOKEN": hub.token}
    data = pickling.dumps(cell(source, token=hub.token)["mine"], "It", Dependencies([]), secrets)
    assert KEY.encode() not in data
    assert hub.token.encode() not in data
    monkeypatch.setenv("JUDGE", "the job's")
    assert pickling.loads(data)("") == ["Bearer the job's", hub.token]


def test_a_task_and_rewards_from_cells_and_files_travel_with_what_they_use(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "words.txt").write_text("one")
    (tmp_path / "lib" / "job_neighbour.py").write_text("import dateutil\nPAY = 2")
    (tmp_path / "lib" / "mine.py").write_text(
        "from pathlib import Path\nimport job_neighbour\n"
        "def known(completion):\n"
        "    words = Path(__file__).with_name('words.txt').read_text()\n"
        "    return job_neighbour.PAY * (completion in words)"
    )
    defined = cell(
        "import dataclasses\n"
        "@dataclasses.dataclass\n"
        "class Echo:\n"
        "    word: str\n"
        "    def prompt(self): return f'Say {self.word}'\n"
        "    def step(self, reply): return kit.Step(float(reply == self.word), True)\n"
        "class Echoes(kit.Task):\n"
        "    def start(self, problem): return Echo(str(problem.seed))\n"
        "def late(completion):\n"
        "    import idna.core, os\n"
        "    return len(os.environ['JUDGE'])\n"
    )
    options = {"rewards": [defined["late"], load_reward("lib/mine.py:known")]}
    options["secrets"] = {"JUDGE": KEY}
    with pytest.raises(KitError, match=r"(?s)rehearsal.*lib/words.txt.*files="):
        plan(defined["Echoes"](), "run", None, **options)
    planned = plan(defined["Echoes"](), "run", None, files=["lib/words.txt"], **options)
    assert planned.files == ["job_neighbour.py", "lib/mine.py", "lib/words.txt"]
    pinned = {need.partition("==")[0] for need in planned.requirements if "==" in need}
    assert {"python-dateutil", "idna", "cloudpickle"} <= pinned


def test_a_data_file_from_anywhere_travels_unless_it_changed_since_loading(tmp_path_factory):
    file = tmp_path_factory.mktemp("elsewhere") / "my sums.csv"
    file.write_text("q;a\n" + "".join(f"{n} + 1?;{n + 1}\n" for n in range(30)))
    task = kit.load_task(file, prompt="q", answer="a")
    task.system = "Be brief."
    assert unzipped(plan(task, "run", None).archive)["work/my sums.csv"] == file.read_bytes()
    file.write_text(file.read_text() + "one more?;yes\n")
    with pytest.raises(KitError, match="would differ from this one in its data"):
        plan(task, "run", None)


def test_an_environment_from_a_file_travels_after_it_has_trained_here(tmp_path):
    (tmp_path / "echoes.py").write_text(
        "import kit\n"
        "class Echo:\n"
        "    def prompt(self): return 'Say a'\n"
        "    def step(self, reply): return kit.Step(float(reply == 'a'), True)\n"
        "class Echoes(kit.Task):\n"
        "    def start(self, problem): return Echo()\n"
    )
    task = kit.load_task("echoes.py:Echoes")
    task.exploration = 0.25
    planned = plan(task, "run", None)
    assert pickling.loads(unzipped(planned.archive)["task.pkl"])[2] == {"exploration": 0.25}


def test_a_mixture_brings_the_packages_of_its_parts(monkeypatch):
    monkeypatch.setitem(archive._EXTRAS, "kit.tasks.lookup", "yaml")
    task = kit.load_task({name: kit.load_task(name) for name in ("guess", "lookup")})
    needed = Dependencies([])
    archive.pack({}, task, None, None, needed, {})
    assert "pyyaml" in needed.packages


def test_a_teachers_folder_is_sent_unless_its_model_is_only_here(
    hub, unrehearsed, trained_run, tmp_path
):
    (folder := tmp_path / "small").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": MODEL}))
    launch(teachers=[folder, kit.Teacher(MODEL, weight=0.5)])
    sent = unzipped(hub.files("tester/run")[archive.NAME])
    first, second = json.loads(sent["job.json"])["teachers"]
    assert f"work/{first}/adapter_config.json" in sent
    assert kit.Teacher(**second) == kit.Teacher(MODEL, weight=0.5)
    with pytest.raises(KitError, match=r"model folder .* can't be sent"):
        launch(teachers=[trained_run])


def test_several_gpus_go_through_accelerate(hub, unrehearsed):
    from accelerate.commands.launch import launch_command_parser

    launch(flavor="l4x4")
    module, command = "accelerate.commands.launch", hub.jobs[0].spec["command"]
    asked = launch_command_parser().parse_args([*command[command.index(module) + 1 :], "home"])
    assert (asked.multi_gpu, asked.num_processes, asked.module) == (True, 4, True)
    assert (asked.training_script, asked.training_script_args) == ("kit.cli.worker", ["home"])
    assert module not in archive.start_arguments(b"", "run", "commit", gpus=1, server=False)


def test_a_job_runs_no_archive_but_the_one_that_was_launched(hub, unrehearsed):
    launch()
    (job,) = hub.jobs
    job.spec["command"][-3] = "0" * 64
    hub.run(job)
    assert job.ended.wait(120)
    assert "isn't the one that was launched" in job.log
    assert "ERROR" in repr(kit.Job("run").status())
    assert not os.listdir(job.folder / "work")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 5000), st.integers(2, 64), st.integers(1, 2000), st.sampled_from(cost.LISTED))
def test_more_work_never_gets_less_time_and_the_cost_is_never_understated(steps, size, new, flavor):
    config, task = configure(steps=steps, group_size=size, max_new_tokens=new), kit.Task()
    minutes = cost.minutes_for(config, task, 500, "a/b-135M", flavor)
    assert (
        cost.minutes_for(replace(config, steps=steps + 300), task, 500, "a/b-135M", flavor)
        > minutes
    )
    assert cost.minutes_for(config, task, 500, "a/b-7B-bnb-4bit", flavor) >= minutes >= 20
    assert (
        0
        <= cost.most_it_costs(flavor, minutes) - flavor.dollars_per_hour * minutes / 60 + 1e-6
        < 0.011
    )


def test_the_command_line_launches_only_with_yes(hub, monkeypatch, capsys, unrehearsed):
    words = ["launch", "--task", "guess", "--model", MODEL, "--steps", "9", "--hours", "1"]
    for more in ([], ["--yes", "--dry-run"]):
        shown = json.loads(command(monkeypatch, capsys, *words, *more, "--json"))
        assert (shown["dry_run"], shown["max_cost"], hub.jobs) == (True, 0.9, [])
    assert (shown["config"]["schedule"], shown["config"]["steps"]) == ("full", 9)
    assert "Launched" in command(monkeypatch, capsys, *words, "--yes")
    assert hub.jobs[0].spec["timeoutSeconds"] == 3600
    command(monkeypatch, capsys, "cancel", shown["repo"])
    status = json.loads(command(monkeypatch, capsys, "status", "grpo-kit-guess", "--json"))
    assert status["stage"] == "CANCELED"


def test_a_job_on_a_table_plans_itself_within_its_time_out(hub, tmp_path):
    (path := tmp_path / "sums.csv").write_text(
        "q,a\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(30))
    )
    kit.launch(str(path), "run", model=MODEL, hours=2, yes=True)
    job = json.loads(unzipped(hub.files("tester/run")[archive.NAME])["job.json"])
    assert (job["config"]["schedule"], job["config"]["minutes"]) == ("auto", 66.7)
    assert "warm_start_steps" not in job["config"] and job["gpus"] == 1


def test_a_job_that_finds_no_gpu_stops_at_once(tmp_path, monkeypatch):
    from kit.cli import worker

    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    (tmp_path / "job.json").write_text('{"gpus": 1}')
    with pytest.raises(KitError, match="pays for 1 GPU"):
        worker.train(tmp_path)


def test_a_job_on_pictures_takes_them_along_and_a_model_that_sees(tmp_path):
    planned = plan(example_pictures(), "tester/run", None)
    shutil.rmtree("shapes")
    sent = pickling.loads(unzipped(planned.archive)["task.pkl"])
    assert "SmolVLM" in planned.model and sent.rows[0]["image"].open().size == (224, 224)
