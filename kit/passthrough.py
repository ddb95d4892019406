"""Which arguments of TRL's GRPOConfig the `trl` setting passes on, and why it refuses the rest.

The kit samples, scores and saves by itself, so most of them would be accepted and ignored. TRL
isn't imported here, so that a mistake is found before any model loads.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# A checkpoint can hold the state of these, which is all tensors.
_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")
SCHEDULES = {
    "cosine": {"num_cycles"},
    "cosine_with_restarts": {"num_cycles"},
    "cosine_with_min_lr": {"num_cycles", "min_lr", "min_lr_rate"},
    "polynomial": {"power"},
    "inverse_sqrt": {"timescale"},
}


class _Values(NamedTuple):
    words: str
    fits: Callable[[Any], bool]


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


_SIZE = _Values("a number of at least 0", _is_size)
_BETA = _Values("a number of at least 0 and below 1", lambda x: _is_size(x) and x < 1)
PASSED = {
    "optim": _Values(f"one of {', '.join(_OPTIMIZERS)}", lambda x: x in _OPTIMIZERS),
    "weight_decay": _SIZE,
    "adam_beta1": _BETA,
    "adam_beta2": _BETA,
    "adam_epsilon": _Values("a number above 0", lambda x: _is_size(x) and x > 0),
    "max_grad_norm": _SIZE,
    "lr_scheduler_type": _Values(
        f"one of {', '.join(SCHEDULES)} (for constant or linear, use the setting `lr_schedule`)",
        lambda x: x in [*SCHEDULES],
    ),
    "lr_scheduler_kwargs": _Values(
        "a mapping of names to numbers",
        lambda x: isinstance(x, dict) and all(map(_is_size, x.values())),
    ),
    "use_bias_correction_kl": _Values("True or False", lambda x: isinstance(x, bool)),
    "run_name": _Values("text", lambda x: isinstance(x, str)),
}

_REFUSED = {
    r"num_iterations|steps_per_generation|epsilon.*|delta|sapo_.*|vespo_.*|off_policy_.*"
    r"|importance_sampling_level": (
        "each step learns once from its own samples, so the policy ratio is always 1"
    ),
    r".*entropy.*": "the loss isn't given each token's entropy; see the setting `exploration`",
    r".*vllm.*|(use_)?transformers_.*|min_p|repetition_penalty|generation_kwargs|.*cache.*"
    r"|ds3_.*": "the kit samples by itself, with the settings `temperature`, `top_p` and `top_k`",
    r"reward_weights|multi_objective_.*": (
        "TRL sees only the total reward; weigh each with kit.Reward(function, weight=...)"
    ),
    r".*ref_model.*": "the KL reference is always the model as GRPO began",
    r"model_init_kwargs|trust_remote_code|chat_template_kwargs|[bf]f?p?16.*|tf32|cast_lm_head.*"
    r"|use_cpu|disable_dropout": "kit.load_model decides how the model is loaded and prompted",
    r".*liger.*|torch_compile.*|neftune_.*|label_.*|router_.*|pad_to_.*|gradient_checkpointing_.*"
    r"|full_determinism": "the kit runs the model by itself",
    r"tools|max_tool_.*": "the task plays the turns; see kit.load_task(..., tools=[...])",
    r".*eval.*|do_.*|.*best_model.*|greater_is_better|prediction_.*|include_for_metrics": (
        "the kit validates by itself; see the setting `validate_every`"
    ),
    r"output_dir|save_.*|.*checkpoint|ignore_data_skip": (
        "the run's folder has its own checkpoints; see the setting `save_every`"
    ),
    r"(push_to_)?hub.*": "uploading is done by the setting `mirror` and by kit.publish",
    r"log.*|.*_to_print|disable_tqdm|include_num_.*|skip_memory_.*|debug|project|trackio_.*": (
        "the run logs each step to metrics.jsonl and samples.jsonl; see the setting `report_to`"
    ),
    r"dataloader_.*|data_seed|shuffle_dataset|.*_columns?(_name)?|train_sampling_.*"
    r"|auto_find_batch_size": "the kit draws the problems and sizes the batches",
    r"ddp_.*|fsdp.*|deepspeed|local_rank|accelerator_config|parallelism_config|average_tokens_.*": (
        "the kit's processes exchange their gradients by themselves"
    ),
    r"optim_.*": "AdamW doesn't read it, and the other optimizers keep their defaults",
}


def refusals(
    arguments: Mapping[str, Any], settings: Mapping[str, str], beta: float, report_to: str
) -> Iterator[str]:
    """Explain each argument that can't be used. `settings` maps TRL's names to the kit's own."""
    for name, value in arguments.items():
        if name in PASSED:
            if not PASSED[name].fits(value):
                yield f"`{name}` is {value!r}, but it must be {PASSED[name].words}."
            elif lacking := _lacking(name, arguments, beta, report_to):
                yield f"`{name}` can't take effect without {lacking}."
        elif name in settings:
            yield f"`{name}` has a setting in the kit. Give `{settings[name]}`, outside `trl`."
        elif why := next((w for names, w in _REFUSED.items() if re.fullmatch(names, name)), ""):
            yield f"`{name}` can't take effect: {why}."
        else:
            close = difflib.get_close_matches(name, PASSED, n=1)
            fix = f"Did you mean `{close[0]}`?" if close else f"It passes on {', '.join(PASSED)}."
            yield f"`{name}` is not an argument of TRL's that the kit knows. {fix}"


def _lacking(name: str, arguments: Mapping[str, Any], beta: float, report_to: str) -> str:
    """Say what else an argument needs, if that is missing."""
    schedule, options = arguments.get("lr_scheduler_type"), arguments.get("lr_scheduler_kwargs")
    given = set(options) if isinstance(options, dict) else set()
    if name.startswith(("adam_", "weight_")) and "adamw" not in str(
        arguments.get("optim", "adamw")
    ):
        return "AdamW as `optim`"
    if name == "lr_scheduler_kwargs" and (stray := given - SCHEDULES.get(str(schedule), set())):
        return f"an `lr_scheduler_type` that takes {', '.join(sorted(stray))}"
    if name == "lr_scheduler_type" and "min_lr" in str(schedule):
        floors = given & {"min_lr", "min_lr_rate"}
        return "" if len(floors) == 1 else "either min_lr or min_lr_rate in `lr_scheduler_kwargs`"
    if name == "use_bias_correction_kl" and not beta:
        return "a KL term, which the setting `beta` gives"
    if name == "run_name" and report_to in ("", "none"):
        return "a logger, which the setting `report_to` gives"
    return ""
