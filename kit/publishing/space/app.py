"""The Gradio app of a live Space. It runs there, on plain transformers and PEFT."""

from __future__ import annotations

import copy
import html
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from kit import rollout
from kit.messages import with_system
from kit.model.renderer import Renderer
from kit.model.small_files import model_class
from kit.model.vision import Vision, plain
from kit.pictures import Picture, placed
from kit.publishing.formatting import render
from kit.publishing.space.labels import flag
from kit.publishing.space.steps import remarks, scorecards
from kit.tasks.load import reload_task
from kit.tasks.questions import QuestionTask
from kit.types import Episode, KitError, Problem, Query, Reply, Sampling, Task

Play = Callable[[Task, Problem], Episode]

_MOST_CHARACTERS = 20_000
STYLE = render("app.css")
_FOLLOW_LINKS = """element.addEventListener("click", (event) => {
  const link = event.target.closest("nav a");
  if (link) document.querySelector(link.getAttribute("href")).tabIndex = -1;
});"""


@contextmanager
def _showing_errors() -> Iterator[None]:
    """Show a visitor's mistake. Gradio reads an error's message as HTML."""
    try:
        yield
    except KitError as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from None


class Generator:
    """The trained model as a policy. It takes the likeliest token, as evaluation does."""

    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "app.json").read_bytes())
        base = self.settings["base"] or folder / "base"
        model = model_class(AutoConfig.from_pretrained(base)).from_pretrained(
            base, dtype=torch.float32
        )
        # ZeroGPU has no card at start-up, so the weights are read on the CPU and moved after.
        model = PeftModel.from_pretrained(model, str(folder / "adapter"), torch_device="cpu")
        self.model = model.merge_and_unload().to("cuda" if torch.cuda.is_available() else "cpu")
        tokenizer = AutoTokenizer.from_pretrained(folder / "adapter")
        ends = self.model.generation_config.eos_token_id or []
        stop = [tokenizer.eos_token_id, *([ends] if isinstance(ends, int) else ends)]
        vision = None
        if size := self.settings["image_size"]:
            vision = Vision(self.model, AutoProcessor.from_pretrained(folder / "adapter"), size)
        self.renderer = Renderer(tokenizer, stop, self.settings["thinking"], vision)

    def sample(self, queries: Sequence[Query], n: int, sampling: Sampling) -> list[list[Reply]]:
        return [[self._reply(query, sampling.max_new_tokens)] * n for query in queries]

    def _reply(self, query: Query, limit: int) -> Reply:
        prompt, begun = self.renderer.begin(query)
        room = getattr(self.model.config.get_text_config(), "max_position_embeddings", 4096) - limit
        if len(prompt) > room:
            raise KitError(f"The prompt has {len(prompt)} tokens. Shorten it to {room}.")
        inputs, vision = (
            torch.tensor([plain(prompt)], device=self.model.device),
            self.renderer.vision,
        )
        patches = inputs.new_tensor([[token < 0 for token in prompt]])
        sees: Any = (
            vision.inputs([prompt], patches) if vision and patches.any() else nullcontext({})
        )
        with sees as pictures:
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=limit,
                do_sample=False,
                repetition_penalty=1.0,
                eos_token_id=sorted(self.renderer.stop),
                pad_token_id=self.renderer.end,
                **pictures,
            )
        ids = tuple(output[0, len(prompt) :].tolist())
        return Reply(
            self.renderer.decode(ids, begun), ids, prompt, ids[-1] not in self.renderer.stop
        )

    # ZeroGPU runs this in another process, and passes on the message of a gr.Error only.
    @_showing_errors()
    def play(self, task: Task, problem: Problem) -> Episode:
        return rollout.play(self, task, [problem], Sampling(self.settings["max_new_tokens"], 0))[0]


def theme() -> Any:
    """Use the visitor's own fonts, where the default theme would fetch some."""
    font, mono = gr.themes.Font("system-ui"), gr.themes.Font("ui-monospace")
    return gr.themes.Soft(font=[font, "sans-serif"], font_mono=[mono, "monospace"])


def interface(folder: Path, generator: Generator, play: Play) -> Any:
    settings = generator.settings
    task = reload_task(settings["task"]) if settings["task"] else QuestionTask()
    served = [folder / name for name in ("index.html", "notebooks", "adapter", "base")]
    gr.set_static_paths([*served, *folder.glob("*.whl")])
    with gr.Blocks(title=settings["title"], analytics_enabled=False) as demo:
        gr.HTML(settings["first_screen"], apply_default_css=False, js_on_load=_FOLLOW_LINKS)
        with gr.Tabs(elem_id="ask"):
            with gr.Tab("Try it"):
                if isinstance(task, QuestionTask):
                    _ask(task, settings, play)
                else:
                    _watch(task, min(settings["levels"] or task.levels, task.levels), play)
                gr.HTML("<p>To run it yourself, see “Use the model” under Results.</p>")
            with gr.Tab("Results"):
                page = f"gradio_api/file={quote((folder / 'index.html').as_posix())}?embedded"
                gr.HTML(f'<iframe class="report" title="Results" src="{page}"></iframe>')
    return demo


