"""Trains models that Unsloth has loaded, in a process of its own, and saves what it saw.

python -m tests.train.with_unsloth cpu|gpu '{NAME: [MODEL, OPTIONS]}'
"""

import gc
import io
import json
import sys
from contextlib import redirect_stdout

from tests.train import simulated_gpu

if sys.argv[1] == "gpu":
    simulated_gpu.install()
    simulated_gpu.load_as_on_a_t4()

import unsloth  # a user may import it before the kit does

# isort: split
import torch
import trl
from datasets import Dataset

import kit
from kit.bench.workload import noise
from kit.train.stage_trainers import TaskTrainer, WarmStartTrainer
from tests.policies import nudged
from tests.train import fixed

seen = {
    "device": unsloth.DEVICE_TYPE,
    "trl's": [trl.GRPOTrainer.__module__, trl.SFTTrainer.__module__],
    "kit's": [
        base.__module__ for trainer in (TaskTrainer, WarmStartTrainer) for base in trainer.__mro__
    ],
}
gc.freeze()  # Unsloth's loader runs many full collections, which needn't walk the imports
for name, (model, options) in json.loads(sys.argv[2]).items():
    policy = nudged(kit.load_model(model, lora_rank=4, **options))
    attention = policy.model.get_base_model().model.layers[0].self_attn
    seen[name] = {
        "policy": repr(policy),
        "forward": type(attention).forward.__module__,
        "stored": attention.q_proj.base_layer.weight.dtype,
        "gradient": fixed.kit_steps(policy, fixed.config(steps=1))[0][0],
    }

task = kit.load_task("lookup")
sizes = {"warm_start_steps": 2, "steps": 3, "groups": 2, "group_size": 4, "max_new_tokens": 3}
run = kit.Run("run", beta=0.1, learning_rate=3e-3, warmup_steps=0, **sizes)
kit.warm_start(policy, task, run)
kit.grpo(policy, task, run, rewards=[noise], teachers=[model])

# A script: the model and the config are Unsloth's, and only the trainer is the kit's.
with redirect_stdout(io.StringIO()):  # Unsloth's banner
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        json.loads(sys.argv[2])["llama"][0],
        load_in_4bit=False,
        use_gradient_checkpointing=False,  # Unsloth's own kind needs pinned memory
        **({"device_map": None} if sys.argv[1] == "gpu" else {}),
    )
    model = unsloth.FastLanguageModel.get_peft_model(model, r=4, use_gradient_checkpointing=False)
own = {"unsloth_num_chunks": 2} if sys.argv[1] == "gpu" else {}
sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 3}
args = kit.GRPOConfig("script", max_steps=2, logging_steps=1, optim="sgd", beta=0.1, **sizes, **own)
prompts = Dataset.from_dict({"prompt": ["One", "Two"]})
trainer = kit.GRPOTrainer(model, noise, args, prompts, processing_class=tokenizer)
trainer.train()
norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
seen["script"] = {"served": bool(trainer.sampler and trainer.scorer), "norms": norms}
torch.save(seen, "seen.pt")
