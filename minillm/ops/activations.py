"""Gated activations (Shazeer, 2020). The input is [..., 2 * width]: gate, then gated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm_kernels.shapes import check_gate


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    check_gate(x, out)
    gate, up = x.chunk(2, dim=-1)
    return torch.mul(F.silu(gate), up, out=out)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """With GELU's tanh approximation, which Gemma uses."""
    check_gate(x, out)
    gate, up = x.chunk(2, dim=-1)
    return torch.mul(F.gelu(gate, approximate="tanh"), up, out=out)
