"""`python -m kit layout`."""

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from kit.cli.options import Json
from kit.rollout import play
from kit.tasks.layout import reader
from kit.tasks.layout.env import LayoutEnv
from kit.tasks.layout.svg import draw
from kit.tasks.layout.task import LayoutTask
from kit.types import KitError, Policy, Sampling


def layout(
    file: Annotated[Path, typer.Argument(help="A JSON file of one page or a list of pages.")],
    as_json: Json = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Draw each page there, as SVG.")
    ] = None,
    improve: Annotated[
        str | None,
        typer.Option(metavar="greedy|RUN", help="Edit each page by search, or by a run's model."),
    ] = None,
) -> None:
    """Score and draw your own pages, and have a policy improve them."""
    found = reader.parse(file, file.name)
    pages = found if isinstance(found, list) else [found]
    task = LayoutTask()
    policy = None if improve is None else _policy(improve, task)
    rows = []
    for number, page in enumerate(pages, 1):
        env = LayoutEnv(page)
        stem = f"{number:03}-{re.sub(r'[^A-Za-z0-9]+', '-', page.name)}"
        row = {"id": page.name, **_scored(env, out, stem)}
        if policy:
            sampling = Sampling(task.max_new_tokens, temperature=0.0)
            (episode,) = play(policy, task, [task.problem_of(page)], sampling)
            edits = [t.reply.text.strip() for t in episode.turns if t.step.info["valid"]]
            for turn in episode.turns:
                env.step(turn.reply.text)
            row["improved"] = _scored(env, out, f"{stem}-improved") | {
                "edits": edits,
                "refused": len(episode.turns) - len(edits),
                "elements": reader.boxes_of(env.page),
            }
        rows.append(row)
        if not as_json:
            print(_described(row))
    if as_json:
        print(json.dumps(rows if isinstance(found, list) else rows[0], indent=2))
    else:
        print(f"Pictures are in {out}." if out else "Add --out FOLDER to draw the pages.")


def _policy(name: str, task: LayoutTask) -> Policy:
    if name == "greedy":
        return task.baselines()[name]
    if not (Path(name) / "run.json").is_file():
        raise KitError(f"{name} is not a run folder. Give --improve a trained run, or `greedy`.")
    from kit.restore import load_model

    with redirect_stdout(sys.stderr):
        return load_model(name)


def _scored(env: LayoutEnv, out: Path | None, stem: str) -> dict[str, Any]:
    """Return a page's scores, and draw it if there is a folder for that."""
    if out:
        try:
            out.mkdir(parents=True, exist_ok=True)
            (out / f"{stem}.svg").write_text(draw(env.page), encoding="utf-8")
        except OSError as error:
            raise KitError(f"Can't write in {out}: {error.strerror}. Change --out.") from None
    return {"quality": env.report.quality, "metrics": dict(env.report.metrics), "note": env.note}


def _described(row: dict[str, Any]) -> str:
    metrics = [f"{name:>16} {value:.2f}" for name, value in row["metrics"].items()]
    lines = [f"{row['id']}: quality {row['quality']:.2f}. Critic: {row['note']}"]
    lines += ["".join(metrics[start : start + 4]) for start in range(0, len(metrics), 4)]
    if after := row.get("improved"):
        refused = f" ({after['refused']} refused)" if after["refused"] else ""
        lines.append(f"  Edits{refused}: {'; '.join(after['edits']) or 'none'}")
        lines.append(f"  Then quality {after['quality']:.2f}. Critic: {after['note']}")
    return "\n".join(lines) + "\n"
