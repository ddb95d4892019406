"""What a step would hold on a card, and how the host's work grows."""

import pytest

from kit.model.attention import TreeAttention
from kit.model.tree import Tree
from tests.scripts import measure_long_reply, meta_memory


@pytest.mark.parametrize(
    ("name", "at_once"), [("Qwen3-0.6B", 48), ("Qwen2.5-1.5B", 64), ("Qwen3-4B", 16)]
)
def test_64_replies_of_1024_tokens_fit_a_t4(name, at_once):
    sampling, update, replies = meta_memory.step(name)
    weights = meta_memory.model_of(name, meta_memory.torch.float16).get_memory_footprint() / 2**30
    assert weights + 1 < min(sampling, update) and max(sampling, update) < 0.9 * 14.7
    assert replies >= at_once


def test_masks_grow_with_the_tokens(policy):
    def size(prompts):
        tree = Tree().add((1, 2, 3, n // 100, n % 100, *range(20)) for n in range(prompts))
        blocks = TreeAttention(tree, 0, (), policy.engine.decoder)._blocks(2**31)
        return sum(block.kept.numel() + block.on_path.numel() for block in blocks)

    assert size(2000) < 10.5 * size(200)


def test_recomputing_activations_raises_the_budget(policy):
    pairs = [((*range(100),), (n,) * 20) for n in range(8)]
    policy.budget.tokens, policy.budget.checkpointed = 125, 1000
    assert len(policy.scorer.batches_for_backward(pairs)) == 8
    policy.scorer.checkpointing = True
    assert policy.scorer.batches_for_backward(pairs) == [pairs]


def test_scoring_a_long_reply_grows_with_its_length_and_not_with_the_vocabulary(
    tiny_model, tmp_path
):
    small, large = (
        measure_long_reply.both_engines(tmp_path / str(words), tiny_model, vocab_size=words)
        for words in (4000, 24_000)
    )
    for few, many in zip(small, large, strict=True):
        short, long = (measure_long_reply.megabytes(few, tokens) for tokens in (2500, 10_000))
        assert short < long < 2 * short + 10_000 * 0.005  # the logits of a few rows are in both
        assert measure_long_reply.megabytes(many, 2500) < 1.5 * short


def test_the_recipe_for_several_cards_fits_them():
    held, *peaks = meta_memory.sharded_step(
        "Qwen3-8B", "Qwen3-4B", meta_memory.A100, 2, 2048, 20_480
    )
    assert 11 < held < min(peaks) and max(peaks) < 0.9 * 80
