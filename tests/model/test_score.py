import random

import pytest
import torch

from kit.model import adapter, linear, products
from kit.model.batching import packed
from kit.model.engine import Engine
from kit.model.families import FAMILIES
from kit.model.sampler import Recording
from kit.model.tree import Tree
from kit.types import Sampling
from tests.policies import ARCHITECTURES, load, on_the_general_engine, plainest_engine


def ragged(seed, longest=30):
    """Prompts that share a start, with replies of unequal length that repeat and overlap."""
    rng = random.Random(seed)

    def tokens(most, kinds=300):
        return tuple(rng.randrange(3, 3 + kinds) for _ in range(rng.randint(1, most)))

    system = tokens(8)
    prompts = [system + tokens(longest), system + tokens(longest), tokens(longest), system]
    return [(prompt, tokens(9, kinds=3)) for prompt in prompts for _ in range(6)]


def with_gradient(policy, scores):
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(
        (scores * weights).sum(), list(adapter.parameters(policy.model).values())
    )
    return scores.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_same(policy, pairs, fast, temperature):
    scores, gradient = with_gradient(policy, fast)
    expected, wanted = with_gradient(
        policy, plainest_engine(policy.model).scores(pairs, temperature)[..., 0]
    )
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    assert wanted.norm() > 0
    assert (gradient - wanted).norm() < 1e-4 * wanted.norm()


def test_every_served_architecture_is_tested():
    with_pictures = {"qwen2_5_vl_text", "qwen3_vl_text"}  # in test_vision.py
    assert set(FAMILIES) == set(ARCHITECTURES) | with_pictures


def sampled(policy, prompts, sampling):
    requests = [(prompt, seed) for seed, prompt in enumerate(prompts)]
    recording = Recording(keep_graph=True)
    drawn = policy.sampler.draw(requests, sampling, policy.renderer.stop, recording)
    (work,) = recording.work
    assert work.has_graph
    return [(prompt, d.ids) for prompt, d in zip(prompts, drawn, strict=True)], work


@pytest.mark.parametrize("longest", [30, 500])
def test_fast_log_probs_and_gradients_equal_the_plain_ones(architecture, longest):
    policy, pairs = load(architecture), ragged(longest, longest)
    assert "fast engine" in repr(policy)
    assert_same(policy, pairs, policy.engine.scores(pairs, 0.7)[..., 0], 0.7)


