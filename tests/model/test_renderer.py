"""Prompts and replies, on small templates and on the real ones that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from kit.messages import call_of, continued, read_reply, write_reply
from kit.model.renderer import Renderer
from kit.tools.toolbox import Toolbox
from kit.types import KitError, Query
from tests import tiny

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
MARKUP = [
    "<|im_start|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<think>",
    "</think>",
]
FAMILIES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "llama3",
    "llama3_2",
    "gemma",
    "gemma3",
    "lfm2_2_5",
]
QUESTION = {"role": "user", "content": "2 + 7?"}
OPENS = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def chat_of(tiny_model):
    def make(template=tiny.TEMPLATE, **options):
        words = AutoTokenizer.from_pretrained(tiny_model)
        words.add_tokens(MARKUP, special_tokens=True)
        words.add_special_tokens({"bos_token": "<|begin|>"})
        is_real = "{" not in template
        words.chat_template = (REAL / f"{template}.jinja").read_text() if is_real else template
        return Renderer(words, [words.eos_token_id], **options)

    return make


def said(text):
    return {"role": "assistant", "content": text}


def test_the_thinking_switch_is_off_unless_asked_for_and_is_saved_as_the_default(chat_of):
    for thinking in (False, True):
        chat = chat_of("qwen3", thinking=thinking)
        assert ("</think>" not in chat.render([QUESTION])) == thinking == chat.thinks
        elsewhere = chat.tokenizer.apply_chat_template(
            [QUESTION],
            chat_template=chat.template.source([QUESTION]),
            add_generation_prompt=True,
            tokenize=False,
        )
        assert elsewhere == chat.render([QUESTION])


def test_the_model_is_fed_the_prompt_and_its_reply_holds_the_prefill(policy):
    fed, messages = [], [QUESTION, said("It is")]
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0]))
    assert policy(messages, max_new_tokens=1).startswith("It is")
    assert (
        policy.tokenizer.decode(fed[0]) == "<|start|>user\n2 + 7?<|end|>\n<|start|>assistant\nIt is"
    )


def test_thinking_is_refused_where_it_would_change_nothing(chat_of):
    with pytest.raises(KitError, match="no switch"):
        chat_of(thinking=True)


def test_a_thought_that_the_template_opens_is_part_of_the_reply(chat_of):
    chat, whole = chat_of(OPENS), "<think>\nAdd.</think>9"
    prompt, begun = chat.begin(Query([QUESTION]))
    assert chat.decode((*chat.encode("Add.</think>9"), chat.end), begun) == whole
    shown = chat.reply(Query([QUESTION]), whole)
    assert chat.tokenizer.decode(list(prompt + shown.ids)).endswith(f"assistant\n{whole}<|end|>")
    assert chat.reply(Query([QUESTION]), "9").text == "<think>\n</think>\n\n9"


def test_a_demonstration_follows_a_prefill_as_a_writer_would_put_it(chat_of):
    for begun, whole in (("It is", "It is 9"), ("<answer>", "<answer>9")):
        assert chat_of().reply(Query([QUESTION, said(begun)]), "9").text == whole


def test_special_tags_stay_in_a_reply_and_the_turns_markup_does_not(chat_of):
    chat = chat_of()
    assert chat.decode(chat.encode("<think>a</think><|pad|>b<|end|>")) == "<think>a</think>b"


@pytest.mark.parametrize("template", [*FAMILIES, pytest.param(OPENS, id="opens")])
def test_a_prefill_is_continued_in_each_turn_and_opens_one_thought(chat_of, template):
    chat, start = chat_of(template), "<think>Let me"
    first = Query([QUESTION, said(start)])
    assert chat.render(first.messages).endswith(start)
    assert chat.render(first.messages).count("<think>") == 1
    reply = chat.reply(first, f"{start} add.")
    second = Query(continued(first.messages, reply.text, [QUESTION, said(start)]), previous=reply)
    ids, begun = chat.begin(second)
    text = chat.tokenizer.decode(list(ids))
    assert (text.count(start), text.count(f"{start} add."), begun) == (2, 1, start)


@pytest.mark.parametrize("template", [*FAMILIES, "deepseek_r1_distill", "phi3"])
@pytest.mark.parametrize("prefill", [[], [said("The sum is")]])
def test_a_prompt_that_holds_markup_is_not_wrapped_again(chat_of, template, prefill):
    chat = chat_of(template)
    written = chat.template.prompt([QUESTION, *prefill])
    for text in (written[0], written[0].strip().removeprefix("<|begin|>")):
        assert chat.template.prompt([{"role": "user", "content": text}]) == written


def test_markup_without_the_replys_heading_gets_it_and_other_text_is_left_alone(chat_of, capsys):
    chat = chat_of()

    def render(text, *before):
        return chat.render([*before, {"role": "user", "content": text}])

    assert render("<|start|>user\n2 + 7?<|end|>") == chat.render([QUESTION])
    assert render("<b>Hi</b>").startswith("<|start|>user\n<b>Hi</b><|end|>")
    render("[INST] Hi [/INST]")
    assert "another model's chat markup" in capsys.readouterr().out
    with pytest.raises(KitError, match="holds chat markup already"):
        render("<|start|>user\nHi<|end|>", {"role": "system", "content": "Be brief."})


@pytest.mark.parametrize("template", [*FAMILIES, pytest.param(tiny.TEMPLATE, id="tiny")])
def test_every_template_shows_tools_calls_and_results_or_the_kit_says_that_it_does(
    chat_of, template, capsys
):
    chat, toolbox = chat_of(template), Toolbox([add])
    first = Query(toolbox.offered_in([{"role": "system", "content": "Be brief."}, QUESTION]))
    call = {**said(""), "tool_calls": [call_of("add", {"a": 2, "b": 7000})]}
    reply = chat.reply(first, write_reply(call))
    results, failed = toolbox.answer(read_reply(reply.text)["tool_calls"])
    ids = chat.prompt(Query(continued(first.messages, reply.text, results), previous=reply))

    whole = chat.render([*first.messages, call, *results])
    assert not failed and all(part in whole for part in ("Add two", "Be brief", "7000", "7002"))
    # Qwen3 writes its empty thought only in the reply that it is asked for.
    bare = (
        text.replace("<think>\n\n</think>\n\n", "")
        for text in (whole, chat.tokenizer.decode(list(ids)))
    )
    assert next(bare) == next(bare)
    is_native = template.startswith(("qwen", "llama3_2", "lfm2_2_5"))
    assert capsys.readouterr().out.count("the kit writes") == (not is_native)
    chat.tokenizer.chat_template = chat.template.source(first.messages)
    assert Renderer(chat.tokenizer, chat.stop).render([*first.messages, call, *results]) == whole
