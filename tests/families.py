"""A tiny model of each current family, as its checkpoints are laid out, with a real chat template.

The templates are those that TRL ships. Where it lacks a family's own, a relative's stands in.
"""

import re
from importlib.util import find_spec
from pathlib import Path

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?INST\]"

TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIGLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
QWEN |= {"out_hidden_size": 64, "patch_size": 8}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def _grid(*section):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*section]}


_DELTA = {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
_DELTA |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _grid(1, 1, 0)}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "sliding_window": 8}
_GEMMA4 |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "global_head_dim": 32}
_GEMMA4 |= {"final_logit_softcapping": 5.0, "vocab_size_per_layer_input": 1024}
_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 8}
_MAMBA |= {"mamba_chunk_size": 16, "num_local_experts": 4, "shared_intermediate_size": 32}
_MAMBA |= {"logits_scaling": 2.0, "residual_multiplier": 0.5}
_PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_TOWER4 = {**SIGLIP, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}

# Each has its model_type, TRL's name of its template, its engine, and its text and vision configs.
FAMILIES = {
    "Qwen3.5": ("qwen3_5", "qwen3_5_nothink", "general", _DELTA, QWEN),
    "Gemma 3": ("gemma3", "gemma3", "fast", WINDOWS, SIGLIP),
    "Gemma 4": ("gemma4", "gemma4", "general", _GEMMA4, _TOWER4),
    "LFM2": ("lfm2", "lfm2", "general", {"layer_types": ["conv", "full_attention"]}, None),
    "SmolLM3": ("smollm3", "qwen3", "fast", {"no_rope_layers": [1, 0]}, None),
    "Phi-4-mini": ("phi3", "phi3_5", "fast", {"rope_parameters": _PARTIAL}, None),
    "Granite 4": ("granitemoehybrid", "qwen2_5", "general", _MAMBA, None),
    "Ministral 3": ("mistral3", "llava_next", "fast", {"model_type": "ministral3"}, SIGLIP),
    "gpt-oss": ("gpt_oss", "gptoss", "general", {**WINDOWS, "num_local_experts": 4}, None),
    "Qwen3-MoE": ("qwen3_moe", "qwen3", "general", EXPERTS, None),
    "SmolVLM": ("idefics3", "smolvlm", "fast", {}, SIGLIP | {"image_size": 512, "patch_size": 128}),
    "Qwen2.5-VL": ("qwen2_5_vl", "qwen2_5_vl", "fast", {"rope_parameters": _grid(2, 3, 3)}, QWEN),
    "Qwen3-VL": ("qwen3_vl", "qwen3_vl", "fast", {"rope_parameters": _grid(2, 3, 3)}, QWEN),
}
SEEING = ("SmolVLM", "Qwen2.5-VL", "Qwen3-VL", "Qwen3.5", "Gemma 3", "Gemma 4")


def _processor(kind, words):
    """Return the processor, and what the model's config must say of its tokens."""
    import transformers as t

    def special(**tokens):
        words.add_tokens([*tokens.values()], special_tokens=True)
        words._set_model_specific_special_tokens(tokens)
        return {f"{name}_id": words.convert_tokens_to_ids(text) for name, text in tokens.items()}

    if kind == "idefics3":
        words.add_tokens(["<fake_token_around_image>", "<global-img>"], special_tokens=True)
        ids = special(image_token="<image>") | {"scale_factor": 2}
        sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
        return t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), words, image_seq_len=4), ids
    if kind.startswith("qwen"):
        ids = special(image_token="<|image_pad|>", video_token="<|video_pad|>")
        ids |= special(vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>")
        sizes = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 2048}}
        processor = t.Qwen2_5_VLProcessor if kind == "qwen2_5_vl" else t.Qwen3VLProcessor
        video = t.Qwen2VLVideoProcessor if kind == "qwen2_5_vl" else t.Qwen3VLVideoProcessor
        return processor(t.Qwen2VLImageProcessor(**sizes), words, video()), ids
    if kind == "gemma3":
        marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        ids = special(image_token="<image_soft_token>", **marks)
        ids = {name.replace("_id", "_index"): id for name, id in ids.items()}
        images = t.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return t.Gemma3Processor(images, words, None, 4), ids | {"mm_tokens_per_image": 4}
    if kind == "gemma4":
        ids = special(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
        ids |= special(audio_token="<|audio|>", boa_token="<|audio>", video_token="<|video|>")
        special(eoa_token="<audio|>")
        images = t.Gemma4ImageProcessor(patch_size=8, max_soft_tokens=70)
        parts = t.Gemma4AudioFeatureExtractor(), images, words, t.Gemma4VideoProcessor()
        return t.Gemma4Processor(*parts), ids
    words.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    ids = {"image_token_index": words.convert_tokens_to_ids("[IMG]")}
    return t.PixtralProcessor(t.PixtralImageProcessor(), words), ids


def build(folder, family, like, dtype="bfloat16", template=None):
    """Save a family's tiny model, with the vocabulary of the model `like`."""
    import torch
    from transformers import AutoConfig, AutoTokenizer

    from kit.model.small_files import model_class

    kind, name, _, text, vision = FAMILIES[family]
    words = AutoTokenizer.from_pretrained(like)
    words.chat_template = template or (TEMPLATES / f"{name}.jinja").read_text()
    words.add_tokens(sorted({*re.findall(SPECIAL, words.chat_template)}), special_tokens=True)
    words.add_special_tokens({"bos_token": "<|start|>"})
    processor, settings = _processor(kind, words) if vision else (words, {})
    processor.chat_template = words.chat_template
    ends = {f"{end}_token_id": getattr(words, f"{end}_token_id") for end in ("bos", "eos", "pad")}
    text = TEXT | ends | {"vocab_size": 1024} | text
    if kind == "qwen3_vl":
        vision = vision | {"deepstack_visual_indexes": [0]}
    settings |= {"text_config": text, "vision_config": {**vision}} if vision else text
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    model = model_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if "input_projection" in name:  # Gemma 3's begins at zero, so it would see nothing
            torch.nn.init.normal_(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)
