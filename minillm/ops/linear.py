"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm.ops.matrix import DenseMatrix, Matrix


def linear(x: Tensor, weight: Tensor | Matrix, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs], transposed, plus bias [outputs]."""
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    return weight.product(x, bias)


def linear_into(x: Tensor, weight: Matrix, out: Tensor) -> Tensor:
    """Returns the product, which is written to `out` unless that would take a copy."""
    if isinstance(weight, DenseMatrix):
        return torch.mm(x, weight.dense().t(), out=out)
    return weight.product(x, None)
