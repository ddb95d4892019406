"""Tools, prefills and media in a user's data, and tasks whose tools are Python functions."""

import json
import sys
from dataclasses import replace

import pytest

import kit
from kit import cli
from kit.messages import call_of, write_reply
from kit.rewards.scoring import as_rewards, score
from kit.rollout import first_prompt, play, samples_of
from kit.tasks.data.dataset import DataWarning
from kit.tools.schemas import schema_of
from kit.train.trajectory import trajectory_of
from kit.types import KitError, Sampling, Scripted
from tests.policies import load

TOOL = 'def stock(shed: int) -> str:\n    """Count crates."""\n    return f"{shed * 11} crates"\n'


def stock(shed: int) -> str:
    """Count crates."""
    return f"{shed * 11} crates"


def transcript(shed):
    return [
        {"role": "user", "content": f"Shed {shed}?"},
        {"role": "assistant", "content": None, "tool_calls": [call_of("stock", {"shed": shed})]},
        {"role": "tool", "tool_call_id": "call00000", "content": "stale"},
        {"role": "assistant", "content": str(shed * 11)},
    ]


ROWS = [{"messages": transcript(shed)} for shed in range(1, 21)]


class Shown:
    """A model that writes the task's demonstrations, or else `text`."""

    def __init__(self, policy, task, text=None):
        self.policy, self.task, self.text = policy, task, text

    def sample(self, queries, n, sampling):
        replies = []
        for query in queries:
            self.policy.check_length(self.policy.renderer.prompt(query), 0, query)
            text = self.text or self.task.demonstrate(query.env, None, True)
            replies.append([self.policy.renderer.reply(query, text)] * n)
        return replies


@pytest.fixture(scope="module")
def policy(tiny_model):
    return load(tiny_model)


def episode_of(policy, task):
    return play(policy, task, [task.problem("train", 0, 0)], Sampling())[0]


def test_a_transcript_is_played_with_the_real_tool_and_its_result_carries_no_loss(policy):
    task = kit.load_task(ROWS, tools=[stock], system="Be brief.")
    episode = episode_of(Shown(policy, task), task)
    answer, trajectory = episode.problem.data["answer"], trajectory_of(episode)

    def text(mask):
        pairs = zip(trajectory.completion, trajectory.mask, strict=True)
        return policy.tokenizer.decode([token for token, kept in pairs if kept == mask])

    assert task.score(episode) == 1
    assert text(1).startswith("<tool_call>") and text(1).endswith(
        f"</tool_call><|end|>{answer}<|end|>"
    )
    assert f"{answer} crates" in text(0) and "crates" not in text(1)
    prompt = policy.tokenizer.decode(list(trajectory.prompt))
    assert "Count crates." in prompt and "Be brief." in prompt and "stale" not in prompt
    assert "passed" in repr(kit.check_task(task, problems=5))


def test_rewards_in_trls_style_see_the_calls_and_results():
    def roles(prompts, completions, calls_made, **_):
        seen.extend([[m["role"] for m in messages] for messages in (*prompts, *completions)])
        return calls_made

    task, seen = kit.load_task(ROWS, tools=[stock]), []
    episode = episode_of(Scripted(lambda env, rng: task.demonstrate(env, rng, True)), task)
    assert list(score(as_rewards([roles]), samples_of(task, episode)).totals) == [1]
    assert seen == [["user"], ["assistant", "tool", "assistant"]]


def test_a_model_that_never_stops_calling_is_cut_short_by_the_limit_or_by_its_length(policy):
    task = kit.load_task(ROWS, tools=[stock], max_tool_calling_iterations=5)
    endless = Shown(policy, task, "<tool_call>oops</tool_call>")
    turns = episode_of(endless, task).turns
    assert (len(turns), turns[-1].step.done, turns[-1].step.info["calls_failed"]) == (6, True, 5)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="outgrew"):
        room = len(turns[2].reply.prompt_ids)
        patch.setattr(policy, "loaded", replace(policy.loaded, max_length=room))
        assert len(episode_of(endless, task).turns) == 3


