"""A Space's recipe trains on the run's own rewards and settings, or doesn't train at all."""

import json
from dataclasses import replace

import nbformat
import pytest
import safetensors.torch

import kit
from kit import api
from kit.publishing.facts import facts_of
from kit.publishing.recipe import recipe_of
from kit.runs.record import FORMAT
from kit.types import KitError
from tests.hub.scripted_run import layout_run, text_run
from tests.runs.editing import update

LIMIT = 5


def uneven(completion):
    return sum(completion.encode()) % LIMIT


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    settings = {"warm_start_steps": 1, "steps": 2, "groups": 1, "group_size": 4, "seed": 3}
    settings |= {"warmup_steps": 0, "eval_episodes": 1, "validate_every": 0, "guards": False}
    run = kit.Run(tmp_path_factory.mktemp("recipe") / "run", **settings)
    task = kit.load_task("layout", family="cover")
    task.max_new_tokens = 9
    rewards = [
        kit.Reward(task.rewards[0].function, weight=2),
        kit.Reward(kit.rewards.overlong(12, 4), weight=0.5),
        kit.Reward(uneven, name="invalid_cost"),  # the task has another reward of this name
    ]
    api.train(task, run, rewards=rewards, model=str(tiny_model), backend="transformers")
    return run


@pytest.fixture
def publish(run, tiny_model, tmp_path, monkeypatch):
    """Return the recipe in the Space's notebook, and stand where its model can be found."""
    monkeypatch.setattr("kit.plots.panel_pictures", lambda log: {})
    (tmp_path / tiny_model.name).symlink_to(tiny_model)
    monkeypatch.chdir(tmp_path)

    def publish(**options):
        folder = kit.publish(run, folder="site", **options).folder
        notebook = nbformat.reads((folder / "notebooks/reproduce.ipynb").read_text(), 4)
        nbformat.validate(notebook)
        assert [cell.id for cell in notebook.cells] == ["title", "packed-kit", "setup", "recipe"]
        assert notebook.cells[-1].source in (folder / "Blog.md").read_text()
        return notebook.cells[-1].source

    return publish


def test_the_recipe_trains_the_same_adapter(run, publish, tmp_path):
    exec(publish(reward_code=True), {})
    again = kit.Run(tmp_path / "runs/again")
    assert again.config == replace(run.config, schedule="smoke")
    assert [row.get("reward") for row in again.metrics()] == [
        row.get("reward") for row in run.metrics()
    ]
    warmed, first, second = (
        safetensors.torch.load_file(path / "adapter_model.safetensors")
        for path in (run.path / "checkpoints/sft", run.path / "adapter", again.path / "adapter")
    )
    assert all(first[name].allclose(second[name], atol=1e-6) for name in first)
    assert not all(first[name].allclose(warmed[name], atol=1e-6) for name in first)


def test_without_the_authors_code_it_stops_and_names_the_reward(publish, tmp_path, capsys):
    recipe = publish()
    assert "reward_code=True" in capsys.readouterr().out
    with pytest.raises(KitError, match="Fill in the reward `invalid_cost` at"):
        exec(recipe, {})
    texts = (path.read_text() for path in (tmp_path / "site").glob("*.[mhj]*"))
    assert "uneven" not in json.dumps([recipe, *texts])


def test_a_run_that_recorded_only_names_asks_the_reader_to_check_them(tmp_path):
    recipe = recipe_of(facts_of(kit.Run(layout_run(tmp_path / "old", problems=2))))
    with pytest.raises(KitError, match="only its rewards' names"):
        exec(recipe, {})
    assert "kit.Reward(own['gain'], name='gain')" in recipe


def test_the_recipe_adds_no_plan_and_no_warm_start_that_the_run_lacked(tmp_path):
    run = kit.Run(text_run(tmp_path / "run"))
    update(run, format=FORMAT, config={"schedule": "auto", "groups": 2})
    recipe = recipe_of(facts_of(run))
    assert "schedule='smoke',\n    groups=2,\n)" in recipe and "kit.warm_start" not in recipe


def test_a_built_in_task_with_tools_is_published_without_the_tools_file(tmp_path):
    run = kit.Run(text_run(tmp_path / "run"))
    source = {"source": "lookup", "options": {"tools": ["/home/me/mine.py:find"]}}
    update(run, task={"name": "lookup", "source": source, "tools": ["find"]})
    assert "kit.load_task('lookup', tools=['mine.py:find'])" in recipe_of(facts_of(run))
