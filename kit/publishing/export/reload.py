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
    import transformers
    from peft import PeftModel
    from transformers.image_utils import load_image

    probe = json.loads(Path(adapter, "probe.json").read_bytes())
    config, reply = transformers.AutoConfig.from_pretrained(base_name), probe["reply_ids"]
    sees = getattr(config, "vision_config", None) is not None
    sees &= type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    has_processor = Path(adapter, "processor_config.json").exists()
    reader = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    tokenizer = reader.from_pretrained(adapter)

    inputs = {"input_ids": torch.tensor([probe["prompt_ids"]])}
    if "pictures" in probe:
        images = [load_image(address) for address in probe["pictures"]]
        asked = {"text": [probe["text"]], "images": [images], "add_special_tokens": False}
        inputs = dict(tokenizer(**asked, return_tensors="pt"))
        del inputs["attention_mask"]
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        more = torch.tensor([reply]) * (name == "input_ids")
        inputs[name] = torch.cat([inputs[name], more], dim=1)

    def log_probs(model: Any) -> list[float]:
        with torch.no_grad():
            logits = model(**inputs, logits_to_keep=len(reply) + 1).logits
        rows = logits[0, -len(reply) - 1 : -1].float().log_softmax(-1)
        return [float(row[token]) for row, token in zip(rows, reply, strict=True)]

    with torch.device("meta"):
        size = loader.from_config(config)
    dtype = torch.float32 if size.num_parameters() <= _FLOAT32_PARAMETERS else torch.bfloat16
    model = loader.from_pretrained(base_name, dtype=dtype)
    base = log_probs(model)
    model = PeftModel.from_pretrained(model, adapter)
    if merged:
        model.merge_and_unload().save_pretrained(merged)
        tokenizer.save_pretrained(merged)
        del model
        model = loader.from_pretrained(merged)
    print(json.dumps({"base": base, "export": log_probs(model)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
