"""The start of each half of a layer: residual add, norm, product and, in the MLP, the gate."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from minillm.ops.activations import gelu_and_mul, silu_and_mul
from minillm.ops.linear import linear
from minillm.ops.matrix import Matrix
from minillm.ops.norms import add_rms_norm, rms_norm


def norm_linear(
    x: Tensor,  # [tokens, hidden]
    residual: Tensor | None,  # None in the first layer
    norm_weight: Tensor,
    eps: float,
    weight: Tensor | Matrix,  # [outputs, hidden]
    bias: Tensor | None,
    gate: str | None,  # "silu_and_mul" or "gelu_and_mul"
    *,
    norm: Callable[..., Tensor] = rms_norm,
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_rms_norm,
    linear: Callable[..., Tensor] = linear,
    silu: Callable[..., Tensor] = silu_and_mul,
    gelu: Callable[..., Tensor] = gelu_and_mul,
    **norm_options: Any,  # the keywords of rms_norm
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the new residual."""
    if residual is None:
        residual = x
        x = norm(x, norm_weight, eps, **norm_options)
    else:
        x, residual = add_norm(x, residual, norm_weight, eps, **norm_options)
    x = linear(x, weight, bias)
    if gate is not None:
        x = silu(x) if gate == "silu_and_mul" else gelu(x)
    return x, residual
