"""Step through an episode beside some policies, or play it by hand."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets

from kit.display import in_notebook, publish, stopping_quietly
from kit.notebook.html import render
from kit.notebook.players import Player, opponents
from kit.progress import Bar
from kit.runs.folder import existing
from kit.tasks.load import DEFAULT_TASK, load_task
from kit.types import KitError, Policy, Problem, Sampling, Task

_MOST_PROBLEMS = 100_000
_NO_CONTROLS = "Run this cell to get the playground's controls."


def playground(
    task: Task | None = None,
    policy: Policy | Mapping[str, Policy] | None = None,
    run: str | os.PathLike[str] | None = None,
    *,
    pages: str | os.PathLike[str] | Mapping[str, Any] | list[Any] | None = None,
    controls: bool = True,
) -> None:
    """Open the playground on a task's held-out problems (the layout gym's by default).

    With a model and its run, base, SFT and GRPO play side by side; with neither, the task's
    baselines do. `pages` holds your own problems, for a task that can read them: a JSON file, or
    what such a file would hold. Without `controls`, everyone plays the first problem to its end.
    """
    task = load_task(DEFAULT_TASK) if task is None else task
    if not isinstance(task, Task):
        raise KitError("The task comes first: kit.playground(task, policy, run).")
    own: Sequence[Problem] = ()
    if isinstance(pages, str | os.PathLike):
        own = task.read_problems(Path(pages), Path(pages).name)
    elif pages is not None:
        own = task.read_problems(json.dumps(pages, default=str), "Your page")
    if not in_notebook():
        raise KitError("The playground needs a notebook. In a terminal, try python -m kit layout.")
    sampling = Sampling(task.max_new_tokens) if run is None else existing(run).config.sampling(task)
    sampling, policies = replace(sampling, temperature=0), opponents(task, policy, run)
    if controls:
        Playground(task, policies, sampling, own).publish()
        return
    problem = own[0] if own else task.problem("test", 0, 0)
    players = [Player(name, task, problem, each) for name, each in policies.items()]
    players.insert(0, Player("The start", task, problem))
    output = publish(_cards(players), display_id=True)
    with stopping_quietly("Stopped."), Bar(desc="Playing", total=len(policies)) as bar:
        for place in range(1, len(players)):
            while not players[place].done:
                players[place] = players[place].after_turn(sampling)
                output.update(_cards(players), raw=True)
            bar.update()


def _cards(players: Sequence[Player]) -> dict[str, str]:
    html = render("players", players=[player.card() for player in players])
    lines = [f"{p.name}: {' | '.join(p.state.lead_in)}" for p in players if p.turns]
    return {"text/html": html, "text/plain": "\n".join(lines)}


class Playground:
    """The playground's controls. `players[0]` is the user.

    Only the controls are widgets. The cards are a plain output, which a saved notebook keeps.
    """

    def __init__(
        self,
        task: Task,
        policies: Mapping[str, Policy],
        sampling: Sampling,
        own_problems: Sequence[Problem] = (),
    ) -> None:
        self.task, self.policies, self.sampling = task, policies, sampling
        self.own_problems = own_problems
        self.players: list[Player] = []
        self._output: Any = None
        self._menu: Mapping[str, Sequence[str]] = {}

        self.number = ipywidgets.BoundedIntText(
            1, min=1, max=self._count(), description="Problem", **_sized(135)
        )
        self.level = ipywidgets.Dropdown(
            options=range(task.levels), description="Level", **_sized(100)
        )
        self.heading = ipywidgets.Dropdown(description="Your edit", **_sized(200))
        self.choice = ipywidgets.Dropdown(**_sized(220))
        self.reply = ipywidgets.Text(placeholder="or type a reply", **_sized(260))
        self.upload = ipywidgets.Box([self._upload_button()])
        self.pasted = ipywidgets.Text(placeholder="or paste a page as JSON", **_sized(330))
        self.message = ipywidgets.HTML()
        actions = {
            "Step": self._step,
            "Play to the end": self._finish,
            "Restart": self._restart,
            "Apply": self._apply,
            "Undo": self._undo,
            "Load": lambda: self._load(task.read_problems(self.pasted.value, "The pasted text")),
            "Task's problems": lambda: self._load(()),
        }
        self.buttons = {name: self._button(name, action) for name, action in actions.items()}
        step, finish, restart, apply, undo, load, own = self.buttons.values()
        step.button_style = apply.button_style = "primary"

        self._restart()
        self._show()
        top = [self.number, *[self.level] * (task.levels > 1), *[step, finish] * bool(policies)]
        rows = [[*top, restart], [self.reply, apply, undo]]
        if self._menu:
            rows[1][:0] = [self.heading, self.choice]
        else:
            self.reply.placeholder = "Your reply"
        if task.example_problem:
            rows.append([self.upload, self.pasted, load, own])
        boxes = [ipywidgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        self.widget = ipywidgets.VBox([*boxes, self.message])

        for control in (self.number, self.level):
            control.observe(self._handler(self._restart), "value")
        self.heading.observe(lambda change: self._offer_replies(), "value")

    def publish(self) -> None:
        # ipywidgets 7 and 8 hand out a widget's MIME bundle in different ways, so it is made here.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        publish({"application/vnd.jupyter.widget-view+json": view, "text/plain": _NO_CONTROLS})
        self._output = publish(self.cards, display_id=True)

    def _upload_button(self) -> Any:
        button = ipywidgets.FileUpload(accept=".json", description="Your pages")
        button.observe(self._handler(self._uploaded), "value")
        return button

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
            except Exception as error:  # Jupyter hides the traceback of a widget's callback.
                text = str(error) if isinstance(error, KitError) else repr(error)
                self.message.value = render("message", text=text, error=True)

        return handle

    def _count(self) -> int:
        return len(self.own_problems) or self.task.size("test") or _MOST_PROBLEMS

    def _problem(self) -> Problem:
        index: int = self.number.value - 1
        if self.own_problems:
            return replace(self.own_problems[index], level=self.level.value)
        return self.task.problem("test", self.level.value, index)

    def _restart(self) -> None:
        problem = self._problem()
        named = [("You", None), *self.policies.items()]
        self.players = [Player(name, self.task, problem, policy) for name, policy in named]

    def _step(self) -> None:
        self.players[1:] = [player.after_turn(self.sampling) for player in self.players[1:]]

    def _finish(self) -> None:
        while not all(player.done for player in self.players[1:]):
            self._step()
            self._show("Working…")

    def _apply(self) -> None:
        typed = self.reply.value or self.choice.value
        if not typed:
            raise KitError("Type a reply first.")
        self.players[0] = self.players[0].after_turn(self.sampling, typed)
        self.reply.value = ""

    def _undo(self) -> None:
        self.players[0] = replace(self.players[0], turns=self.players[0].turns[:-1])

    def _uploaded(self) -> None:
        files = self.upload.children[0].value
        # A button reports only a change of file, so it takes a new one to load a file again.
        self.upload.children = [self._upload_button()]
        if isinstance(files, dict):  # ipywidgets 7
            files = [{"name": name, "content": file["content"]} for name, file in files.items()]
        self._load(self.task.read_problems(bytes(files[-1]["content"]), files[-1]["name"]))

    def _load(self, problems: Sequence[Problem]) -> None:
        self.own_problems = problems
        self.number.value, self.number.max = 1, self._count()
        self._restart()

    def _offer_replies(self) -> None:
        _offer(self.heading, tuple(self._menu))
        _offer(self.choice, tuple(self._menu.get(self.heading.value, ())))

    def _show(self, message: str = "") -> None:
        yours, *others = self.players
        self.cards = _cards(self.players)
        if self._output:
            self._output.update(self.cards, raw=True)
        self._menu = yours.menu()
        self._offer_replies()
        self.buttons["Apply"].disabled = yours.done
        self.buttons["Undo"].disabled = not yours.turns
        self.buttons["Task's problems"].disabled = not self.own_problems
        for name in ("Step", "Play to the end"):
            self.buttons[name].disabled = all(player.done for player in others)
        where = f"Held-out problem {self.number.value}"
        if self.own_problems:
            name = self._problem().data.get("name", "unnamed")
            where = f"Your page {self.number.value} of {len(self.own_problems)}: {name}"
        text = message or f"{where}. Beside each name: its {self.task.score_name} so far."
        self.message.value = render("message", text=text, error=False)


def _offer(dropdown: Any, options: tuple[str, ...]) -> None:
    """Set a dropdown's options, and keep the user's choice if they are the same as before."""
    if options != dropdown.options:
        dropdown.options = options
        dropdown.value = options[0] if options else None


def _sized(pixels: int) -> dict[str, Any]:
    return {"layout": {"width": f"{pixels}px"}, "style": {"description_width": "initial"}}
