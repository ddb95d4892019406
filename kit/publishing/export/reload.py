"""Load an export as a stranger would, and print what it makes of the probe.

This runs as a script of its own and imports nothing of the kit: where Unsloth has patched
transformers, a plain PEFT model can't be loaded in the same process.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

# Up to this size, float32 fits in Colab's memory, and rounds none of a small update away.
_FLOAT32_PARAMETERS = 1_000_000_000


def main(base_name: str, adapter: str, merged: str = "") -> None:
    import torch
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    probe = json.loads(Path(adapter, "probe.json").read_bytes())
    ids, reply = torch.tensor([probe["prompt_ids"] + probe["reply_ids"]]), probe["reply_ids"]

    def log_probs(model: Any) -> list[float]:
        with torch.no_grad():
            logits = model(input_ids=ids, logits_to_keep=len(reply) + 1).logits
        rows = logits[0, -len(reply) - 1 : -1].float().log_softmax(-1)
        return [float(row[token]) for row, token in zip(rows, reply, strict=True)]

    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base_name))
    dtype = torch.float32 if size.num_parameters() <= _FLOAT32_PARAMETERS else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(base_name, dtype=dtype)
    base = log_probs(model)
    model = PeftModel.from_pretrained(model, adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    if merged:
        model.merge_and_unload().save_pretrained(merged)
        tokenizer.save_pretrained(merged)
        del model
        model = AutoModelForCausalLM.from_pretrained(merged)
    print(json.dumps({"base": base, "export": log_probs(model)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