def _ask(task: QuestionTask, settings: dict[str, Any], play: Play) -> None:
    @_showing_errors()
    def answer(system: str | None, prompt: str | None, image: Any = None) -> str:
        system, prompt = system or "", prompt or ""
        if not 0 < len(prompt.strip()) <= _MOST_CHARACTERS - len(system):
            raise KitError(f"Write a prompt, of at most {_MOST_CHARACTERS:,} characters.")
        asked = copy.copy(task)  # a task may put worked examples before each question
        asked.system = system
        whole = placed(with_system(prompt, ""), [Picture.of(image)]) if image else prompt
        return play(asked, Problem("own", 0, 0, {"prompt": whole})).turns[0].reply.text

    if labels := settings["labels"]:
        gr.HTML(f"<p>Its labels: {html.escape(', '.join(sorted(labels)))}.</p>")
    system = gr.Textbox(settings["system"], label="System prompt")
    prompt = gr.Textbox(settings["example"], label="Prompt", lines=4)
    sees = settings["image_size"]
    image = [gr.Image(type="pil", image_mode=None, label="Picture", height=240)] if sees else []
    button = gr.Button("Run the model", variant="primary")
    reply = gr.Textbox(label="Reply", lines=4, interactive=False)
    answered = button.click(answer, [system, prompt, *image], reply, api_name="answer")
    if labels:
        flagged = partial(flag, labels=settings["label_replies"])
        answered.success(flagged, reply, gr.HTML(), api_visibility="private")


def _watch(task: Task, levels: int, play: Play) -> None:
    @_showing_errors()
    def watch(index: float | None = 1, level: int = 0, own: str | None = None) -> str:
        """Play the problem in `own` or, without one, a held-out problem."""
        own = own or ""
        if len(own) > _MOST_CHARACTERS:
            raise KitError(f"Your problem is over {_MOST_CHARACTERS:,} characters. Shorten it.")
        if own.strip():
            problems = task.read_problems(own, "Your problem", level)
        else:
            problems = [task.problem("test", level, max(0, int(index or 1) - 1))]
        return _episode_html(task, play(task, problems[0]), len(problems))

    def shown(index: float | None, level: int, own: str = "") -> str:
        """Put an error in the place of the last result, where it stays until the next."""
        try:
            return watch(index, level, own)
        except gr.Error as error:
            return f'<p class="failure" role="alert">{error.message}</p>'

    def shown_own(level: int, own: str | None) -> str:
        if not (own or "").strip():
            return '<p class="failure" role="alert">Paste a problem, or fill in the example.</p>'
        return shown(None, level, own or "")

    gr.HTML(f"<p>{html.escape(task.introduction(levels))}</p>")
    with gr.Row():
        index = gr.Number(1, label="Held-out problem", precision=0, minimum=1)
        level = gr.Radio(list(range(levels)), value=0, label="Level", visible=levels > 1)
    button = gr.Button("Run the model", variant="primary")
    with gr.Accordion("Or bring your own problem", open=False, visible=bool(task.example_problem)):
        own = gr.Textbox(label="Your problem", lines=5)
        with gr.Row():
            example = gr.Button("Fill in an example")
            own_button = gr.Button("Run it on my problem", variant="primary")
    result = gr.HTML(min_height=80)
    example.click(lambda: task.example_problem, None, own, api_visibility="private")
    button.click(shown, [index, level], result, api_visibility="private")
    own_button.click(shown_own, [level, own], result, api_visibility="private")
    gr.api(watch, api_name="watch")


def _episode_html(task: Task, episode: Episode, offered: int) -> str:
    """Show an episode step by step. It is of the first of `offered` problems."""
    score, turns = task.score(episode), episode.turns
    cards = scorecards(task, episode.problem, (turn.reply.text for turn in turns))
    return render(
        "episode.html",
        task=task,
        episode=episode,
        offered=offered,
        score=sum(turn.step.reward for turn in turns) if score is None else score,
        refused=sum(not turn.step.info.get("valid", True) for turn in turns),
        pictures=rollout.pictures_of(task, rollout.State(episode.problem), turns),
        cards=cards,
        remarks=remarks(cards, rollout.shown_text(turns[0].prompt)),
    )
