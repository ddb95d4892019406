"""Rehearse Colab's install: its Python and libraries, then a notebook's own Run all.

    python tests/scripts/rehearse_colab.py --python python3.13 --base /tmp/colab-base

The first run downloads about 3 GB into --base, which later runs reuse. Each run works in a
hard-linked copy, so the base stays as Colab is before the set-up cell.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

# Colab's image of August 2026. The last three lines follow its published list of February 2026
# (googlecolab/backend-info), with the first numpy that supports Python 3.13.
PREINSTALLED = """
torch==2.11.* torchvision==0.26.* torchao==0.10.* transformers==5.15.* peft==0.20.*
datasets==4.0.* pyarrow==18.* ipywidgets==7.7.1 gradio==6.24.* huggingface_hub==1.27.*
numpy==2.1.* pandas==2.2.* scipy==1.16.* matplotlib==3.10.0 pillow==11.3.* ipython==7.34.0
ipykernel==6.17.1 psutil==5.9.5 rich==13.9.4 protobuf==5.29.* fsspec==2025.3.0 setuptools==75.2.0
accelerate sentencepiece certifi<2026.9
"""
MUST_STAY = ("torch", "torchvision", "triton", "numpy", "pandas", "ipywidgets", "matplotlib")
# Stands for what Colab's kernel has imported before the first cell.
BEFORE = """
import importlib.metadata as _m, sys as _s
import matplotlib.pyplot, numpy, PIL.Image, psutil, ipywidgets, requests
_owners = _m.packages_distributions()
_loaded = {d: _m.version(d) for name in list(_s.modules) for d in _owners.get(name, [])}
"""
NO_RESTART = """
_stale = {d: (v, _m.version(d)) for d, v in _loaded.items() if _m.version(d) != v}
_stale.pop("certifi", None)  # Unsloth needs a newer one, and it is only a list of certificates.
assert not _stale, f"Replaced while loaded, which needs a restart: {_stale}"
"""


def versions(python):
    listed = subprocess.check_output([python, "-I", "-m", "pip", "list", "--format=json"])
    return {package["name"].lower(): package["version"] for package in json.loads(listed)}


def colab_like(interpreter, base, copy):
    if not (base / "bin/python").exists():
        subprocess.run([interpreter, "-m", "venv", base], check=True)
    pip = [base / "bin/python", "-I", "-m", "pip", "install", "-q", "--no-compile"]
    subprocess.run([*pip, *PREINSTALLED.split()], check=True)
    # pip replaces files and never edits them, so links are as safe as copies.
    shutil.copytree(base, copy, symlinks=True, copy_function=os.link)
    return copy / "bin/python"


def prepared(path, fields):
    notebook = nbformat.read(path, as_version=4)
    unused = set(fields)
    for cell in notebook.cells:
        for name, value in fields.items():
            line = rf"(?m)^{name} = .*?(?=\s+#\s?@param)"
            cell.source, count = re.subn(line, f"{name} = {value!r}", cell.source)
            unused -= {name} if count else set()
    if unused:
        sys.exit(f"{path.name} has no form field {', '.join(sorted(unused))}.")
    return notebook


def run_all(notebook, python, folder, env):
    spec = folder.parent / "kernels/colab/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Colab"}))
    specs = KernelSpecManager(kernel_dirs=[str(spec.parents[1])])
    manager = AsyncKernelManager(kernel_name="colab", kernel_spec_manager=specs)
    started = {}

    def report(cell, cell_index, **_):
        print(f"  {time.monotonic() - started[cell_index]:6.1f} s  {cell.id}", flush=True)

    NotebookClient(
        notebook,
        km=manager,
        timeout=1800,
        on_cell_execute=lambda cell, cell_index: started.update({cell_index: time.monotonic()}),
        on_cell_executed=report,
    ).execute(cwd=str(folder), env=env, cleanup_kc=True)


def main():
    from kit.publishing.notebooks import standalone
    from tests.conftest import QUICK
    from tests.tiny import build

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="python3.13", help="a Python 3.13 interpreter")
    parser.add_argument("--base", type=Path, default=Path(tempfile.gettempdir(), "colab-base"))
    parser.add_argument("--save", type=Path, help="where to keep the executed notebook")
    options = parser.parse_args()

    options.base.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.base.parent) as name:
        scratch = Path(name).resolve()
        python = colab_like(options.python, options.base, scratch / "env")
        before = versions(python)
        subprocess.run([python, "--version"], check=True)
        build(scratch / "model")
        fields = {"MODEL": str(scratch / "model"), "SETTINGS": QUICK}
        notebook = prepared(standalone(scratch / "upload")[0], fields)
        second = [cell.id for cell in notebook.cells].index("setup") + 1
        notebook.cells.insert(second, nbformat.v4.new_code_cell(NO_RESTART, id="no-restart"))
        notebook.cells.insert(0, nbformat.v4.new_code_cell(BEFORE, id="colab-start"))
        env = {**os.environ, "COLAB_RELEASE_TAG": "rehearsal", "PYTHONPATH": ""}
        (scratch / "content").mkdir()
        try:
            run_all(notebook, python, scratch / "content", env)
        finally:
            if options.save:
                nbformat.write(notebook, options.save)
        after = versions(python)
        built = list((scratch / "content").glob("**/space/index.html"))

    for package, version in after.items():
        if before.get(package) != version:
            print(f"  {package}: {before.get(package, 'absent')} -> {version}")
    if moved := [package for package in MUST_STAY if before[package] != after.get(package)]:
        sys.exit(f"The set-up cell replaced {', '.join(moved)}.")
    if not built:
        sys.exit("Run all built no Space.")
    print(f"Run all finished in one kernel, and torch is still {after['torch']}.")


if __name__ == "__main__":
    main()