def test_entropies_and_their_gradient_equal_the_plain_ones(architecture):
    policy, pairs = load(architecture), ragged(0)
    (ours, gradient), (plain, wanted) = (
        with_gradient(policy, engine.scores(pairs, 0.7, entropy="gradient")[..., 1])
        for engine in (policy.engine, plainest_engine(policy.model))
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    assert (gradient - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("plain", [False, True])
def test_the_samplers_own_scores_are_the_scorers_but_for_an_environments_tokens(policy, plain):
    policy, recording = on_the_general_engine(policy) if plain else policy, Recording()
    sampling = Sampling(4, 0.7, top_k=9)
    (first,) = policy.sampler.draw([((5, 6), 0)], sampling, (699,), recording)
    (second,) = policy.sampler.draw([((5, 6, *first.ids, 7), 1)], sampling, (699,), recording, True)
    pair, mask = ((5, 6), (*first.ids, 7, *second.ids)), [1] * 4 + [0] + [1] * 4
    wanted = policy.scorer.score([pair], 0.7)[pair] * torch.tensor(mask)[:, None]
    torch.testing.assert_close(recording.scores(pair, mask), wanted, atol=1e-4, rtol=0)
    assert recording.scores(pair) is None


def test_no_log_probability_is_above_0_in_half_precision(tiny_model):
    policy = load(tiny_model, precision="bf16")
    requests = [((5 + n, 6, 7), 0) for n in range(50)]
    likeliest = policy.sampler.draw(requests, Sampling(1, 0), ())
    pairs = [(prompt, reply.ids) for (prompt, _), reply in zip(requests, likeliest, strict=True)]
    assert -0.01 < max(s[0, 0] for s in policy.scorer.score(pairs, 0.02).values()) <= 0


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("onednn", {False, torch.backends.mkldnn.is_available()})
def test_each_way_of_multiplying_agrees_and_gradients_flow_through_prompts_run_earlier(
    architecture, merge, onednn, monkeypatch
):
    monkeypatch.setattr(products, "_ONEDNN", onednn)
    policy, pairs = load(architecture), ragged(merge + 2 * onednn)
    engine = Engine(policy.model, torch.float32, merge)
    _, work = engine.generate(
        [(p, 0) for p, _ in pairs], Sampling(2), (), policy.budget, None, True
    )
    assert work.has_graph and "fast engine" in repr(policy)
    assert_same(policy, pairs[3:], engine.scores(pairs[3:], 1.0, work)[..., 0], 1.0)


@pytest.mark.parametrize("stranger", [False, True])
def test_replies_just_drawn_are_scored_without_redoing_their_products(
    architecture, stranger, monkeypatch
):
    policy = load(architecture)
    policy.renderer.stop = frozenset(range(0, 300, 5))
    pairs, work = sampled(policy, [prompt for prompt, _ in ragged(0)], Sampling(20, top_k=3))
    pairs = pairs[:2:-1]
    assert len({len(reply) for _, reply in pairs}) > 1
    pairs += [(pairs[0][0], (4, 4, 4))] * stranger

    calls, product = [], linear.Merged.product
    monkeypatch.setattr(linear.Merged, "product", lambda *args: calls.append(1) or product(*args))
    scores = policy.engine.scores(pairs, 1.0, work)[..., 0]
    assert bool(calls) == stranger
    assert_same(policy, pairs, scores, 1.0)


def test_work_from_other_weights_isnt_reused(policy):
    pairs, work = sampled(policy, [(5, 6, 7)] * 3, Sampling(4))
    adapter.assign(policy.model, {n: w * 2 for n, w in adapter.snapshot(policy.model).items()})
    assert_same(policy, pairs, policy.engine.scores(pairs, 1.0, work)[..., 0], 1.0)


def test_replies_of_one_token_need_only_the_prompts(policy):
    pairs, work = sampled(policy, [(5, 6, 7)] * 2, Sampling(1))
    assert_same(policy, pairs, policy.engine.scores(pairs, 1.0, work)[..., 0], 1.0)


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"load_in_4bit": True}])
def test_the_fast_engine_serves_half_precision_and_4_bits(tiny_model, options):
    policy, pairs = load(tiny_model, **options), ragged(0)
    _, gradient = with_gradient(policy, policy.engine.scores(pairs)[..., 0])
    assert "fast engine" in repr(policy)
    _, wanted = with_gradient(policy, plainest_engine(policy.model).scores(pairs, 1.0)[..., 0])
    assert torch.cosine_similarity(gradient, wanted, dim=0) > 0.99
    assert {p.dtype for p in adapter.parameters(policy.model).values()} == {torch.float32}


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once_and_batches_fit(seed):
    sequences = [prompt + reply for prompt, reply in ragged(seed)]
    tree = Tree().add(sequences)
    assert len(tree) == len({s[: i + 1] for s in sequences for i in range(len(s))})
    assert all(tuple(tree.tokens[n] for n in tree.paths[s]) == s for s in sequences)
    batches = list(packed(sequences, 50))
    assert [i for batch in batches for i in batch] == list(range(len(sequences)))
    assert all(len(Tree().add(sequences[i] for i in batch)) <= 50 for batch in batches)


@pytest.mark.parametrize(("gap", "factor"), [(0.0, 1.0), (-0.5, 0.6065), (3.0, 2.0)])
def test_a_token_is_weighed_by_its_truncated_ratio_to_the_samplers(policy, gap, factor):
    pair = ((5, 6, 7), (8, 9, 10))
    sampled = policy.scorer.score([pair])[pair].clone()
    sampled[1, 0] -= gap
    weights = torch.tensor([[1.0, 0], [1, 0], [1, 0]])
    found, _ = policy.scorer.gradient({pair: weights}, sampled={pair: sampled})
    assert torch.cat(policy.scorer.gaps).tolist() == pytest.approx([0, abs(gap), 0], abs=1e-4)
    weights[1, 0] = factor
    expected, _ = policy.scorer.gradient({pair: weights})
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_long_reply_has_its_masks_made_as_they_are_needed(tiny_model, monkeypatch):
    monkeypatch.setattr("kit.model.attention._SHORT", 8)
    policy, pairs = load(tiny_model), ragged(0, 200)
    assert_same(policy, pairs, policy.engine.scores(pairs)[..., 0], 1.0)
