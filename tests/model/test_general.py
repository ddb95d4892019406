"""The general engine's shortcuts change no reply and no gradient."""

import pytest
import torch

from kit.model import adapter, build, general
from kit.types import Sampling
from tests import families, tiny
from tests.model.test_decode import STOP, assert_same, requests_of
from tests.model.test_score import ragged, with_gradient
from tests.policies import load, on_the_general_engine, plainest_engine

OTHERS = {"gpt2": {}, "cohere": {"logit_scale": 0.5}, "phi": {}, "mamba": {"state_size": 4}}
GENERAL = [name for name, family in families.FAMILIES.items() if family[2] == "general"]


@pytest.fixture(scope="module", params=[*GENERAL, *OTHERS])
def model(request, tiny_model, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("model"), request.param
    if name in OTHERS:
        return load(tiny.build(folder, name, tiny_model, **OTHERS[name]))
    return load(families.build(folder, name, tiny_model))


def test_replies_are_those_of_whole_rows_in_any_waves(model):
    requests, sampling = requests_of(0), Sampling(10)
    expected, _ = plainest_engine(model.model).generate(requests, sampling, STOP, model.budget)
    assert_same(model.sampler.draw(requests, sampling, STOP), expected)
    model.budget.cached = 300
    assert_same(model.sampler.draw(requests, sampling, STOP), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_scores_and_gradients_are_those_of_whole_rows(model, checkpointing):
    pairs = sorted(ragged(0))
    scores = model.engine.scores(pairs, 0.8, None, checkpointing)[..., 0]
    found = with_gradient(model, scores)
    expected = with_gradient(model, plainest_engine(model.model).scores(pairs, 0.8)[..., 0])
    assert torch.allclose(found[0], expected[0], atol=1e-3)
    assert (found[1] - expected[1]).norm() < 1e-3 * expected[1].norm()


def test_a_prompt_is_run_once_and_the_head_only_at_replies(policy):
    policy, tokens, logits = on_the_general_engine(policy), [], []
    base = policy.model.get_base_model()
    base.model.embed_tokens.register_forward_hook(lambda _, x, y: tokens.append(x[0].numel()))
    base.lm_head.register_forward_hook(lambda _, x, y: logits.append(y.shape[:2].numel()))
    prompt = (*range(10, 110),)
    drawn = policy.sampler.draw([(prompt, seed) for seed in range(8)], Sampling(5), ())
    policy.scorer.gradient({(prompt, one.ids): torch.tensor([[1.0, 0]] * 5) for one in drawn})
    assert sum(tokens) <= 2 * (100 + 8 * 4) and sum(logits) <= 8 * 5


def test_a_cache_that_is_wrong_is_given_up(policy, monkeypatch):
    real = general._Past.select
    monkeypatch.setattr(general._Past, "select", lambda self, rows: real(self, [0] * len(rows)))
    engine = build.general_engine(policy.model, policy.tokenizer.encode, torch.float32)
    assert (engine.scoring, engine.caches) == ("rows", False)
    assert "for each reply" in engine.fallback and "for each token" in engine.fallback


def test_a_models_own_defaults_dont_bend_its_sampling(tiny_model, tmp_path):
    policy = on_the_general_engine(load(tiny_model))
    expected = policy.sampler.draw(requests_of(0), Sampling(4), ())
    policy.model.generation_config.update(do_sample=True, min_p=0.9, suppress_tokens=[*range(300)])
    assert policy.sampler.draw(requests_of(0), Sampling(4), ()) == expected


def test_past_the_length_at_which_positions_change_the_general_engine_takes_over(
    tiny_model, tmp_path
):
    from tests.policies import ARCHITECTURES

    policy = load(tiny.build(tmp_path, "phi3", tiny_model, **ARCHITECTURES["phi3"]))
    pairs = [((*range(300),), (5, 6, 7))]
    assert policy.engine.name == "fast engine"
    expected = plainest_engine(policy.model).scores(pairs)
    assert torch.allclose(policy.engine.scores(pairs), expected, atol=1e-4)


def test_sampling_from_merged_weights_follows_the_adapter(policy):
    ours, requests = on_the_general_engine(policy), requests_of(0)
    assert ours.engine.merge
    for _ in range(2):
        assert_same(*(one.sampler.draw(requests, Sampling(6), ()) for one in (ours, policy)))
        with policy.model.disable_adapter():
            assert_same(*(one.sampler.draw(requests, Sampling(6), ()) for one in (ours, policy)))
        adapter.assign(policy.model, {n: 2 * w for n, w in adapter.snapshot(policy.model).items()})
