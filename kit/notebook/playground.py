"""Step through an episode beside some policies, or play it by hand."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets

from kit.notebook import lanes
from kit.notebook.html import render, widget_bundle
from kit.notebook.lanes import Lane
from kit.plots import in_notebook, publish
from kit.runs.folder import existing
from kit.tasks.layout.edits import VERBS, candidates
from kit.tasks.layout.page import Page
from kit.tasks.layout.reader import parse_pages, read_pages
from kit.tasks.layout.task import LayoutTask
from kit.types import KitError, Policy, Problem, Sampling, Task

_MOST_PROBLEMS = 100_000


def playground(
    task: Task | None = None,
    policy: Policy | Mapping[str, Policy] | None = None,
    run: str | os.PathLike[str] | None = None,
    *,
    pages: str | os.PathLike[str] | None = None,
) -> None:
    """Open the playground on a task's held-out problems (the layout gym's by default).

    With a model and its run, base, SFT and GRPO play side by side; with neither, the task's
    baselines do. `pages` is a JSON file of your own layouts to start on.
    """
    task = LayoutTask() if task is None else task
    if not isinstance(task, Task):
        raise KitError("The task comes first: kit.playground(task, policy, run).")
    if pages is not None and not isinstance(task, LayoutTask):
        raise KitError(f"`pages` is for the layout task, not for {task.name}. Leave it out.")
    if not in_notebook():
        raise KitError("The playground needs a notebook. In a terminal, try python -m kit layout.")
    sampling = Sampling(task.max_new_tokens) if run is None else existing(run).config.sampling(task)
    board = Playground(
        task,
        lanes.players(task, policy, run),
        replace(sampling, temperature=0),
        read_pages(os.fspath(pages)) if pages is not None else (),
    )
    bundle = widget_bundle(board.widget, "The playground. Run this cell to use it.")
    publish(bundle | {"text/html": board.cards.value})


class Playground:
    """The controls. `lanes[0]` is the user's."""

    def __init__(
        self,
        task: Task,
        players: Mapping[str, Policy],
        sampling: Sampling,
        pages: Sequence[Page] = (),
    ) -> None:
        self.task, self.players, self.sampling, self.pages = task, players, sampling, pages
        self.lanes: list[Lane] = []
        self._page: Page | None = None

        self.number = ipywidgets.BoundedIntText(
            1, min=1, max=self._count(), description="Problem", **_sized(135)
        )
        self.level = ipywidgets.Dropdown(
            options=range(task.levels), description="Level", **_sized(100)
        )
        self.verb = ipywidgets.Dropdown(options=list(VERBS), description="Your edit", **_sized(200))
        self.choice = ipywidgets.Dropdown(**_sized(220))
        self.reply = ipywidgets.Text(placeholder="or type a reply", **_sized(260))
        self.upload = ipywidgets.FileUpload(accept=".json", description="Your pages")
        self.pasted = ipywidgets.Text(placeholder="or paste a page as JSON", **_sized(330))
        self.message, self.cards = ipywidgets.HTML(), ipywidgets.HTML()
        actions = {
            "Step": self._step,
            "Play to the end": self._finish,
            "Restart": self._restart,
            "Apply": self._apply,
            "Undo": self._undo,
            "Load": lambda: self._load(parse_pages(self.pasted.value, "The pasted text")),
            "Task's problems": lambda: self._load(()),
        }
        self.buttons = {name: self._button(name, action) for name, action in actions.items()}
        step, finish, restart, apply, undo, load, own = self.buttons.values()
        step.button_style = apply.button_style = "primary"

        top = [self.number, *[self.level] * (task.levels > 1), *[step, finish] * bool(players)]
        rows = [[*top, restart], [self.reply, apply, undo]]
        if isinstance(task, LayoutTask):
            rows[1][:0] = [self.verb, self.choice]
            rows.append([self.upload, self.pasted, load, own])
        else:
            self.reply.placeholder = "Your reply"
        boxes = [ipywidgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        self.widget = ipywidgets.VBox([*boxes, self.message, self.cards])

        self._restart()
        self._show()
        for control in (self.number, self.level):
            control.observe(self._handler(self._restart), "value")
        self.verb.observe(lambda change: self._offer_edits(), "value")
        self.upload.observe(self._handler(self._uploaded), "value")

    def _button(self, name: str, action: Callable[[], None]) -> Any:
        button = ipywidgets.Button(description=name, layout={"width": "auto", "min_width": "70px"})
        button.on_click(self._handler(action))
        return button

    def _handler(self, action: Callable[[], None]) -> Callable[[object], None]:
        def handle(event: object) -> None:
            self.message.value = render("message", text="Working…", error=False)
            try:
                action()
                self._show()
            except Exception as error:  # A callback's traceback goes where nobody looks.
                text = str(error) if isinstance(error, KitError) else repr(error)
                self.message.value = render("message", text=text, error=True)

        return handle

    def _count(self) -> int:
        return len(self.pages) or self.task.size("test") or _MOST_PROBLEMS

    def _problem(self) -> Problem:
        index = self.number.value - 1
        if self.pages:
            return LayoutTask.problem_of(self.pages[index], self.level.value)
        return self.task.problem("test", self.level.value, index)

    def _restart(self) -> None:
        problem = self._problem()
        others = [Lane(name, problem, policy) for name, policy in self.players.items()]
        self.lanes = [Lane("You", problem), *others]

    def _step(self) -> None:
        self.lanes[1:] = [lanes.advance(self.task, lane, self.sampling) for lane in self.lanes[1:]]

    def _finish(self) -> None:
        while not all(lanes.is_over(self.task, lane) for lane in self.lanes[1:]):
            self._step()
            self._show("Working…")

    def _apply(self) -> None:
        typed = self.reply.value or self.choice.value
        if not typed:
            raise KitError("Type a reply first.")
        self.lanes[0] = lanes.advance(self.task, self.lanes[0], self.sampling, typed)
        self.reply.value = ""

    def _undo(self) -> None:
        self.lanes[0] = replace(self.lanes[0], turns=self.lanes[0].turns[:-1])

    def _uploaded(self) -> None:
        files = self.upload.value
        if isinstance(files, dict):  # ipywidgets 7
            files = [{"name": name, "content": file["content"]} for name, file in files.items()]
        if files:
            self._load(parse_pages(bytes(files[-1]["content"]), files[-1]["name"]))

    def _load(self, pages: Sequence[Page]) -> None:
        self.pages = pages
        self.number.value, self.number.max = 1, self._count()
        self._restart()

    def _offer_edits(self) -> None:
        edits = tuple(map(str, candidates(self._page, self.verb.value))) if self._page else ()
        if edits != self.choice.options:
            self.choice.options = edits
            self.choice.value = edits[0] if edits else None

    def _show(self, message: str = "") -> None:
        shown = [lanes.describe(self.task, lane) for lane in self.lanes]
        self.cards.value = render("lanes", lanes=shown)
        self._page = shown[0]["layout"] and shown[0]["layout"]["page"]
        self._offer_edits()
        self.buttons["Apply"].disabled = shown[0]["done"]
        self.buttons["Undo"].disabled = not shown[0]["turns"]
        self.buttons["Task's problems"].disabled = not self.pages
        for name in ("Step", "Play to the end"):
            self.buttons[name].disabled = all(lane["done"] for lane in shown[1:])
        where = f"Held-out problem {self.number.value}"
        if self.pages:
            name = self.pages[self.number.value - 1].name
            where = f"Your page {self.number.value} of {len(self.pages)}: {name}"
        text = message or f"{where}. Beside each name: its {self.task.score_name} so far."
        self.message.value = render("message", text=text, error=False)


def _sized(pixels: int) -> dict[str, Any]:
    return {"layout": {"width": f"{pixels}px"}, "style": {"description_width": "initial"}}
