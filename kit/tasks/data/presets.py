"""Well-known datasets, ready to train on. Any dataset option overrides these."""

from __future__ import annotations

from typing import Any

PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "gsm8k": (
        "openai/gsm8k",
        {
            "subset": "main",
            "system": 'Solve the problem step by step. End with a line "#### NUMBER".',
            "accuracy": "numeric",
            "max_new_tokens": 320,
        },
    ),
    "dapo-math-17k": (
        "BytedTsinghua-SIA/DAPO-Math-17k",
        {
            # The published file repeats its 17,917 problems many times over.
            "split": "train[:17917]",
            "answer": "reward_model.ground_truth",
            "reply": "Answer: {answer}",
            "accuracy": "mathematical",
            "max_new_tokens": 1024,
        },
    ),
}
