"""Matrix products, and the weight layouts that make them fast on a CPU.

A decode step reads every weight once and does little with it, so its time is the time to read
them. PyTorch's default CPU product is tuned for many rows instead. Two of the libraries inside
PyTorch do better with a matrix that is packed once. Their entry points are private and not in
every build, so each is tried before it is used.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SMALL_MATRIX = 2**16  # weights; so few stay in the processor's cache, and packing gains nothing


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """[rows, inputs] times weight [outputs, inputs], transposed. `lay_out` may have packed it."""
    if not isinstance(weight, Tensor):
        product = halves_product()(x, weight)
        return product if bias is None else product.add_(bias)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def lay_out(weight: Tensor) -> Any:
    """The same matrix, stored as `linear` reads it fastest."""
    if not weight.is_cpu or weight.dtype != torch.float32 or weight.numel() < SMALL_MATRIX:
        return weight
    if works(pack_halves) and fits_in_halves(weight):
        return pack_halves(weight)
    return pack_floats(weight) if works(pack_floats) else weight


def pack_halves(weight: Tensor) -> Any:
    """FBGEMM keeps the weights in 16 bits and widens them as it reads. It computes in float32."""
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


@cache
def halves_product() -> Callable[[Tensor, Any], Tensor]:
    """Straight to PyTorch's dispatcher: through `torch.ops`, the calls take a tenth of a step."""
    handle = torch.ops.quantized.linear_dynamic_fp16.default._handle
    return partial(torch._C._dispatch_call_boxed, handle)


def pack_floats(weight: Tensor) -> Tensor:
    """oneDNN's layout, made for 16 rows and right for any number."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def fits_in_halves(weight: Tensor) -> bool:
    """Whether float16 moves no weight by more than float32's spacing at the largest of them.

    That holds for a checkpoint that was saved in 16 bits, as nearly all are.
    """
    parts = weight.split(1024)  # so that the check needs no second copy of a large matrix
    error = max(float((part - part.half()).abs_().max()) for part in parts)
    return error <= torch.finfo(torch.float32).eps * max(float(weight.max()), -float(weight.min()))


@cache
def works(pack: Callable[[Tensor], Any]) -> bool:
    weight = torch.arange(48.0).view(6, 8)
    x = torch.eye(8) * (1 + 2**-16)  # more digits than 16 bits hold
    try:
        return torch.equal(linear(x, pack(weight), None), x @ weight.t())
    except (AttributeError, RuntimeError, TypeError):
        return False
