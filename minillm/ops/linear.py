"""Matrix products, and the weight layout that makes them fast on a CPU.

PyTorch's default CPU product is tuned for many rows. Decode has few, and there a layout that is
prepared once is two to three times as fast.
"""

import platform
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many weights, oneDNN's cost per call outweighs its gain on Intel's processors.
SMALL_MATRIX = 2**21


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[rows, inputs] times weight [outputs, inputs], transposed."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def lay_out(weight: Tensor) -> Tensor:
    """The same matrix, stored as `linear` reads it fastest."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return weight
    if is_intel() and weight.numel() < SMALL_MATRIX:
        return weight.t().contiguous().t()
    return pack(weight) if can_pack() else weight


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)  # the rows to expect; any will work


@cache
def can_pack() -> bool:
    """oneDNN's entry points are private and not in every build, so try them."""
    weight = torch.arange(48.0).view(6, 8)
    try:
        return torch.equal(linear(torch.eye(8), pack(weight), None), weight.t())
    except (AttributeError, RuntimeError):
        return False


@cache
def is_intel() -> bool:
    info = Path("/proc/cpuinfo")
    return "GenuineIntel" in (info.read_text() if info.exists() else platform.processor())
