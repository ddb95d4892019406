"""Export the trained model, and prove that the export is the model that was trained."""

from __future__ import annotations

import errno
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kit.display import waiting
from kit.publishing.facts import Facts
from kit.runs.checkpoints import STATE, damage, listing
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.runs.stages import result_is_current
from kit.secrets import has_secret
from kit.types import KitError

_ROUNDING = 1e-4


class NothingLearned(KitError):
    """The run's result is still the base model."""


@dataclass(frozen=True)
class Check:
    """How far the export's log-probabilities of the probe lie from others', as a mean per token.

    The probe is one reply, which the end of training scores with the policy and with its base.
    """

    from_policy: float
    from_base: float


def export(run: Run, facts: Facts, scratch: Path, merged: bool) -> tuple[dict[str, Path], Check]:
    """Return the checked files of the adapter, or of the merged model. They lie in `scratch`."""
    probe = read_json(run.path / "adapter" / "probe.json")
    if not probe:
        raise KitError(f"{run.path} has no trained adapter yet. Finish training, then publish.")
    if not (damage(run.path / "adapter") or result_is_current(run.path)):
        raise KitError(
            f"{run.path} has trained on since its adapter was saved, so the run's figures aren't "
            "that adapter's. Finish training, then publish."
        )
    adapter, whole = scratch / "adapter", scratch / "merged"
    adapter.mkdir()
    saved = listing(run.path / "adapter") or ()  # any other file there is the user's own
    for path in (run.path / "adapter").iterdir():
        if path.name in saved and path.name not in ("README.md", STATE):
            shutil.copyfile(path, adapter / path.name)
    # The path of a local base model is private.
    config = read_json(adapter / "adapter_config.json") or {}
    config["base_model_name_or_path"] = facts.model
    (adapter / "adapter_config.json").write_text(json.dumps(config, indent=1))
    base = run.record.model.name
    check = verify(probe, _reload(base, str(adapter), str(whole) if merged else ""))
    (adapter / "probe.json").unlink()
    if merged and "stop" in probe:  # a template may end a turn with a token that no config lists
        path = whole / "generation_config.json"
        path.write_text(
            json.dumps((read_json(path) or {}) | {"eos_token_id": probe["stop"]}, indent=1)
        )
    files = {path.name: path for path in (whole if merged else adapter).iterdir() if path.is_file()}
    for name, path in files.items():
        if name.endswith("config.json") and has_secret(path.read_text("utf-8")):
            raise KitError(f"The model's {name} holds what looks like a token. Remove it.")
    return files, check


def verify(probe: Mapping[str, Sequence[float]], reloaded: Mapping[str, Sequence[float]]) -> Check:
    """Accept an export that answers as the trained policy does, and not as the base."""
    check = Check(
        _distance(reloaded["export"], probe["policy"]),
        _distance(reloaded["export"], reloaded["base"]),
    )
    learned = _distance(probe["policy"], probe["base"])
    if learned < _ROUNDING:
        raise NothingLearned(
            "The trained policy answers just as the base model does, so there is nothing to "
            "export. kit.doctor(run) may say why it learned nothing."
        )
    # Training in half precision or 4 bits shifts the base too, which shows how much to allow.
    shift = _distance(reloaded["base"], probe["base"])
    allowed = 3 * shift + 0.1 * learned if shift > _ROUNDING else 20 * _ROUNDING
    if not check.from_policy <= min(allowed, check.from_base / 2):
        raise KitError(
            "The export doesn't answer as the trained policy does, so nothing was published. Its "
            f"log-probabilities lie {check.from_policy:.2g} from the policy's and "
            f"{check.from_base:.2g} from the base model's. The adapter or the base may have "
            "changed since training; after 4-bit training, the update may be too small to tell."
        )
    return check


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(float(a) - float(b)) for a, b in zip(first, second, strict=True))


def _reload(*arguments: str) -> dict[str, list[float]]:
    with waiting("Checking the export with plain transformers and PEFT", seconds=40):
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("reload.py"), *arguments],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        if os.strerror(errno.ENOSPC) in done.stderr:
            raise OSError(errno.ENOSPC, last)
        cause = "It was killed, most likely for lack of memory." if done.returncode < 0 else last
        raise KitError(f"The export can't be reloaded, so nothing was published. {cause}")
    return dict(json.loads(done.stdout.splitlines()[-1]))
