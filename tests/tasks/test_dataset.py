import csv
import datetime
import io
import json
import random
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from kit.rewards.scoring import score
from kit.rollout import play, samples_of
from kit.tasks.data import sheets, values
from kit.tasks.data.dataset import DataWarning
from kit.types import KitError, Sampling, Scripted

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "data"
PAIRS = [
    ("Bond's number, in full?", "007"),
    ('Half; as a "fraction"?', "1/2"),
    ("North America,\nin short?", "NA"),
    ("価格は？", "1.10"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def pairs(source, **options):
    return [(row["prompt"], row["answer"]) for row in kit.load_task(source, **options).rows]


def saved(folder, text, name="rows.csv"):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return folder / name


def delimited(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows(rows)
    return out.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    import datasets
    import pandas

    frame = pandas.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "rows.parquet")
    workbook(tmp_path / "rows.xlsx", Notes=[["Read me"]], Data=[["Quiz"], [], ["Q", "A"], *PAIRS])
    sources = [
        ROWS,
        frame,
        frame.to_dict("list"),
        datasets.Dataset.from_list(ROWS),
        tmp_path / "rows.parquet",
        tmp_path / "rows.xlsx",
        saved(tmp_path, delimited([("question", "answer"), *PAIRS], "\t"), "rows.TSV"),
        saved(tmp_path, json.dumps(ROWS, indent=1), "rows.json"),
        saved(tmp_path, json.dumps({"version": 1, "data": ROWS}), "wrapped.json"),
        saved(tmp_path, frame.to_json(), "frame.json"),
        saved(tmp_path, "\n\n".join(map(json.dumps, ROWS)), "rows.jsonl"),
    ]
    for source in sources:
        assert pairs(source) == PAIRS, source


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from([[], [["Questions"]], [["Quiz, week 3; draft", ""], [], ["By", "me"]]]),
    header=st.sampled_from([("question", "answer"), ("PROMPT", " Final Answer "), None]),
    blank=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(
    tmp_path_factory, separator, mark, title, header, blank
):
    top = [*title, header] if header else title[:1] * (title != [["Questions"]])
    text = mark + delimited([*blank, *top, *PAIRS[:2], *blank, *PAIRS[2:], *blank], separator)
    assert pairs(saved(tmp_path_factory.getbasetemp(), text)) == PAIRS


def test_a_total_is_skipped_but_a_first_question_without_an_answer_is_not(tmp_path):
    with pytest.warns(DataWarning, match="No answer"):
        task = kit.load_task(saved(tmp_path, "Why?\t\nOne?\t1\nTwo?\t2\nTotal\t3\n", "a.tsv"))
    assert [row["prompt"] for row in task.rows] == ["Why?", "One?", "Two?"]
    assert "Skipped line 4: 'Total 3'." in task.notes


def test_a_markdown_fence_is_no_row(tmp_path):
    text = delimited([("question", "answer"), *PAIRS])
    assert pairs(saved(tmp_path, f"```csv\n{text}```\n")) == PAIRS


@pytest.mark.parametrize(
    "shape",
    [
        "```jsonl\n{0}\n{1}\n```\n",
        "Here are your rows:\n\n```json\n{0}\n```\nAnd more:\n~~~\n{1}\n~~~\nEnjoy!",
        "{0}\n```\n{1}\n```",
    ],
)
def test_json_lines_are_read_from_inside_a_fence(tmp_path, shape):
    lines = [json.dumps(row) for row in ROWS]
    text = shape.format(lines[0], "\n".join(lines[1:]))
    assert pairs(saved(tmp_path, text, "a.jsonl")) == PAIRS


def test_excels_separator_hint_is_followed_and_is_no_row(tmp_path):
    task = kit.load_task(saved(tmp_path, "sep=:\r\nquestion:answer\r\na,b:1\r\n"))
    assert (task.as_read(), task.notes) == ([{"prompt": "a,b", "answer": "1"}], [])


def test_numbers_stay_as_they_were_typed(tmp_path):
    line = '{"question": "q", "answer": 1.10}\n{"question": "r", "answer": 0}'
    assert pairs(saved(tmp_path, line, "a.jsonl")) == [("q", "1.10"), ("r", "0")]
    cells = [(7, "000"), (0.5, "# ?/?"), (0.25, "0%"), (18, "General"), (0.1 + 0.2, "General")]
    cells.append((datetime.date(2024, 1, 2), "yyyy-mm-dd"))
    rows = [[f"q{i}", value] for i, (value, _) in enumerate(cells)]
    book = workbook(tmp_path / "a.xlsx", Data=[["question", "answer"], *rows])
    for row, (_, shape) in enumerate(cells, 2):
        book["Data"].cell(row, 2).number_format = shape
    book.save(tmp_path / "a.xlsx")
    answers = [answer for _, answer in pairs(tmp_path / "a.xlsx")]
    assert answers == ["007", "1/2", "25%", "18", "0.3", "2024-01-02"]


def test_a_prompt_can_span_columns():
    rows = [{"Body": "Al has {2}.", "Question": "How many?", "Answer": 2.0}]
    assert pairs(rows) == [("Al has {2}.\nHow many?", "2.0")]
    template = r"{question} {Body} Use \boxed{x} or {{this}}."
    assert pairs(rows, prompt=template)[0][0] == r"How many? Al has {2}. Use \boxed{x} or {this}."
    chat = [{"role": "user", "content": "Q: {Question}"}]
    assert pairs(rows, prompt=chat)[0][0] == [{"role": "user", "content": "Q: How many?"}]


def test_a_conversations_last_reply_is_the_answer_and_is_not_shown():
    asked = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    messages = [*asked, {"role": "assistant", "content": "Hello"}]
    assert pairs([{"messages": messages}]) == [(asked, "Hello")]
    assert pairs([{"messages": json.dumps(messages)}]) == [(asked, "Hello")]


def test_a_row_is_a_one_reply_episode_whose_columns_reach_rewards():
    rows = [{"question": f"{n}+1?", "answer": n + 1, "Topic": "sums"} for n in range(30)]
    task = kit.load_task(rows, system="Add.", columns={"solution": "answer"})
    expert = Scripted(lambda env, rng: task.demonstrate(env, rng, True))
    (episode,) = play(expert, task, [task.problem("test", 0, 0)], Sampling())
    (sample,) = samples_of(task, episode)

    def mine(completion, solution, topic):
        return completion == solution and topic == "sums"

    assert sample.prompt[0] == {"role": "system", "content": "Add."}
    assert (task.score(episode), score([mine], [sample]).totals) == (1, [1])


def test_format_demonstrations_come_from_training_rows_only():
    rows = [{"question": f"q{n}", "answer": f"Work.\n#### {n}"} for n in range(20)]
    task, rng = kit.load_task(rows), random.Random(0)
    env = task.start(task.problem("train", 0, 0))
    shown = {task.demonstrate(env, rng, False) for _ in range(300)}
    assert shown == {row["answer"].removeprefix("Work.\n") for row in task.splits["train"]}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 25), st.sampled_from(["Is {}?", "IS  {}? "])), min_size=1))