def test_a_run_from_the_command_finds_its_tool_again(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(TOOL)
    (tmp_path / "sheds.json").write_text(json.dumps(ROWS))
    train = (
        f"train --task sheds.json --tool mine.py:stock --model {tiny_model} --backend transformers "
        "--schedule smoke --demonstrations expert --warm-start-steps 2 --warm-start-batch 2 "
        "--steps 1 --groups 1 --group-size 4 --eval-episodes 0 --max-new-tokens 4 --out run"
    )
    for command in (train, "eval run --eval-episodes 2"):
        monkeypatch.setattr(sys, "argv", ["kit", *command.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert not ended.value.code
    assert set(kit.Run("run").evaluations()["policies"]) >= {"base", "sft", "grpo", "commonest"}
    trained = kit.load_model("run")
    trained("Shed 3?")
    assert "trained with the tools stock" in capsys.readouterr().out
    exported = type(trained.tokenizer).from_pretrained("run/adapter")
    shown = exported.apply_chat_template(transcript(3), [schema_of(stock)], tokenize=False)
    assert "Count crates." in shown and '{"shed": 3}' in shown


def test_a_policy_runs_the_calls_of_each_prompt_that_makes_any(policy, monkeypatch):
    def sample(queries, n, sampling):
        said = (query.messages[-1]["content"] for query in queries)
        texts = (write_reply(transcript(int(s))[1]) if s.isdigit() else f"So {s}" for s in said)
        return [[policy.renderer.reply(*pair)] for pair in zip(queries, texts, strict=True)]

    monkeypatch.setattr(policy, "sample", sample)
    assert policy(["2", "what?", "3"], tools=[stock]) == [
        "So 22 crates",
        "So what?",
        "So 33 crates",
    ]


def test_tool_fields_are_read_as_openai_and_parquet_write_them():
    schema = {"name": "stock", "parameters": {"properties": {"shed": {}, "of": None}}}
    called = {"id": "a", "function": {"name": "stock", "arguments": '{"shed": 1}'}}
    messages = transcript(1)
    messages[0]["tool_calls"], messages[1]["tool_calls"] = None, [called]
    (row,) = kit.load_task([{"messages": messages, "Tools": json.dumps([schema])}]).rows
    question, calling, result = row["prompt"]
    assert question["tools"][0]["function"]["parameters"] == {"properties": {"shed": {}}}
    assert calling["tool_calls"][0]["function"] == {"name": "stock", "arguments": {"shed": 1}}
    assert (result["tool_call_id"], row["answer"]) == ("call00000", "11")
    (row,) = kit.load_task([{"messages": transcript(1)[:2], "tools": "saw, axe"}]).rows
    assert row["prompt"] == transcript(1)[:1] and '{"shed": 1}' in row["answer"]


def test_a_prompt_may_begin_the_reply_but_never_shows_the_answer():
    def last(rows, **options):
        task = kit.load_task(rows, **options)
        return task.rows[0]["prompt"][-1]["content"]

    def chat(asked, begun):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": begun}]

    assert last([{"prompt": chat("2+7?", "It is"), "answer": 9}]) == "It is"
    assert last([{"q": "2+7?", "a": 9}], prompt=chat("{q}", "{q} is")) == "2+7? is"
    assert last([{"prompt": chat("2+7?", "9"), "answer": 9}]) == "2+7?"
    assert last([{"messages": chat("2+7?", "It is 9."), "answer": 9}]) == "2+7?"
    assert last([{"q": "2+7?", "a": 9}], prompt=chat("{q}", "It is {a}.")) == "2+7?"


def test_media_is_named():
    row = {"question": "What?", "answer": 1, "scan": {"bytes": b"\x89PNG"}, "Images": ["a"], "n": 2}
    with pytest.warns(DataWarning, match=r"can't use the column\(s\) scan, Images\. "):
        kit.load_task([row])
    parts = [{"type": "image"}, {"type": "text", "text": "What?"}]
    with pytest.raises(KitError, match="part of the type `image`"):
        kit.load_task([{"prompt": [{"role": "user", "content": parts}]}])


def test_tools_go_with_any_task_of_one_reply():
    task = kit.load_task("lookup", tools=[stock])
    assert first_prompt(task, task.problem("test", 0, 0))[-1]["tools"] == task.toolbox.schemas
    with pytest.raises(KitError, match="several turns"):
        kit.load_task("guess", tools=[stock])
