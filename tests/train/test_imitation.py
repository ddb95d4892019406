"""Where a whole group fails, GRPO can learn from the true reply, and its result says so."""

import pytest

import kit
from kit.evaluation.aids import aids_of
from kit.types import Query

SIZES = {"groups": 2, "group_size": 4, "max_new_tokens": 4, "eval_episodes": 0, "steps": 3}
SIZES |= {"validate_every": 0, "warmup_steps": 0, "learning_rate": 1e-2, "exploration": "off"}
TRUE = "a quite unlikely reply"


@pytest.fixture(scope="module")
def policy(tiny_model):
    return kit.load_model(tiny_model, backend="transformers", lora_rank=2)


def table():
    return kit.load_task([{"text": f"Case {n}", "answer": TRUE} for n in range(30)])


def likelihood(policy):
    reply = policy.renderer.reply(Query([{"role": "user", "content": "Case 1"}]), TRUE)
    pair = reply.prompt_ids, reply.ids
    return float(policy.scorer.score([pair])[pair][:, 0].sum())


def never(completion):
    return 0.0


def test_it_teaches_what_no_sample_found_unless_the_rewards_dont_pay_for_it(policy, tmp_path):
    def trained(name, rewards=None, **settings):
        run = kit.Run(tmp_path / name, schedule="smoke", **SIZES, **settings)
        kit.grpo(policy, table(), run, rewards=rewards)
        return likelihood(policy), run

    (plain, without), (helped, run) = trained("plain"), trained("helped", imitation=True)
    assert helped > plain + 1
    assert [(row["groups/imitated"], row["reward"]) for row in run.metrics()] == [(2, 0)] * 3
    assert "true reply" in str(aids_of(run.record, warm_started=False))
    assert "true reply" not in str(aids_of(without.record, warm_started=False))
    assert trained("unpaid", [kit.Reward(never, success=1)], imitation=True)[0] == plain


@pytest.mark.parametrize(("given", "is_on"), [({}, True), ({"warm_start_steps": 0}, False)])
def test_the_plan_keeps_it_out_of_a_run_that_learns_from_rewards_alone(
    policy, tmp_path, given, is_on
):
    kit.plan(policy, table(), run := kit.Run(tmp_path, **SIZES, **given))
    assert run.config.imitation == is_on
