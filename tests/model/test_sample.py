from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kit.bench.operations import per_token
from kit.model import adapter, engine
from kit.types import KitError, Query, Sampling
from tests import tiny
from tests.policies import load, plainest_engine

PROMPTS = [(5, 6, 7, 8, 9, 10, 11, 12, 13), (5, 6, 7, 40), (90,)]


def ask(text, seed=0):
    return Query([{"role": "user", "content": text}], seed)


@torch.no_grad()
def distribution(policy, tokens, sampling):
    scores = policy.model(input_ids=torch.tensor([tokens])).logits[:, -1]
    scores = TemperatureLogitsWarper(sampling.temperature)(None, scores)
    scores = TopKLogitsWarper(sampling.top_k or 10**6)(None, scores)
    scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return MinPLogitsWarper(sampling.min_p)(None, scores).softmax(-1)[0]


def test_greedy_replies_equal_those_of_generate(architecture):
    policy, requests = load(architecture), [(prompt, 0) for prompt in PROMPTS]
    sampling = Sampling(14, temperature=0)
    plain, _ = plainest_engine(policy.model).generate(
        requests, sampling, policy.renderer.stop, policy.budget
    )
    assert [d.ids for d in policy.sampler.draw(requests, sampling, policy.renderer.stop)] == [
        d.ids for d in plain
    ]


def test_each_sampled_token_comes_from_the_models_distribution_for_its_own_reply(architecture):
    """Replies fork, merge and retire; a wrong cache or mask would show in their entropies."""
    policy, sampling = load(architecture), Sampling(10, top_k=3)
    policy.renderer.stop = frozenset(range(0, 700, 6))
    requests = [(PROMPTS[seed % 5 % 3], seed) for seed in range(20)]
    drawn = policy.sampler.draw(requests, sampling, policy.renderer.stop)
    assert len({len(d.ids) for d in drawn}) > 2
    for (prompt, _), reply in zip(requests, drawn, strict=True):
        with torch.no_grad():
            logits = policy.model(input_ids=torch.tensor([prompt + reply.ids[:-1]])).logits
        logits = logits[0, len(prompt) - 1 :]
        assert (logits.topk(3).indices == torch.tensor(reply.ids)[:, None]).any(1).all()
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        assert reply.entropies == pytest.approx(entropy.tolist(), abs=1e-4)
        assert not set(reply.ids[:-1]) & policy.renderer.stop


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(2, 0.25),
        Sampling(2, 1.3, top_k=5),
        Sampling(2, 0.4, 0.5),
        Sampling(2, 0.8, 0.7, 8),
        Sampling(2, 0.5, min_p=0.2),
    ],
)
def test_pairs_of_tokens_follow_the_models_distribution(policy, sampling):
    policy.renderer.stop, draws = frozenset(), 4000
    drawn = policy.sampler.draw([(PROMPTS[0], seed) for seed in range(draws)], sampling, ())
    counts, first = Counter(d.ids for d in drawn), distribution(policy, PROMPTS[0], sampling)
    second = {a: distribution(policy, (*PROMPTS[0], a), sampling) for a in {a for a, _ in counts}}
    assert all(first[a] * second[a][b] > 0 for a, b in counts)
    common = {
        (a, b): float(first[a] * row[b]) * draws
        for a, row in second.items()
        for b in (first[a] * row * draws > 10).nonzero()[:, 0].tolist()
    }
    observed = [counts[pair] for pair in common]
    observed.append(draws - sum(observed))
    expected = [*common.values(), max(draws - sum(common.values()), 1e-6)]
    assert len(common) > 5
    assert chisquare(observed, expected, sum_check=False).pvalue > 1e-3


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(policy):
    queries = [ask("one", 1), ask("a longer one", 2), ask("one", 3)]
    together = policy.sample(queries, 4, Sampling(6))
    policy.budget.cached = 8
    assert policy.sample(queries, 4, Sampling(6)) == together
    assert together[0] != together[2]


def test_running_out_of_memory_halves_samplings_budget_alone(policy, monkeypatch, capsys):
    queries = [ask(f"question {i}", i) for i in range(8)]
    expected, real = policy.sample(queries, 8, Sampling(6)), engine.KVCache

    def cramped(shape, grid, *rest):
        if grid.slots > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(shape, grid, *rest)

    monkeypatch.setattr(engine, "KVCache", cramped)
    policy.budget.cached, tokens = 1600, policy.budget.tokens
    assert policy.sample(queries, 8, Sampling(6)) == expected
    assert "halved to 400" in capsys.readouterr().out and policy.budget.tokens == tokens


def test_a_conversation_extends_the_ids_that_were_sampled(policy):
    (first,) = policy.sample([ask("Hello")], 1, Sampling(5))[0]
    more = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Again"}]
    ids = policy.renderer.prompt(Query(ask("Hello").messages + more, previous=first))
    before = first.prompt_ids + first.ids
    assert ids[: len(before)] == before
    glue = policy.tokenizer.decode(list(ids[len(before) :]))
    assert glue == "<|end|>\n<|start|>user\nAgain<|end|>\n<|start|>assistant\n"


def test_a_prompt_that_is_too_long_is_refused_and_not_cut(tiny_model):
    with pytest.raises(KitError, match=r"limit of 40.*never cuts"):
        load(tiny_model, max_length=40).sample([ask("word " * 40)], 1, Sampling(5))


def test_a_conversations_next_turn_runs_only_its_new_tokens_until_the_weights_change(
    policy, monkeypatch
):
    lengths, real = [], policy.engine.decoder.forward

    def counted(layers, tokens, *rest):
        lengths.append(len(tokens))
        return real(layers, tokens, *rest)

    def next_turn(between):
        (first,) = policy.sample([ask("Hello " * 30)], 1, Sampling(5))[0]
        more = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Again"}]
        between()
        lengths.clear()
        query = Query(ask("Hello " * 30).messages + more, previous=first)
        (second,) = policy.sample([query], 1, Sampling(5))[0]
        return second, len(first.prompt_ids) + lengths[0] - len(second.prompt_ids)

    monkeypatch.setattr(policy.engine.decoder, "forward", counted)
    cached, rerun = next_turn(lambda: None)
    uncached, some = next_turn(lambda: policy("Something else"))
    assert rerun == 0 < some and cached == uncached
    assert cached.entropy == pytest.approx(uncached.entropy, abs=1e-4)
    other = adapter.fresh(policy.model, 0)
    changed, rerun = next_turn(lambda: adapter.assign(policy.model, other))
    assert lengths[0] == len(changed.prompt_ids)


def test_a_token_of_a_30_layer_model_takes_under_1600_operations_and_one_wait(tiny_model, tmp_path):
    folder = tiny.build(tmp_path, like=tiny_model, num_hidden_layers=30, initializer_range=0.02)
    counts = per_token(load(folder), [(p, s) for p in PROMPTS for s in range(4)])
    assert 600 < counts["operations_per_token"] < 1600 and counts["waits_per_token"] == 1