def test_a_prompt_is_in_one_split_whatever_the_order(drawn):
    rows = [{"question": shape.format(n), "answer": n} for n, shape in drawn]

    def homes(rows):
        splits = kit.load_task(rows).splits
        return [{row["answer"] for row in split} for split in splits.values()]

    assert sum(map(len, homes(rows))) == len({n for n, _ in drawn})
    assert homes(rows) == homes(rows[::-1])


def test_a_sources_test_split_is_kept_and_taken_out_of_training():
    task = kit.load_task({"train": ROWS, "test": ROWS[:1]})
    assert [row["answer"] for row in task.splits["test"]] == ["007"]
    assert "007" not in [row["answer"] for row in task.splits["train"] + task.splits["validation"]]


def test_a_question_under_two_system_messages_stays_in_one_split():
    systems = ("Be brief.", "Be kind.", "")
    rows = [{"system": s, "question": f"{n}+7?", "answer": n} for n in range(60) for s in systems]
    homes = [{row["answer"] for row in split} for split in kit.load_task(rows).splits.values()]
    assert [len(home) for home in homes] == [45, 3, 12]
    task = kit.load_task({"train": rows[::3], "test": rows[1:30:3]})
    assert min(int(row["answer"]) for row in task.splits["train"]) >= 10


def test_rows_of_a_sources_test_split_are_held_out_only_with_an_answer():
    test = [{"question": f"t{n % 8}", "answer": n if n % 2 or n == 8 else None} for n in range(9)]
    with pytest.warns(DataWarning, match="In the test split: No answer"):
        task = kit.load_task({"train": ROWS, "test": test})
    assert sorted(row["answer"] for row in task.splits["test"]) == ["1", "3", "5", "7", "8"]


