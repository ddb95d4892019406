"""A TRL script, run with the kit's trainer, and again with TRL's own on the same samples.

Under torchrun, `python -m tests.train.script MODEL` compares the two in every process.
"""

import sys
import tempfile

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kit
from kit.train.trl import scoring_on

PROMPTS = Dataset.from_dict({"prompt": [f"Say a word about {n}" for n in range(24)]})


def even(prompts, completion_ids, **_):
    """The groups of every third prompt tie."""
    tied = (str(prompt)[-1] in "0369" for prompt in prompts)
    return [0.0 if tie else sum(ids) % 3 for tie, ids in zip(tied, completion_ids, strict=True)]


def lora_model(folder, **lora):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.03)
    return model


def arguments(folder=None, **settings):
    usual = {
        "max_steps": 4,
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 5,
        "top_k": 3,  # so that replies repeat
        "temperature": 0.8,
        "optim": "sgd",
        "learning_rate": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return kit.GRPOConfig(str(folder or tempfile.mkdtemp()), use_cpu=True, **usual | settings)


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])


def both(model_of, settings, **parts):
    """Return the two trainers after training, and how far apart their updates are."""
    drawn = []

    class Ours(kit.GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            result = super()._generate_single_turn(*args, **kwargs)
            drawn.append(([list(ids) for ids in result[0]], torch.get_rng_state()))
            return result

    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            completions, random_state = drawn.pop(0)
            torch.set_rng_state(random_state)  # TRL shuffles the rows with it
            return completions, None

    parts = {"reward_funcs": even, "train_dataset": PROMPTS} | parts
    ours = Ours(model_of(), args=arguments(**settings), **parts)
    start = weights(ours)
    ours.train()
    stock = Stock(model_of(), args=arguments(**settings), **parts)
    with scoring_on(stock.args.device, entropy_gradient=True):
        stock.train()
    gap = (weights(ours) - weights(stock)).norm() / (weights(stock) - start).norm()
    return ours, stock, float(gap)


if __name__ == "__main__":
    accumulated = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    ours, _, gap = both(lambda: lora_model(sys.argv[1]), accumulated | {"beta": 0.1})
    assert ours.accelerator.num_processes == 2 and ours.scorer and gap < 1e-3, gap
