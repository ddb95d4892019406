"""Render a prompt, reply, parse and mark, with every chat template that TRL ships."""

import pickle
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import kit
from kit.messages import call_of, continued, read_reply, write_reply
from kit.model.renderer import Renderer
from kit.tools.toolbox import Toolbox
from kit.types import Query

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = [path.stem for path in sorted(REAL.glob("*.jinja")) if not path.stem.endswith("_training")]
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<｜\w[^<>]*｜>|</?think>|</?tool_call>|<\w+_of_\w+>|</s>"
QUESTION = {"role": "user", "content": "Which port?"}


def post(code: str, parcels: int, urgent: bool) -> str:
    """Send parcels to a postcode."""
    return f"{parcels} sent to {code}"


@pytest.fixture
def renderer_of(tiny_model):
    def make(name, edit="", **options):
        words, template = AutoTokenizer.from_pretrained(tiny_model), REAL / f"{name}.jinja"
        words.chat_template = template.read_text() + edit
        words.add_tokens(sorted({*re.findall(SPECIAL, words.chat_template)}), special_tokens=True)
        words.add_special_tokens({"bos_token": "<|begin|>", "eos_token": "<|finish|>"})
        return Renderer(words, [words.eos_token_id], **options)

    return make


def said(content="", **parts):
    return {"role": "assistant", "content": content, **parts}


def calling(**arguments):
    return said(tool_calls=[call_of("post", {"code": "1.50", "parcels": 3} | arguments)])


def tokens_as_text(renderer, reply):
    return renderer.tokenizer.decode(list(reply.prompt_ids + reply.ids))


@pytest.mark.parametrize("name", NAMES)
def test_a_demonstration_is_written_as_the_template_writes_it_and_is_paid(renderer_of, name):
    renderer = renderer_of(name)
    reply = renderer.reply(Query([QUESTION]), "Oslo, f(x)")
    assert kit.rewards.accuracy(reply.text, "Oslo, f(x)") == 1
    whole = renderer.render([QUESTION, said("Oslo, f(x)")], ask=False)
    if whole.startswith(renderer.render([QUESTION])):
        assert (whole + "<|user|>").startswith(tokens_as_text(renderer, reply))
        assert renderer.thinks or reply.text == "Oslo, f(x)"


@pytest.mark.parametrize("name", NAMES)
def test_a_thought_is_never_the_answer(renderer_of, name):
    renderer, query = renderer_of(name), Query([QUESTION])
    reply = renderer.reply(query, "<think>\\boxed{Bergen}? No.</think>Oslo")
    marks = [kit.rewards.accuracy(reply.text, port) for port in ("Oslo", "Bergen")]
    assert marks == [1, 0]
    begun = renderer.begin(query)[1]
    for cut in range(1, len(reply.ids)):
        assert not kit.rewards.accuracy(renderer.read(query, reply.ids[:cut], begun), "Bergen")


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "muse_glimmer"])
def test_a_demonstrations_thought_gets_the_models_own_markup(renderer_of, name):
    renderer = renderer_of(name)
    reply = renderer.reply(Query([QUESTION]), "<think>South.</think>Oslo")
    own = said("Oslo", thinking="South.", reasoning_content="South.")
    assert tokens_as_text(renderer, reply) == renderer.render([QUESTION, own], ask=False).strip()


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_taught_read_and_marked_in_one_form(renderer_of, name):
    renderer, toolbox, right = renderer_of(name), Toolbox([post]), calling(urgent=True)
    first = Query(toolbox.offered_in([QUESTION]))
    if name in ("idefics3", "smolvlm", "llava_next"):
        with pytest.raises(kit.KitError, match="can't be given tools"):
            renderer.prompt(first)
        return
    reply = renderer.reply(first, write_reply(right))
    text = pickle.loads(pickle.dumps(reply.text))  # as it goes between processes
    assert read_reply(text)["tool_calls"] == right["tool_calls"]
    answers = [right, calling(urgent=False), calling(urgent=True, parcels=4), calling()]
    assert [kit.rewards.accuracy(text, write_reply(a)) for a in answers] == [1, 0, 0, 0]

    results, failed = toolbox.answer(read_reply(text)["tool_calls"])
    second = Query(continued(first.messages, text, results), previous=reply)
    seen = renderer.tokenizer.decode(list(renderer.prompt(second)))
    whole = renderer.render([*first.messages, right, *results])
    assert not failed and "3 sent to 1.50" in seen
    assert seen.rpartition("parcels")[2] == whole.rpartition("parcels")[2]


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "gemma4", "lfm2_2_5", "qwen3_6"])
def test_a_template_that_its_publisher_edited_keeps_its_own_calls(renderer_of, name, capsys):
    renderer = renderer_of(name, edit="{#- Edited. #}")
    query = Query(Toolbox([post]).offered_in([QUESTION]))
    reply = renderer.reply(query, write_reply(calling(urgent=True)))
    assert reply.text.calls and "the kit writes" not in capsys.readouterr().out
    assert "tool_calls" not in read_reply(renderer.reply(query, "Well, post(x) fails.").text)


@pytest.mark.parametrize(
    ("name", "between"),
    [("glm4moe", "Oslo<|user|>\nWhich"), ("gptoss", "Oslo<|return|><|start|>user<|message|>Which")],
)
def test_one_marker_separates_a_reply_from_the_next_turn(renderer_of, name, between):
    renderer = renderer_of(name)
    reply = renderer.reply(Query([QUESTION]), "Oslo")
    second = Query(continued([QUESTION], reply.text, [QUESTION]), previous=reply)
    assert between in renderer.tokenizer.decode(list(renderer.prompt(second)))


def test_the_calls_of_one_reply_may_come_in_any_order_but_not_twice():
    one, two = (call_of("post", {"parcels": n}) for n in (1, 2))
    wanted = write_reply(said(tool_calls=[one, two]))
    given = ([two, one], [one, one], [one], [one, two, two])
    marks = [kit.rewards.accuracy(write_reply(said(tool_calls=calls)), wanted) for calls in given]
    assert marks == [1, 0, 0, 0]
