"""Tables in the shapes that other tools and public datasets give them."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

import kit
from kit.types import KitError

COUNT = range(20)


def first(source, **options):
    return kit.load_task(source, **options).rows[0]


@pytest.mark.parametrize(
    "answer",
    [
        {"target": ["Old Marrow", "Marrow"]},
        {"text": ["Old Marrow", "Marrow"], "answer_start": [0, 4]},
        [{"text": "Old Marrow", "answer_start": 0}, {"text": "Marrow", "answer_start": 4}],
        {"value": "Old Marrow", "aliases": ["Marrow"], "type": "Person"},
    ],
)
def test_accepted_answers_are_taken_out_of_their_wrapper(answer):
    row = first([{"question": f"Who keeps light {n}?", "answers": answer} for n in COUNT])
    assert (row["answer"], row["answers"]) == (["Old Marrow", "Marrow"], answer)


@pytest.mark.parametrize("answer", [{"target": 24, "numbers": [3, 8]}, {"text": "Hi", "to": None}])
def test_any_other_object_stays_whole(answer):
    assert first([{"question": f"Q{n}?", "answer": answer} for n in COUNT])["answer"] == answer


def test_arrows_null_padding_is_no_part_of_an_answer(tmp_path):
    rows = [{"question": f"Q{n}?", "answer": {"ab"[n % 2]: [{"cd"[n % 2]: 1}]}} for n in COUNT]
    (data := datasets.Dataset.from_list(rows)).to_parquet(tmp_path / "rows.parquet")
    for source in (data, datasets.DatasetDict(train=data), tmp_path / "rows.parquet"):
        assert first(source)["answer"] == {"a": [{"c": 1}]}


def test_a_class_label_has_its_name_and_hidden_ones_are_not_tested_on(tmp_path):
    label = datasets.ClassLabel(names=["cold", "hot"])
    features = datasets.Features({"text": datasets.Value("string"), "label": label})

    def part(name, labels):
        cells = {"text": [f"{name} soup {n}" for n in range(len(labels))], "label": labels}
        return datasets.Dataset.from_dict(cells, features=features)

    parts = {"train": part("Pea", [0, 1] * 20), "test": part("Leek", [-1] * 9)}
    parts["train"].to_parquet(tmp_path / "soup.parquet")
    (tmp_path / "soup.json").write_text(json.dumps({k: v.to_list() for k, v in parts.items()}))
    for source, names in (
        (datasets.DatasetDict(parts), {"cold", "hot"}),
        (tmp_path / "soup.parquet", {"cold", "hot"}),
        (tmp_path / "soup.json", {"0", "1"}),
    ):
        assert {row["answer"] for row in kit.load_task(source).splits["test"]} == names


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (["Rome", "Paris"], 1),
        (["A) Rome", "B) Paris"], "B"),
        ({"text": ["Rome", "Paris"], "label": ["A", "B"]}, "B"),
        ({"A": "Rome", "B": "Paris"}, "B"),
        ("['Rome', 'Paris']", "1"),
        ("['Rome' 'Paris']", "2"),
    ],
)
def test_choices_reach_the_prompt_and_an_options_number_becomes_its_letter(choices, answer):
    rows = [{"question": f"Capital {n}?", "choices": choices, "answer": answer} for n in COUNT]
    row = first(rows)
    assert (row["prompt"], row["answer"]) == ("Capital 0?\nA) Rome\nB) Paris", "B")
    assert first(rows, prompt="question")["prompt"] == "Capital 0?"


@pytest.mark.parametrize("kind", [list, np.array])
def test_messages_that_pandas_saved_are_messages(tmp_path, kind):
    chats = [
        [
            {"role": "user", "content": f"What's {n}?\nTell me."},
            {"role": "assistant", "content": "A"},
        ]
        for n in COUNT
    ]
    pd.DataFrame({"messages": map(kind, chats)}).to_csv(tmp_path / "chats.csv", index=False)
    row = first(tmp_path / "chats.csv")
    assert (row["prompt"], row["answer"]) == (chats[0][:1], "A")


@pytest.mark.parametrize(
    ("calling", "result"), [("function_call", "observation"), ("tool_call", "tool_response")]
)
def test_other_tools_roles_become_calls_and_results(calling, result):
    call = {"name": "stock", "arguments": {"of": "quinces"}}

    def chat(n, result=result):
        turns = [("human", f"Shed {n}?"), *[(calling, json.dumps(call))] * 2, (result, "17")]
        return {"conversations": [{"from": a, "value": b} for a, b in [*turns, ("gpt", "17")]]}

    _, asked, told = first(list(map(chat, COUNT)))["prompt"]
    assert [one["function"] for one in asked["tool_calls"]] == [call, call]
    assert (asked["role"], told) == ("assistant", {"role": "tool", "content": "17"})
    with pytest.raises(KitError, match="a message from `narrator`"):
        kit.load_task([chat(n, "narrator") for n in COUNT])


def test_a_first_row_whose_label_recurs_is_no_header(tmp_path):
    rows = "".join(f"Where is my order number {n} now,{['refund', 'late'][n % 2]}\n" for n in COUNT)
    for top, count in (("Hello,refund\n", 21), ("Message,Kind\n", 20)):
        (tmp_path / "m.csv").write_text(top + rows)
        assert len(kit.load_task(tmp_path / "m.csv").rows) == count
