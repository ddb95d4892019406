import json
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient

import kit
from kit import plots
from kit.diagnosis.history import history
from tests.diagnosis.simulated import broken, healthy


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def test_only_panels_with_data_are_drawn():
    assert titles(kit.plot([{"step": 1, "reward": 0.5}])) == ["Reward"]
    assert titles(kit.plot([{"step": 1, "loss": 0.5}])) == ["Supervised loss"]
    every = titles(kit.plot(broken(healthy(40), 30, 40, {"level": 1, "kl": "nan"})))
    assert len(every) == 11 and {"Reward ± std", "Curriculum level", "KL"} <= set(every)


def test_each_panel_can_be_drawn_by_itself():
    pictures = plots.panel_pictures(history([{"reward": 0.5, "kl": 0.1}]), dpi=30)
    assert list(pictures) == ["Reward", "KL"] and len(set(pictures.values())) == 2


def test_each_component_fills_a_panel_of_its_own_however_large_the_others_are():
    sizes = {"correct": 1.0, "cost": -0.001, "length": 300.0}
    rows = [
        {"reward": 0.5} | {f"rewards/{name}/mean": step * size for name, size in sizes.items()}
        for step in (1, 2)
    ]
    figure = kit.plot(rows)
    assert titles(figure)[1:] == [f"Reward: {name}" for name in sizes]
    for axes, size in zip(figure.axes[1:], sizes.values(), strict=True):
        low, high = axes.get_ylim()
        assert abs(size) < high - low < 1.2 * abs(size)


def test_runs_are_overlaid_and_saved_with_their_names_as_text(tmp_path):
    for name, reward in (("a", 1.0), (r"$\b<x>$", 2.0)):
        (tmp_path / name).mkdir()
        rows = [json.dumps({"step": step, "reward": reward}) for step in (1, 2, 3)]
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(rows))
    runs = kit.Run(tmp_path / "a"), tmp_path / r"$\b<x>$"
    figure = kit.plot(*runs, save=tmp_path / "new" / "both.svg")
    assert [list(line.get_ydata()) for line in figure.axes[0].lines[:2]] == [[1] * 3, [2] * 3]
    assert len(figure.legends[0].texts) == 2
    assert ElementTree.parse(tmp_path / "new" / "both.svg").getroot().tag.endswith("svg")
    kit.plot(*runs, save=tmp_path / "both.PNG")
    assert (tmp_path / "both.PNG").read_bytes().startswith(b"\x89PNG")


def test_compared_runs_show_their_warm_starts_on_steps_of_their_own():
    def taught(loss, steps):
        return [{"stage": "sft", "step": n, "loss": loss} for n in range(1, steps + 1)]

    rewarded = taught(2.0, 7) + [{"stage": "grpo", "step": n, "reward": 0.5} for n in (1, 2)]
    figure = kit.plot(taught(1.0, 5), rewarded)
    assert titles(figure) == ["Reward", "Supervised loss"]
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [[1] * 5, [2] * 7]
    assert [round(axes.get_xlim()[1]) for axes in figure.axes] == [2, 7]
    assert titles(kit.plot(rewarded)) == ["Reward"]


def test_mistakes_name_their_cause(tmp_path):
    with pytest.raises(kit.KitError, match="PNG or SVG"):
        kit.plot(healthy(5), save="plot.gif")
    (tmp_path / "file").touch()
    with pytest.raises(kit.KitError, match="can't be written"):
        kit.plot([{"reward": 1}], save=tmp_path / "file" / "plot.png")
    with pytest.raises(kit.KitError, match="Train first"):
        kit.plot(kit.Run(tmp_path))
    with pytest.raises(kit.KitError, match="nothing to plot"):
        kit.plot([{"reward": "nan"}])


def test_a_notebook_shows_one_picture_wherever_the_call_stands(pytestconfig):
    call = "kit.plot([{'reward': 1}])"
    cells = [f"import kit\n{call}", f"%matplotlib inline\n{call}", f"{call}\ndone = True"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": pytestconfig.rootpath}}).execute()
    for cell in notebook.cells:
        assert ["image/png" in output.get("data", {}) for output in cell.outputs] == [True]
