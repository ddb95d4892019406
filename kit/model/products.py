"""Matrix products, by whichever of torch's libraries is fastest for their shape on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Product = Callable[[Tensor], Tensor]

# A product of up to this many rows, as in decoding, is bound by reading its weights.
FEW_ROWS = 96

_X86 = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
# torch's `@` calls MKL, which on an AMD CPU leaves AVX-512 unused. oneDNN, also in torch, uses it.
_ONEDNN = _X86 and "AVX512" in torch.backends.cpu.get_cpu_capability()


def _on_x86(x: Tensor) -> bool:
    return _X86 and x.is_cpu and x.dtype == torch.float32


def uses_onednn(x: Tensor) -> bool:
    return _ONEDNN and _on_x86(x)


def linear(x: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + plus, where `plus` is a bias or a whole matrix. It has no gradient."""
    return (_onednn if uses_onednn(x) else functional.linear)(x, weight, plus)


def _onednn(x: Tensor, weight: Tensor, plus: Tensor | None) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise
    if plus is None or plus.ndim == 1:
        y: Tensor = product(x, weight, plus, "none", [], "")
    else:
        y = product.binary(x, plus, weight, None, "add")
    return y


def compact(weight: Tensor) -> Product | None:
    """Return x @ weight.T in fp32 from weights of half the size, if that loses nothing.

    It doesn't for a model that was saved in half precision, as nearly all are.
    """
    if not _on_x86(weight) or (weight.half().float() - weight).abs().max() > 2**-25:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


def prepared(
    weight: Tensor, few: Product | None = None
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Return `linear` for a weight that is used many times. `few` may serve a few rows."""
    columns = weight.T
    packed = functools.cache(lambda: torch.ops.mkldnn._reorder_linear_weight(weight, 16))

    def product(x: Tensor, plus: Tensor | None) -> Tensor:
        if few and x.shape[0] <= FEW_ROWS:
            return few(x) if plus is None else few(x).add_(plus)
        if _on_x86(x) and (_ONEDNN or x.shape[0] <= FEW_ROWS):  # MKL would repack it in each call
            return _onednn(x, packed(), plus)
        return x.mm(columns) if plus is None else torch.addmm(plus, x, columns)

    return product
