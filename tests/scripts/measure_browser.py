"""Count the held-out questions that a run's Space answers in Chromium just as the kit does.

python -m kit publish RUN --browser
python -m tests.scripts.measure_browser RUN [QUESTIONS]
"""

import shutil
import sys
import time
from statistics import median

from playwright.sync_api import sync_playwright

import kit
from kit.lifecycle.reload import task_for
from kit.publishing.export.form import form_of, values_in
from kit.rollout import first_prompt
from tests.publishing.visitor import ask, load, visit


def main(path, count=20):
    run = kit.Run(path)
    task, policy = task_for(run), kit.load_model(run)
    prompts = [first_prompt(task, task.problem("test", 0, index)) for index in range(int(count))]
    expected, form = policy(prompts), policy.renderer.render(form_of(task).messages)
    agreed, seconds = 0, []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with visit(browser, run.path / "space") as page:
            began = time.monotonic()
            print(load(page), f"That took {time.monotonic() - began:.0f} s.")
            for prompt, reply in zip(prompts, expected, strict=True):
                began = time.monotonic()
                answer = ask(page, *values_in(policy.renderer.render(prompt), form))
                seconds.append(time.monotonic() - began)
                agreed += answer == reply
                print("same" if answer == reply else f"the kit: {reply!r}, but", repr(answer))
    print(f"{agreed} of {count} answers are the kit's. The median took {median(seconds):.1f} s.")
    return agreed >= 0.9 * len(prompts)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
