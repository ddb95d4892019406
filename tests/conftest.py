import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most tests expect fp32, which is the default only on a CPU without AVX-512's bf16.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
os.environ["XDG_CONFIG_HOME"] = (_config := tempfile.TemporaryDirectory()).name

ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

QUICK = {
    "warm_start_steps": 30,
    "warm_start_batch": 2,
    "warm_start_learning_rate": 1e-2,
    "steps": 6,
    "groups": 2,
    "group_size": 8,
    "learning_rate": 3e-3,
    "warmup_steps": 0,
    "eval_episodes": 6,
    "validate_every": 3,
    "validation_episodes": 2,
    "save_every": 2,
}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each trainer runs a full garbage collection, which needn't walk all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return tiny.build(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def trained_run(tiny_model, tmp_path_factory):
    """A finished layout run. Copy it before changing it."""
    import kit
    from kit import api

    run = kit.Run(tmp_path_factory.mktemp("trained") / "layout", **QUICK)
    api.train(kit.load_task("layout"), run, model=str(tiny_model), backend="transformers")
    return run.path


@pytest.fixture
def run_notebook():
    """Run a notebook in a real kernel, with other values in its form fields."""
    import nbformat
    from nbclient import NotebookClient

    def run(name, cwd, **fields):
        path = (ROOT / "notebooks" / name).with_suffix(".ipynb")
        notebook = nbformat.read(path, as_version=4)
        for field, value in fields.items():
            shown = repr(str(value) if isinstance(value, Path) else value)
            line = re.compile(rf"^{field} = .*?(?=  # ?@param)", re.MULTILINE)
            cells = [cell for cell in notebook.cells if line.search(cell.source)]
            assert cells, f"{path.name} has no form field {field}"
            for cell in cells:
                cell.source = line.sub(lambda _, new=f"{field} = {shown}": new, cell.source)
        search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(cwd)}})
        return client.execute(env={**os.environ, "PATH": search})

    return run
