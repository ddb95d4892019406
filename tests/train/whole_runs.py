"""Takes models through a warm start, GRPO, resuming and asking, in a process of its own.

python -m tests.train.whole_runs transformers|unsloth|gpu FOLDER MODEL...
Each model's run and its `seen.json` are left in FOLDER, under the name of the model's folder.
"""

import gc
import json
import sys
import traceback
from pathlib import Path

from PIL import Image

from tests.train import simulated_gpu

how, folder, *models = sys.argv[1:]
if how == "gpu":
    simulated_gpu.install()
    simulated_gpu.load_as_on_a_t4()

import kit  # noqa: E402
from kit.bench.workload import noise  # noqa: E402

SIZES = {"groups": 2, "group_size": 4, "max_new_tokens": 3, "eval_episodes": 0, "validate_every": 0}
SIZES |= {"warm_start_steps": 2, "warm_start_batch": 2, "learning_rate": 3e-3, "warmup_steps": 0}
SIZES |= {"demonstrations": "expert", "exploration": "off"}


def whole_run(model, path):
    options = {"backend": "transformers" if how == "transformers" else "unsloth"}
    options |= {"precision": "fp16" if how == "gpu" else "fp32"}
    policy = kit.load_model(model, lora_rank=4, **options)
    sees = policy.renderer.vision and policy.model.config.model_type != "mistral3"
    images = [Image.new("RGB", (32, 32), (20 * n, 0, 0)) if sees else None for n in range(12)]
    task = kit.load_task(
        [{"prompt": f"{n}?", "answer": n % 2, "image": images[n]} for n in range(12)]
    )
    kit.warm_start(policy, task, kit.Run(path, schedule="smoke", steps=1, **SIZES))
    kit.grpo(policy, task, kit.Run(path), rewards=[noise])
    policy = kit.load_model(path, **options)
    kit.grpo(policy, task, kit.Run(path, steps=2), rewards=[noise])
    import torch

    layers = policy.model.get_decoder().named_modules()
    linear = [name for name, layer in layers if isinstance(layer, torch.nn.Linear)]
    return {
        "engine": policy.engine.name,
        "fallbacks": policy.loaded.fallbacks,
        "reply": policy("Hello"),
        "bare": [name for name in linear if "lora_" not in name and "base_layer" not in name],
    }


for model in models:
    gc.freeze()  # Unsloth's loader runs many full collections, which needn't walk the imports
    path = Path(folder, Path(model).name)
    try:
        seen = whole_run(model, path)
    except Exception:
        seen = {"error": traceback.format_exc()}
    path.mkdir(exist_ok=True)
    (path / "seen.json").write_text(json.dumps(seen))
