import asyncio
import json
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.messages import call_of, read_reply, write_reply
from kit.tools.schemas import schema_of
from kit.tools.toolbox import Toolbox
from kit.types import KitError

DATABASE = sqlite3.connect(":memory:")


def divide(a: int, b: int = 1) -> float:
    """Divide."""
    return DATABASE.execute("SELECT ?", [a / b]).fetchone()[0]


def stubborn(seconds: float) -> str:
    """Wait, whatever happens."""
    try:
        time.sleep(seconds)
    except Exception:
        return "interrupted"
    return "rested"


async def nap(seconds: float) -> str:
    """Wait."""
    await asyncio.sleep(seconds)
    return "rested"


def leave(words: list[str]):
    """Exit."""
    sys.exit(" ".join(words))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(reply, **limits):
    toolbox = Toolbox([divide, stubborn, nap, leave], **limits)
    messages, failed = toolbox.answer(read_reply(reply)["tool_calls"])
    return " | ".join(message["content"] for message in messages), failed


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Not <tool_call> yet.</think>Let me see.\n" + call("divide", a=6, b=4),
        '{"name": "divide", "parameters": {"a": 6, "b": 4}}',
        '[TOOL_CALLS] [{"name": "divide", "arguments": "{\\"a\\": 6, \\"b\\": 4}"}]',
    ],
)
def test_a_call_in_json_is_read_without_a_models_parser(reply):
    assert results(reply) == ("1.5", 0)


@pytest.mark.parametrize("reply", ['{"name": "Al", "age": 3}', "<think>" + call("divide", a=1)])
def test_an_answer_in_json_or_an_unfinished_thought_is_no_call(reply):
    assert read_reply(reply) == {"role": "assistant", "content": reply}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ('<tool_call>{"name": "divide", "arguments": {"a": 1', "a call must be JSON"),
        ("<tool_call>divide(1, 2)</tool_call>", "a call must be JSON"),
        (call("print", value=1), "no tool `print`. Use one of: divide, stubborn"),
        (call("divide", a="one"), "a: Input should be a valid integer"),
        (call("divide", c=1), "a: Field required. c: Extra inputs"),
        (call("divide", a=1, b=0), "ZeroDivisionError: division by zero"),
        (call("leave", words='["so", "long"]'), "SystemExit: so long"),
        (call("leave", words=["hf_" + "a" * 34]), "SystemExit: "),
        (call("stubborn", seconds=600), "longer than 0.5 seconds"),
        (call("nap", seconds=600), "longer than 0.5 seconds"),
    ],
)
def test_whatever_goes_wrong_is_a_message_to_the_model(reply, message):
    text, failed = results(reply, tool_timeout=0.5)
    assert text.startswith("Error: ") and message in text and failed == 1
    assert "hf_aaaa" not in text


def test_several_calls_share_the_room_for_results_and_too_many_are_refused():
    both = call("divide", a=1, b=3) + call("nap", seconds=0)
    assert results(both, max_tool_chars=12) == ("0.3333 [cut] | rested", 0)
    assert results(both * 5) == ("Error: make at most 8 calls at a time.", 10)


def test_the_time_limit_holds_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(results, call("stubborn", seconds=2), tool_timeout=0.05)
        assert "longer than" in late.result()[0]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.text(max_size=5), st.integers() | st.text(max_size=9), max_size=3),
    st.integers(0, 80),
)
def test_a_written_call_reads_back_and_any_part_of_it_gets_an_answer(arguments, cut):
    message = {"role": "assistant", "content": "So", "tool_calls": [call_of("divide", arguments)]}
    assert read_reply(write_reply(message)) == message
    assert results(write_reply(message)[: 14 + cut])[0]


def test_a_schema_is_the_one_that_trl_would_show():
    from transformers.utils import get_json_schema

    def search(
        query: str, schema: list[int], kind: Literal["a", "b"], unit: str, n: int | None = 3
    ):
        """Search the index,
        and say what is there.

        Args:
            query: What to look for,
                in words.
            schema: Where to look.
            kind: Which kind.
            unit: The unit. (choices: ["m", "km"])
            n: How many.

        Returns:
            The titles.
        """

    assert schema_of(search) == get_json_schema(search)


def test_a_function_that_a_model_couldnt_call_gets_the_fix():
    def untyped(city):
        """Look."""

    def unexplained(city: str): ...

    for tools, fix in (
        ([untyped], "`city` isn't a named argument with a type hint"),
        ([unexplained], "no docstring"),
        ([lambda: 0], "Use `def`"),
        ([nap, nap], "Two tools"),
        (nap, "as a list"),
    ):
        with pytest.raises(KitError, match=fix):
            Toolbox(tools)
