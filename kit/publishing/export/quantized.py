"""Export a run as GGUF, and score the quantised model beside the original.

ML libraries are imported late, so that Unsloth can come first.
"""

from __future__ import annotations

import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from kit.display import waiting
from kit.evaluation.measure import plan_of
from kit.evaluation.named import recorded_rewards
from kit.evaluation.record import evaluate_policy
from kit.evaluation.results import Evaluation, paired, read_policies
from kit.model import backend as backends
from kit.model.load import inspect_model
from kit.publishing.export import llama_cpp, prompts
from kit.publishing.export.form import form_of, recorded_form
from kit.publishing.export.weights import Check, export
from kit.publishing.facts import Facts
from kit.publishing.formatting import render
from kit.restore import load_model
from kit.runs import stages
from kit.runs.files import read_json
from kit.runs.folder import Run
from kit.secrets import redact
from kit.tasks import leaks
from kit.tasks.as_saved import as_saved
from kit.types import KitError, Policy, Task

FILE = "model.gguf"
QUANTIZATIONS = ("q8_0", "f16")


@dataclass(frozen=True)
class Scores:
    """A GGUF file's held-out result, and the original model's on the same problems."""

    original: Evaluation
    exported: Evaluation
    quantization: str
    by_llama_cpp: bool  # or else by the kit, with the weights rounded as the file has them

    def __str__(self) -> str:
        pairs = zip(self.original.scores, self.exported.scores, strict=True)
        changed = sum(abs(before - after) > 1e-6 for before, after in pairs)
        return " ".join(render("scores.txt", scores=self, changed=changed).split())


class Conversion:
    """A run on its way to a GGUF file. Making one reads only the model's config and tokenizer."""

    def __init__(self, run: Run, facts: Facts, task: Task | None, quantization: str) -> None:
        if quantization not in QUANTIZATIONS:
            raise KitError(
                f"There is no quantization {quantization!r}. Use {' or '.join(QUANTIZATIONS)}. "
                "llama.cpp's llama-quantize makes the others from f16."
            )
        self.run, self.facts, self.quantization = run, facts, quantization
        self.task = task and leaks.unseen(as_saved(task, facts.record.task), run.path)
        if task:
            self.form = form_of(task) if task.max_turns == 1 else None
        else:
            self.form = recorded_form(facts.record.task, facts.last_episodes)
        # Libraries that are imported already settle the back end.
        imported = (name for name in backends.BACKENDS if name in sys.modules)
        with waiting("Reading the model", seconds=20):
            self.backend = backends.choose(next(imported, run.record.environment.backend))
            from kit.publishing.export import convert

            self.config, tokenizer = inspect_model(run.record.model.name)
        self.obstacle = convert.obstacle(self.config, tokenizer)
        self.size = 0 if self.obstacle else convert.weight_bytes(self.config, quantization)

    def write(self, scratch: Path) -> tuple[Path, Check]:
        from transformers import AutoTokenizer

        from kit.model.renderer import Renderer
        from kit.publishing.export import convert

        if self.obstacle:
            raise KitError(
                f"{self.facts.model} can't be exported as GGUF: {self.obstacle}. Export it with "
                "merged=True (--merged), and try llama.cpp's convert_hf_to_gguf.py on that folder."
            )
        files, check = export(self.run, self.facts, scratch, merged=True)
        self.merged, self.file = files["config.json"].parent, scratch / FILE
        tokenizer, model = AutoTokenizer.from_pretrained(self.merged), self.run.record.model
        ends = (read_json(self.merged / "generation_config.json") or {}).get("eos_token_id")
        stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        self.renderer = Renderer(tokenizer, stop, model.thinking)
        self.context = min(model.max_length, convert.context_length(self.config))
        template = prompts.chat_template(self.renderer, self.system, model.thinking)
        with waiting("Writing the GGUF file", seconds=3 + self.size / 3e7):
            convert.write(
                self.merged,
                self.config,
                self.renderer,
                template,
                self.facts.title,
                self.quantization,
                self.file,
            )
        return self.file, check

    @property
    def system(self) -> str:
        """The system prompt of training, which may have come from a column of the data."""
        if form := self.form:
            first = form.messages[0]
            if first["role"] == "system" and first in form.filled([""] * len(form.labels)):
                return str(redact(first["content"]))
        return self.facts.record.task.system or ""

    def modelfile(self) -> str:
        return prompts.modelfile(
            self.renderer, FILE, self.system, self.context, self.facts.max_new_tokens
        )

    def scores(self) -> Scores | None:
        """Play the held-out problems with the file, or say why that can't be done."""
        task, run = self.task, self.run
        if task is None:
            return None
        if not run.config.eval_episodes:
            print("The GGUF file isn't scored, because the run's eval_episodes is 0.")
            return None
        if not (rewards := recorded_rewards(run, task) or task.rewards):
            print(
                "The GGUF file isn't scored, because the task has no answers. To score it with "
                "your rewards, pass task=kit.load_task(..., rewards=[...])."
            )
            return None
        plan, by_llama_cpp = plan_of(task, run.config), bool(shutil.which(llama_cpp.SERVER))
        with ExitStack() as stack:
            if by_llama_cpp:
                client = stack.enter_context(llama_cpp.serving(self.file, self.context))
                policy: Policy = llama_cpp.ServedPolicy(client, self.renderer)
            else:
                policy = self._load(self._rounded())
            exported = evaluate_policy(policy, task, plan, rewards)
            del policy  # to make room for the original
        original = read_policies(run.evaluations()).get(stages.latest(run.path) or "")
        if not original or original.problems != exported.problems:
            original = evaluate_policy(self._load(self.merged), task, plan, rewards)
        original, exported = paired({"the model": original, "the file": exported}).values()
        return Scores(original, exported, self.quantization, by_llama_cpp)

    def _rounded(self) -> Path:
        from kit.publishing.export import convert

        folder = self.merged.with_name("rounded")
        with waiting("Rounding the weights as the file has them", seconds=3 + self.size / 3e7):
            convert.write_rounded(self.merged, self.quantization, folder)
        return folder

    def _load(self, folder: Path) -> Policy:
        saved = self.run.record.model.model_dump(include={"max_length", "thinking"})
        return load_model(folder, backend=self.backend, load_in_4bit=False, **saved)
