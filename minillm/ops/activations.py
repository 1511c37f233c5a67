"""Gated activations (Shazeer, 2020). The input is [..., 2 * width]: gate, then gated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm_kernels.shapes import check_gate


def halves(x: Tensor, out: Tensor | None) -> tuple[Tensor, ...]:
    size = check_gate(x, out)[-1]
    return x.split_with_sizes([size, size], dim=-1)  # a cheaper call than `chunk`


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    gate, up = halves(x, out)
    return torch.mul(F.silu(gate), up, out=out)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """With GELU's tanh approximation, which Gemma uses."""
    gate, up = halves(x, out)
    return torch.mul(F.gelu(gate, approximate="tanh"), up, out=out)
