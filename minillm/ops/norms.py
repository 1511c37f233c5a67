"""RMSNorm (Zhang and Sennrich, 2019), alone and after the residual add."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minillm_kernels.shapes import check_norm, check_residual


def rms_norm(
    x: Tensor,  # [..., width]
    weight: Tensor,  # [width]
    eps: float,
    *,
    gemma: bool = False,
    var_hidden_size: int | None = None,  # take the variance over only this many leading features
    out: Tensor | None = None,
) -> Tensor:
    check_norm(x, weight, var_hidden_size, out)
    wide = x.float()  # not a copy if x is float32 already, so never change it in place
    measured = wide if var_hidden_size is None else wide[..., :var_hidden_size]
    # 1 / sqrt(mean(x * x) + eps), in the fewest calls: on a CPU, a decode step is bound by them.
    length = torch.linalg.vector_norm(measured, dim=-1, keepdim=True)
    factor = torch.full_like(length, eps).addcmul_(length, length, value=1 / measured.shape[-1])
    normed = wide * factor.rsqrt_()
    if gemma:  # scale in float32, then round
        normed = normed * (1 + weight.float())
        return normed.type_as(x) if out is None else out.copy_(normed)
    if x.dtype != torch.float32:
        normed = normed.type_as(x)  # round, then scale
    return torch.mul(normed, weight, out=out)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual_alpha: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
    norm: Callable[..., Tensor] = rms_norm,
    **norm_options: Any,  # the keywords of rms_norm
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual_alpha * residual`, and that sum, which is rounded first."""
    check_residual(x, residual, out and out[1])
    if residual_alpha != 1:
        residual = residual_alpha * residual.float()
    if out is None:
        summed = (x + residual).type_as(x)
        return norm(summed, weight, eps, **norm_options), summed
    summed = torch.add(x, residual, out=out[1])
    return norm(summed, weight, eps, out=out[0], **norm_options), summed
