"""The arguments of TRL's GRPOConfig that the `trl` setting can't pass on, as a run does their job.

TRL isn't imported here, so that these are refused before any model loads.
"""

from __future__ import annotations

import re

_REFUSED = {
    r".*vllm.*|(use_)?transformers_.*|repetition_penalty|generation_kwargs|cache_.*|ds3_.*": (
        "a run samples by itself, with the settings `temperature`, `top_p` and `top_k`"
    ),
    r"reward_weights|multi_objective_.*": (
        "TRL sees only the total reward; weigh each with kit.Reward(function, weight=...)"
    ),
    r".*ref_model.*": "with LoRA, the KL reference is always the model as GRPO began",
    r"model_init_kwargs|trust_remote_code|chat_template_kwargs|[bf]f?p?16.*|cast_lm_head.*|use_cpu"
    r"|.*liger.*|torch_compile.*|neftune_.*": "kit.load_model decides how the model is run",
    r"max_tool_.*": "the task plays the turns; see kit.load_task(..., tools=[...])",
    r".*eval.*|do_.*|.*best_model.*|greater_is_better": (
        "a run validates by itself; see the setting `validate_every`"
    ),
    r"output_dir|save_.*|.*checkpoint|ignore_data_skip|(push_to_)?hub.*": (
        "a run keeps its own checkpoints; see the settings `save_every` and `mirror`"
    ),
    r"logging_.*|log_(completions.*|multimodal|unique.*)|.*_to_print|disable_tqdm": (
        "a run logs each step to metrics.jsonl and samples.jsonl; see the setting `report_to`"
    ),
    r"dataloader_.*|data_seed|shuffle_dataset|train_sampling_.*|fsdp.*|deepspeed": (
        "a run draws its problems and shares them among processes by itself"
    ),
}


def refusal(name: str) -> str:
    """Say why an argument can't take effect in a run, or return "" if it can."""
    return next((why for names, why in _REFUSED.items() if re.fullmatch(names, name)), "")
