"""Write the layout gym as an OpenEnv package, to be hosted elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from kit.types import KitError

MANIFEST = """\
spec_version: 1
name: layout
version: 0.1.0
type: space
runtime: fastapi
app: server.app:app
port: 8000
validation:
  reward: {range: [-2.0, 2.0], oracle_tolerance: 0.0, floor_margin: 0.1}
  resources: {cpu: 1.0, memory_mb: 1024, disk_mb: 2048, episode_timeout_s: 60.0}
  capabilities: {verifier: {kind: reward_channel}}
  types: {tags: [layout]}
"""

APP = """\
from kit.tasks.layout.task import LayoutTask
from kit.tasks.openenv.server import create_app

app = create_app(LayoutTask())
"""

DOCKERFILE = """\
FROM python:3.12-slim
WORKDIR /app
COPY . .
# The gym needs none of the training stack.
RUN pip install --no-cache-dir "openenv==0.10.*" && pip install --no-deps {wheel}
EXPOSE 8000
CMD ["uvicorn", "server.app:app", "--host", "0.0.0.0", "--port", "8000"]
"""

README = """\
---
title: Layout gym
sdk: docker
app_port: 8000
tags: [openenv]
---

The layout gym of grpo-kit, as an OpenEnv server. Reset with `seed`, and optionally `split` and
`level`. Read the observation's `prompt`, and step with `{"reply": "anchor cta lower_right"}`.
"""


def export(folder: Path, pack: Callable[[Path], Path]) -> None:
    """Fill a new or empty folder. `pack` writes the kit's wheel into it."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise KitError(f"{folder} isn't empty. Remove it, or choose another folder.")
        (folder / "server").mkdir(parents=True)
        files = {
            "openenv.yaml": MANIFEST,
            "server/app.py": APP,
            "Dockerfile": DOCKERFILE.format(wheel=pack(folder).name),
            "README.md": README,
        }
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise KitError(f"Can't write {folder}: {error.strerror}. Choose another folder.") from None
