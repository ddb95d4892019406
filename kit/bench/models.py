"""Random-weight models of real shapes, so that a machine can be measured offline."""

from __future__ import annotations

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

_SMALL = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHAPES: dict[str, dict[str, Any]] = {
    "random-135m": {  # SmolLM2-135M
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "random-0.5b": {  # Qwen2.5-0.5B
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "random-small": {"model_type": "llama", **_SMALL},
    "random-small-qwen2": {"model_type": "qwen2", **_SMALL},
}

# Adds no tokens, so that a prompt is exactly as long as asked and shares nothing with another.
BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def _tokenizer(size: int) -> Any:
    """A byte-level BPE, as Qwen2 must have, whose tokens are " a", " b", ... " aa", " ab", ..."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    first = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = (word for n in count(1) for word in product(ascii_lowercase, repeat=n))
    words = ["Ġ" + "".join(word) for word in islice(spellings, size - len(first))]  # Ġ is a space
    vocabulary = {token: number for number, token in enumerate(first + words)}
    bpe = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<pad>",
        chat_template=BARE_TEMPLATE,
    )


def resolve(name: str, scratch: Path) -> str:
    """Return a model's name as it is, or build the random one that it names."""
    folder = scratch / name
    if name not in SHAPES or folder.exists():
        return str(folder) if name in SHAPES else name
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    _tokenizer(SHAPES[name]["vocab_size"]).save_pretrained(folder)
    config = AutoConfig.for_model(
        **SHAPES[name],
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        bos_token_id=None,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