@pytest.mark.parametrize(("odd", "accuracy"), [([], "auto"), ([" "], "auto"), ("n/a", "numeric")])
def test_a_reply_that_is_always_right_is_marked_so_beside_unusable_answers(odd, accuracy):
    rows = [{"question": f"q{n}", "answer": 7 if n % 2 else odd} for n in range(60)]
    with pytest.warns(DataWarning):
        task = kit.load_task(rows, accuracy=accuracy)
    assert set(kit.evaluate(Scripted(lambda env, rng: "7"), task).scores) == {1}


def test_of_several_accepted_answers_the_first_is_demonstrated():
    task = kit.load_task([{"question": f"q{n}", "answer": ["NYC", "New York"]} for n in range(5)])
    assert task.demonstrate(task.start(task.problem("train", 0, 0)), random.Random(), True) == "NYC"
    assert "alternatives" in task.describe()


def test_long_prompts_are_reported_and_never_cut():
    rows = [*ROWS, {"question": "x" * 5000, "answer": "1"}]
    with pytest.warns(DataWarning, match="4,000 characters, kept whole: data row 5"):
        assert pairs(rows)[-1] == ("x" * 5000, "1")
    with pytest.warns(DataWarning, match="Left out .* 100 characters: data row 5"):
        assert pairs(rows, max_prompt_chars=100) == PAIRS


def test_rows_without_an_answer_train_but_are_not_held_out():
    rows = ROWS + [{"question": f"open {n}", "answer": ""} for n in range(40)]
    with pytest.warns(DataWarning, match="No answer"):
        task = kit.load_task(rows)
    assert task.size("train") == 42
    assert all(row["answer"] for row in task.splits["test"])


def test_the_fingerprint_follows_the_rows_and_the_source_rebuilds_the_task(tmp_path):
    path = saved(tmp_path, json.dumps(ROWS), "rows.json")
    task = kit.load_task(path, system="Hi")
    assert (
        kit.load_task(task.source["source"], **task.source["options"]).fingerprint
        == task.fingerprint
    )
    path.write_text(path.read_text().replace("007", "008"))
    assert kit.load_task(path, system="Hi").fingerprint != task.fingerprint


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("a.csv", "front,back\nx,y\n", {}, "columns front, back. Which is the prompt"),
        ("a.csv", "question,problem\nx,y\n", {}, "question or problem"),
        ("a.csv", "question,label,output\nx,y,z\n", {}, "label or output"),
        ("a.csv", "question,answer\nx,y\n", {"prompt": "{Qestion}"}, "no column `Qestion`"),
        ("a.csv", "question,answer\nx,1\nx, y,2\n", {}, "line 3, has 3 cells"),
        ("a.csv", 'question,answer\n"x,1\ny,2\n', {}, "line 2.*unmatched"),
        ("a.csv", "question,answer,answer\nx,1,2\n", {}, "two columns named"),
        ("a.csv", "question,answer\n", {}, "no rows"),
        ("a.csv", "", {}, "no rows"),
        ("a.csv", "question,answer\nx,1\n", {"held_out": 5}, "leaves none"),
        ("a.csv", "question,answer\nx,1\n", {"promt": "x"}, "options are: prompt"),
        ("a.jsonl", '{"question": "x"}\n{"question": }', {}, "line 2"),
        ("a.json", "[1, 2]", {}, "row 1, is a int"),
        ("a.jsonl", '```\n{"question": "x"}\n{"question": }\n```', {}, "line 3"),
        ("a.jsonl", '{"question": "x"}\n{"question": "\\ud83d"}', {}, "row 2, .*surrogate"),
        ("a.json", '[{"question": "x", "\\udc00": 1}]', {}, "row 1, .*surrogate"),
        ("a.tsv", 'prompt\n[{"role": "user", "content": "\\ud83d"}]', {}, "surrogate"),
        ("a.csv", "question,answer\nx,1\n", {"system": "\udc80"}, "`system`.*surrogate"),
        pytest.param("a.json", "[" * 10**5, {}, "nests too deeply", id="deep"),
        pytest.param("a.json", '{"q": %s}' % ("[" * 600 + "]" * 600), {}, "nests too", id="cell"),
        pytest.param("a.tsv", 'prompt\n[{"role": ' + "[" * 10**5, {}, "isn't JSON", id="chat"),
        ("a.xlsx", "text", {}, "not an xlsx"),
        ("a.parquet", "text", {}, "not a Parquet"),
        ("a.pdf", "text", {}, "Save it as one of"),
    ],
)
def test_what_is_unclear_or_broken_names_its_cause(tmp_path, name, text, options, cause):
    with pytest.raises(KitError, match=cause):
        kit.load_task(saved(tmp_path, text, name), **options)


