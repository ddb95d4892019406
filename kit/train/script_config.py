"""`kit.GRPOConfig`, so that a script can take both of its names from the kit."""

from __future__ import annotations

import sys
from typing import Any

import trl

from kit.hardware import detect


class GRPOConfig(trl.GRPOConfig):  # type: ignore[misc]
    """TRL's `GRPOConfig`. Where that would assume bf16, this follows the machine."""

    bf16: Any
    fp16: bool

    def __post_init__(self) -> None:
        if self.bf16 is None and not self.fp16:
            hardware = detect(cpu=self.use_cpu)
            # On a CPU, the kit computes in the precision that the script's model has.
            precision = hardware.precision if hardware.gpu else "fp32"
            self.bf16, self.fp16 = precision == "bf16", precision == "fp16"
        super().__post_init__()


if "unsloth" in sys.modules:  # its config follows the machine already, and has other arguments
    GRPOConfig = trl.GRPOConfig  # type: ignore[misc]
