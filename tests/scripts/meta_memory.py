"""Works out a step's peak memory on a card, by running the engine on tensors that hold no data.

python -m tests.scripts.meta_memory
"""

import weakref
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from kit.hardware import GIB, Hardware
from kit.model import adapter, attention, build, shards
from kit.model.decode import Grid
from kit.model.engine import Engine
from kit.model.kv_cache import KVCache
from kit.model.sample import Replies
from kit.model.scorer import Scorer
from kit.types import Sampling

T4 = Hardware("Tesla T4", 14.7, (7, 5))
A100 = Hardware("A100", 79.2, (8, 0))
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8),
    "Qwen2.5-1.5B": ("qwen2", 1536, 8960, 28, 12, 2),
    "Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8),
}


class Memory(TorchDispatchMode):
    """Follows the bytes of the meta tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.follow(tree_leaves(result))
        return result

    def follow(self, tensors):
        for tensor in tensors:
            if getattr(tensor, "is_meta", False):
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)

    def _free(self, key):
        self.now -= self.sizes.pop(key)

    def take_peak(self):
        peak, self.peak = self.peak, self.now
        return peak / GIB


def model_of(name, dtype, rank=16):
    kind, *sizes = SHAPES[name]
    shape = dict(zip(_KEYS.split(), sizes, strict=True)) | {"head_dim": 128, "vocab_size": 151_936}
    config = AutoConfig.for_model(kind, tie_word_embeddings=name != "Qwen3-8B", **shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
    adapter.keep_in_fp32(model)
    return model


def _efficient(q, k, v, mask, scale):
    """The kernel that a card takes for a mask. A meta tensor would get the textbook formula."""
    mask = mask.expand(*q.shape[:-1], -1)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, mask, True, scale=scale)[0]


def step(name, card=T4, prompts=8, prompt_tokens=200, replies=8, reply_tokens=1024):
    """Return the GiB that sampling and the update peak at, and how many replies decode at once."""
    dtype, memory = build.DTYPES[card.precision], Memory()
    model = model_of(name, dtype)
    memory.follow(model.parameters())
    starts = [tuple(range(i, i + prompt_tokens)) for i in range(prompts)]
    requests = [(start, seed) for start in starts for seed in range(replies)]
    with memory, mock.patch.object(attention, "scaled_dot_product_attention", _efficient):
        adams = [torch.empty_like(p) for p in [*adapter.parameters(model).values()] * 4]
        engine = Engine(model, dtype, build.can_merge(model, dtype, card))
        engine._watch.changed = lambda: False  # it compares values
        budget = build.budget_for(model, engine, card)
        grid = Grid.of(requests, reply_tokens, budget.grid)
        _decode(engine, grid)
        sampling = memory.take_peak()

        scorer = Scorer(model, engine, budget)
        pairs = [(start, (seed,) * reply_tokens) for start, seed in requests]
        largest = max(scorer.batches_for_backward(pairs), key=len)
        scores = scorer.scores_with_graph(largest)
        torch.autograd.grad(scores.sum(), scorer.parameters)
    del adams
    return sampling, memory.take_peak(), grid.slots * grid.width


@torch.no_grad()
def _decode(engine, grid):
    """Draw the last token of the fullest grid."""
    cells, layers = grid.slots * grid.width, engine.layers(engine.merge)
    cache = KVCache(engine.decoder.shape, grid, engine.dtype, engine.device)
    replies = Replies(grid.slots, grid.width, Sampling(grid.limit), (0,), engine.device)
    positions = cache.begin(replies, cells, grid.limit)
    hidden = engine.decoder.forward(layers, engine.decoder.embed(replies.last), positions, cache)
    replies.draw(hidden, engine.decoder.head, replies.alive)


def sharded_step(student, teacher, card, processes, prompt_tokens, reply_tokens):
    """Return the GiB that a process holds, and that its teacher's pass and its update peak at."""
    dtype, memory = build.DTYPES[card.precision], Memory()
    models = [model_of(name, dtype) for name in (student, teacher)]
    for model in models:
        memory.follow(model.parameters())
    saved = sum(shards.bytes_saved(model, processes) for model in models) / GIB
    pairs = [(tuple(range(prompt_tokens)), (seed,) * reply_tokens) for seed in range(2)]
    with memory, mock.patch.object(attention, "scaled_dot_product_attention", _efficient):
        adams = [torch.empty_like(p) for p in [*adapter.parameters(models[0]).values()] * 5]
        scorers = []
        for model in models:
            engine = Engine(model, dtype, merge=False)
            engine._watch.changed = lambda: False
            scorers.append(Scorer(model, engine, build.budget_for(model, engine, card, processes)))
        peaks = [memory.take_peak()]
        scorers[1].score(pairs)
        peaks.append(memory.take_peak())
        scores = scorers[0].scores_with_graph(max(scorers[0].batches_for_backward(pairs), key=len))
        torch.autograd.grad(scores.sum(), scorers[0].parameters)
    del adams
    return [peak - saved for peak in (*peaks, memory.take_peak())]


def served(name, card, cards, tokens):
    """Return the GiB of weights on each of a server's cards, and how many whole replies fit."""
    model = model_of(name, torch.bfloat16)
    weights, config = model.get_memory_footprint(), model.config
    of_token = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    room = 0.9 * cards * card.memory_gb * GIB - weights
    return weights / cards / GIB, int(room / (of_token * tokens))


if __name__ == "__main__":
    for name in list(SHAPES)[:3]:
        print("{}: sampling {:.1f} GiB, update {:.1f} GiB, {} at once".format(name, *step(name)))
    found = sharded_step("Qwen3-8B", "Qwen3-4B", A100, 2, 2048, 20_480)
    print("The recipe: held {:.1f} GiB, teacher {:.1f} GiB, update {:.1f} GiB".format(*found))
    found = served("Qwen3-8B", A100, 2, 2048 + 20_480)
    print("Its server: {:.1f} GiB of weights a card, {} whole replies at once".format(*found))