def test_a_missing_oversized_or_legacy_file_names_its_cause(tmp_path):
    with pytest.raises(KitError, match="no file data/missing"):
        kit.load_task("data/missing.csv")
    path = tmp_path / "a.csv"
    path.write_bytes("question\ncafé".encode("cp1252"))
    with pytest.raises(KitError, match="CSV UTF-8"):
        kit.load_task(path)
    with path.open("wb") as file:
        file.truncate(values.MAX_BYTES + 1)
    with pytest.raises(KitError, match="limit is 512 MiB"):
        kit.load_task(path)


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.csv", "question,answer\n", "What is it?,1\n"),
        ("a.jsonl", "", '{"question": "q"}\n'),
        ("a.json", '{"data": [', '{"question": "q"}, '),
    ],
)
def test_too_many_rows_are_refused_before_the_broken_end_is_reached(
    tmp_path, monkeypatch, name, start, row
):
    monkeypatch.setattr(values, "MAX_ROWS", 100)
    end = b"}" if name == "a.json" else b"\xff"
    (tmp_path / name).write_bytes((start + row * 5000).encode() + end)
    with pytest.raises(KitError, match="more rows than the limit of 100"):
        kit.load_task(tmp_path / name)


def rezipped(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(copy := path.with_name("copy.xlsx"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return copy


@pytest.mark.parametrize(
    ("module", "limit", "value", "cause"),
    [
        (values, "MAX_ROWS", 100, "more rows than"),
        (values, "MAX_BYTES", 100_000, "Unpacked"),
        (sheets, "MAX_CELLS", 200, "more than 200 cells"),
    ],
)
def test_too_big_a_sheet_is_refused_before_its_broken_end_is_reached(
    tmp_path, monkeypatch, module, limit, value, cause
):
    workbook(tmp_path / "a.xlsx", Data=[["question", "answer"]] + [["q", 1]] * 1500)
    cut = rezipped(tmp_path / "a.xlsx", lambda name, data: data.replace(b"</sheetData>", b"<"))
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(KitError, match=cause):
        kit.load_task(cut)


@pytest.mark.parametrize("part", ["sheet1.xml", "workbook.xml", "styles.xml", "Types].xml"])
def test_a_workbook_with_a_damaged_part_says_so(tmp_path, part):
    workbook(tmp_path / "a.xlsx", Data=[["question", "answer"], *PAIRS])
    cut = rezipped(tmp_path / "a.xlsx", lambda n, data: data[:-200] if n.endswith(part) else data)
    with pytest.raises(KitError, match="damaged"):
        kit.load_task(cut)


def test_a_streamed_dataset_says_how_to_take_rows_from_it():
    import datasets

    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    for source in (stream, datasets.IterableDatasetDict(train=stream)):
        with pytest.raises(KitError, match="is streamed"):
            kit.load_task(source)
    assert pairs(list(stream.take(10_000))) == PAIRS


def test_a_large_dataset_holds_out_no_more_than_it_needs():
    task = kit.load_task([{"question": f"{n} + 1?", "answer": n + 1} for n in range(12_000)])
    assert [task.size(split) for split in task.splits] == [10_800, 200, 1000]


def test_cells_stay_text_in_the_notebook():
    page = kit.load_task([{"<i>": 1, "question": "<script>", "answer": "<img>"}])._repr_html_()
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<script>", "<img>", "<i>"))


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")
@pytest.mark.parametrize(
    ("name", "count", "start", "answer"),
    [
        ("gsm8k_train_200.jsonl", 200, "Natalia", "72"),
        ("mgsm_ja.tsv", 250, "ジャネット", "18"),
        ("svamp.json", 1000, "Each pack", "51"),
    ],
)
def test_published_files_load_and_pass_the_audit(name, count, start, answer):
    task = kit.load_task(SAMPLES / name)
    assert (len(task.rows), task.rows[0]["prompt"][: len(start)]) == (count, start)
    assert kit.rewards.accuracy(answer, task.rows[0]["answer"]) == 1
    assert all(kit.rewards.numeric(row["answer"], row["answer"]) == 1 for row in task.rows)
    assert not kit.audit(task).findings
