import sys
from types import SimpleNamespace

import pytest

import kit
from kit.notebook.players import opponents
from kit.notebook.playground import Playground
from kit.tasks.guess import GuessTask
from kit.types import Sampling, Scorecard, Scripted


def opened(task, policy=None, run=None):
    return Playground(task, opponents(task, policy, run), Sampling(12, temperature=0))


def test_baselines_play_the_same_problem_and_another_problem_starts_afresh():
    board = opened(kit.load_task("layout"))
    board.buttons["Play to the end"].click()
    played = {player.name: [turn.reply.text for turn in player.turns] for player in board.players}
    assert played["You"] == [] and played["nothing"] == ["finalize"] and len(played["greedy"]) > 1
    assert board.buttons["Step"].disabled
    board.number.value = 5
    assert {(player.problem.index, player.turns) for player in board.players} == {(4, ())}


def test_a_typed_reply_that_is_refused_says_why():
    board = opened(kit.load_task("layout"), {})
    board.reply.value = "align nowhere"
    board.buttons["Apply"].click()
    assert "Refused: no such element" in board.cards["text/html"]


def test_a_repeated_reply_is_shown_once_with_its_count():
    board = opened(kit.load_task("layout"), Scripted(lambda env, rng: "no idea"))
    board.buttons["Play to the end"].click()
    assert board.cards["text/html"].count("no idea") == 1
    assert f"×{len(board.players[1].turns)}" in board.cards["text/html"]


def test_a_text_task_is_scored_by_its_rewards():
    task = kit.load_task([{"prompt": f"What is {n} - {n} + 7?", "answer": "7"} for n in range(40)])
    board = opened(task, Scripted(lambda env, rng: "8"))
    board.reply.value = "7"
    board.buttons["Apply"].click()
    board.buttons["Step"].click()
    yours, models = board.cards["text/html"].split('class="kit-card"')[1:]
    assert "+1.000" in yours and "+0.000" in models


def test_any_task_can_offer_a_menu_and_a_scorecard():
    class Rated(GuessTask):
        def reply_menu(self, env):
            return {"digits": [str(digit) for digit in env.digits]}

        def scorecard(self, env):
            return Scorecard(0.25, {"luck": 0.5}, f"hint: {env.hint}", "", 1)

    board = opened(Rated(), {})
    board.choice.value = str(board.players[0].problem.data["secret"])
    board.buttons["Apply"].click()
    assert (
        "Critic: hint: Right." in board.cards["text/html"] and "0.250" in board.cards["text/html"]
    )


def test_a_policy_that_fails_is_reported_in_the_playground():
    board = opened(kit.load_task("layout"), Scripted(lambda env, rng: 1 / 0))
    board.buttons["Step"].click()
    assert "ZeroDivisionError" in board.message.value


def test_mistakes_name_their_cause(tmp_path):
    with pytest.raises(kit.KitError, match="needs a notebook"):
        kit.playground()
    with pytest.raises(kit.KitError, match="task comes first"):
        kit.playground(Scripted(lambda env, rng: ""))
    with pytest.raises(kit.KitError, match="can't read problems of your own"):
        kit.playground(GuessTask(), pages="pages.json")
    with pytest.raises(kit.KitError, match="also pass its model"):
        opponents(kit.load_task("layout"), None, tmp_path)


def test_each_stage_of_a_run_plays_as_it_did_when_evaluated(trained_run):
    board = opened(kit.load_task("layout"), kit.load_model(trained_run), trained_run)
    board.buttons["Step"].click()
    assert [player.name for player in board.players] == ["You", "Base", "SFT", "GRPO"]
    replies = [player.turns[0].reply.text for player in board.players[1:]]
    saved = [kit.Run(trained_run).episodes(name)[0] for name in ("base", "sft", "grpo")]
    assert replies == [episode["turns"][0]["reply"] for episode in saved]
    assert replies[0] != replies[1]
    with pytest.raises(kit.KitError, match="trained on layout, not guess"):
        opponents(GuessTask(), board.policies["Base"].model, trained_run)


def test_without_controls_each_turn_is_shown_at_once_and_a_stop_is_quiet(monkeypatch):
    module, shown = sys.modules[Playground.__module__], []

    def publish(bundle, display_id):
        shown.append(bundle["text/plain"])
        return SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/plain"]))

    def reply(env, rng):
        if len(shown) == 2:
            raise KeyboardInterrupt
        return "no idea"

    monkeypatch.setattr(module, "in_notebook", lambda: True)
    monkeypatch.setattr(module, "publish", publish)
    with pytest.raises(KeyboardInterrupt) as stop:
        kit.playground(kit.load_task("layout"), {"mine": Scripted(reply)}, controls=False)
    assert shown == ["", "mine: no idea"] and stop.value._render_traceback_() == ["Stopped."]
