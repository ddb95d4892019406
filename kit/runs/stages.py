"""Where a run keeps the weights of each stage."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from kit.runs import checkpoints
from kit.runs.files import spare_of
from kit.types import KitError

STAGES = ("base", "sft", "grpo")
BEFORE_GRPO = ("base", "warm start", "sft")  # the first and last are evaluations


def base_folder(run: Path) -> Path:
    """Where a run that starts from the user's own adapter keeps a copy of it."""
    return run / "checkpoints" / "base"


def warm_start_folder(run: Path) -> Path:
    return run / "checkpoints" / "sft"


def _first_whole(folders: Iterable[Path]) -> Path | None:
    return next((folder for folder in folders if checkpoints.damage(folder) is None), None)


def _result(run: Path) -> Path | None:
    """Return GRPO's result. Until there is one, adapter/ has the warm start's."""
    folder = _first_whole([run / "adapter", spare_of(run / "adapter")])
    return folder if folder and checkpoints.state_of(folder).get("stage") != "sft" else None


def _newest_checkpoint(run: Path, after: int = 0) -> Path | None:
    later = [folder for folder in checkpoints.completed(run) if checkpoints.step_of(folder) > after]
    return _first_whole(reversed(later))


def _result_step(run: Path, result: Path) -> int:
    """Return how far training had gone when the result was saved. It may hold an earlier step.

    A result from format 1 doesn't say. It was deleted when training went on, so it is up to date.
    """
    state = checkpoints.state_of(result)
    steps = [state["step"], *map(checkpoints.step_of, checkpoints.completed(run))]
    return int(state.get("last_step", max(steps)))


def _whole(run: Path, stage: str) -> Path | None:
    if stage == "sft":
        return _first_whole([warm_start_folder(run)])
    result = _result(run)
    return _newest_checkpoint(run, after=_result_step(run, result) if result else 0) or result


def result_is_current(run: Path) -> bool:
    """Whether adapter/ is whole, and training hasn't gone on since it was saved."""
    newest = _whole(run, "grpo") or _first_whole([run / "adapter"])
    return newest == run / "adapter"


def steps_taken(run: Path) -> int:
    """Return the last GRPO step that was saved."""
    steps = [checkpoints.step_of(folder) for folder in checkpoints.completed(run)]
    return max([*steps, _result_step(run, result) if (result := _result(run)) else 0])


def is_finished(run: Path, steps: int) -> bool:
    """Whether adapter/ is the result of at least this many GRPO steps."""
    return result_is_current(run) and _result_step(run, run / "adapter") >= steps


def protect_result(run: Path) -> None:
    """Before GRPO goes on, see that it builds on adapter/, and that later steps will outrank it."""
    if not (result := _result(run)):
        return
    files, state = checkpoints.read(result), checkpoints.state_of(result)
    if "last_step" not in state:
        state["last_step"] = _result_step(run, result)
        checkpoints.write(result, files | {checkpoints.STATE: json.dumps(state).encode()})
    if (step := state["step"]) and not _newest_checkpoint(run):
        print(f"No checkpoint is left, so training builds on {result}, which holds step {step}.")
        kept = {name: data for name, data in files.items() if name.startswith("adapter_")}
        kept[checkpoints.STATE] = json.dumps({"step": step, "scheduler_step": step}).encode()
        checkpoints.write(checkpoints.folder_of(run, step), kept)


def reached(run: Path, stage: str) -> bool:
    """Whether a stage has weights of its own. A skipped warm start has none."""
    folder = _whole(run, stage)
    state = checkpoints.state_of(folder) if folder else {}
    return bool(state.get("step") or state.get("last_step"))  # GRPO's best may be its step 0


def skipped_warm_start(run: Path) -> bool:
    return bool(_whole(run, "sft")) and not reached(run, "sft")


def warm_start_begun(run: Path) -> bool:
    """Whether a warm start has been saved, or GRPO has gone on without one."""
    return bool(checkpoints.completed(run, "sft") or reached(run, "sft") or steps_taken(run))


def warm_start_steps(run: Path) -> int:
    """Return the last step of the warm start that was saved."""
    finished = checkpoints.state_of(folder)["step"] if (folder := _whole(run, "sft")) else 0
    return int(max([finished, *map(checkpoints.step_of, checkpoints.completed(run, "sft"))]))


def to_do(run: Path, wanted: Collection[str]) -> list[str]:
    """Return the steps that come before GRPO can begin, less a warm start that is done."""
    if steps_taken(run):
        return []
    due = {*wanted, *["warm start"] * bool(checkpoints.completed(run, "sft"))}
    due -= {"warm start"} if _whole(run, "sft") else set()
    return [step for step in BEFORE_GRPO if step in due]


def latest(run: Path) -> str | None:
    """Return the last stage that has weights of its own."""
    return next((stage for stage in ("grpo", "sft") if reached(run, stage)), None)


def weights_of(run: Path, stage: str) -> Path:
    """Return the folder of the `sft` or `grpo` adapter."""
    if stage not in STAGES:
        raise KitError(f"There is no stage {stage!r}. The stages are {', '.join(STAGES)}.")
    if folder := _whole(run, stage):
        return folder
    call = "kit.warm_start" if stage == "sft" else "kit.grpo"
    raise KitError(f"{run} has no whole {stage} weights. Run {call} first.")


def identity(run: Path, stage: str) -> str | None:
    """Return a name that changes whenever a stage's weights do, or None if there are none."""
    if stage == "base":
        return "base"
    files = checkpoints.listing(folder) if (folder := _whole(run, stage)) else None
    return str(files[checkpoints.WEIGHTS]["sha256"]) if files else None
