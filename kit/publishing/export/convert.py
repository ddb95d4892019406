"""Write a merged Transformers model as a GGUF file, the format of llama.cpp."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from kit.model import families
from kit.model.renderer import Renderer
from kit.publishing.export.vocabulary import add_vocabulary, splitter_of

_ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "gemma": MODEL_ARCH.GEMMA,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
}
# llama.cpp has sliding windows for these alone. Every nth of their layers has full attention.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6}


def obstacle(config: Any, tokenizer: Any) -> str | None:
    """Say why a model can't be converted, if it can't."""
    kind = config.model_type
    if kind not in _ARCHITECTURES:
        return f"the kit converts {', '.join(_ARCHITECTURES)}, but its architecture is {kind}"
    if getattr(config, "quantization_config", None):
        return "its base model's weights are quantised already"
    if not splitter_of(tokenizer):
        return "the kit doesn't know llama.cpp's name for its kind of tokenizer"
    scaling = _rope(config, "full_attention")["rope_type"]
    if scaling not in ("default", "linear") and (scaling, kind) != ("llama3", "llama"):
        return f"the kit doesn't convert its RoPE scaling, {scaling}"
    if every := _FULL_ATTENTION_EVERY.get(kind):
        full = [layer == "full_attention" for layer in families.layer_types(config)]
        usual = [(n + 1) % every == 0 for n in range(len(full))]
        if full != usual or config.query_pre_attn_scalar != config.head_dim:
            return f"its attention differs from that of the small {kind} models"
    return None


def weight_bytes(config: Any, quantization: str) -> int:
    """Return the size of the weights in the file, without loading them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    total = 0
    for weight in model.parameters():
        block, size = gguf.GGML_QUANT_SIZES[_type_of(weight.shape, quantization)]
        total += weight.numel() // block * size
    return total


def context_length(config: Any) -> int:
    """Return how many tokens llama.cpp treats as Transformers does."""
    slides = "sliding_attention" in families.layer_types(config)
    if slides and config.model_type not in _FULL_ATTENTION_EVERY:
        return int(min(config.sliding_window, config.max_position_embeddings))
    return int(config.max_position_embeddings)


def write(
    merged: Path,
    config: Any,
    renderer: Renderer,
    template: str,
    name: str,
    quantization: str,
    file: Path,
) -> None:
    writer = GGUFWriter(file, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    writer.add_name(name)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{quantization.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_chat_template(template)
    _add_shape(writer, config)
    add_vocabulary(writer, renderer, config.vocab_size)
    for key, tensor in _tensors(merged, config):
        kind = _type_of(tensor.shape, quantization)
        writer.add_tensor(key, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_rounded(merged: Path, quantization: str, folder: Path) -> None:
    """Copy a Transformers model, with each weight rounded to the value that the file has."""
    shutil.copytree(merged, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in merged.glob("*.safetensors"):
        weights = load_file(path)
        for key, tensor in weights.items():
            kind = _type_of(tensor.shape, quantization)
            rounded = gguf.dequantize(gguf.quantize(tensor.float().numpy(), kind), kind)
            # bfloat16 has too few digits for these values, and float32 would double the memory.
            dtype = torch.float16 if tensor.dtype == torch.bfloat16 else tensor.dtype
            weights[key] = torch.from_numpy(rounded).to(dtype)
        save_file(weights, folder / path.name, {"format": "pt"})


def _type_of(shape: Sequence[int], quantization: str) -> GGMLQuantizationType:
    """Norms and biases stay exact, and only a row of whole blocks can be quantised."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    kind = GGMLQuantizationType[quantization.upper()]
    return GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _rope(config: Any, layer_type: str) -> dict[str, Any]:
    return dict(config.rope_parameters.get(layer_type, config.rope_parameters))


def _add_shape(writer: GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(families.head_size(config))
    writer.add_value_length(families.head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = _rope(config, "full_attention")
    writer.add_rope_dimension_count(families.head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if config.model_type in _FULL_ATTENTION_EVERY:
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_freq_base_swa(_rope(config, "sliding_attention")["rope_theta"])
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _tensors(merged: Path, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight in float32, named and arranged as llama.cpp expects."""
    architecture, size = _ARCHITECTURES[config.model_type], families.head_size(config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for path in sorted(merged.glob("*.safetensors")):
        for key, tensor in load_file(path).items():
            tensor = tensor.float()
            if key.endswith("norm.weight"):
                tensor = tensor + families.FAMILIES[config.model_type].norm_offset
            if architecture == MODEL_ARCH.LLAMA and key.split(".")[-2] in ("q_proj", "k_proj"):
                # Its RoPE pairs neighbouring rows of a head, where Transformers pairs the halves.
                tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
            yield str(names.get_name(key, (".weight", ".bias"))), tensor
    rope = _rope(config, "full_attention")
    if rope["rope_type"] == "llama3":
        unscaled = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", unscaled / families.rope(config, "full_attention")[0]
