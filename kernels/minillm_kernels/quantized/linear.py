"""The one place that chooses a product for a quantised weight, and the twins that run the choice.

With few tokens the time goes to reading the weights, so they are read packed and the activations
stay as they are. With many it goes to arithmetic, which only FP8 makes faster:

    "matvec"       1 token         matvec.py, with the norm and the gate folded in
    "weight-only"  few             matmul.py, with the gate folded in
    "fp8"          many, FP8       fp8_matmul.py, with the gate folded in
    "dequantised"  very many       dequantize.py, and then a 16-bit product
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from minillm_kernels import linear as dense
from minillm_kernels.card import Card, card_of
from minillm_kernels.norms import add_rms_norm, rms_norm
from minillm_kernels.quantized.dequantize import dequantize
from minillm_kernels.quantized.fp8_matmul import fp8_matmul
from minillm_kernels.quantized.fp8_tokens import round_tokens
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.matmul import matmul
from minillm_kernels.quantized.matvec import matvec
from minillm_kernels.shapes import check_norm, check_residual

Product = Literal["matvec", "weight-only", "fp8", "dequantised"]

FP8_MIN_TOKENS = 17
DEQUANTISED_MIN_TOKENS = 513


def choose_product(
    num_tokens: int,
    weight: QuantizedWeight,
    dtype: torch.dtype,
    card: Card,
    *,
    fixed_order: bool = False,  # Whether a token's result must not depend on the other tokens.
) -> Product:
    """The fastest product that can take this weight on this card."""
    if num_tokens == 0:
        return "dequantised"  # There is nothing to compute, and PyTorch knows what shape that has.
    if fixed_order:
        return "weight-only"
    if num_tokens == 1 and weight.num_inputs <= dense.MATVEC_MAX_INPUTS:
        return "matvec"
    # float32 is for checking results, so its activations are not rounded.
    has_fp8_product = weight.is_fp8 and card.has_fp8 and dtype.itemsize == 2
    if has_fp8_product and num_tokens >= FP8_MIN_TOKENS:
        return "fp8"
    return "dequantised" if num_tokens >= DEQUANTISED_MIN_TOKENS else "weight-only"


def check_inputs(x: Tensor, weight: QuantizedWeight) -> None:
    if x.ndim != 2 or x.shape[1] != weight.num_inputs:
        raise ValueError(f"the weight has {weight.num_inputs} inputs, but x is {tuple(x.shape)}")


def linear(
    x: Tensor,  # [tokens, inputs]
    weight: QuantizedWeight,
    bias: Tensor | None,  # [outputs]
    *,
    fixed_order: bool = False,
) -> Tensor:
    check_inputs(x, weight)
    x = x.contiguous()
    product = choose_product(len(x), weight, x.dtype, card_of(x.device), fixed_order=fixed_order)
    if product == "matvec":
        out, _ = matvec(x, weight, bias)
        return out
    if product == "weight-only":
        return matmul(x, weight, bias, fixed_order=fixed_order)
    if product == "dequantised":
        return dense.linear(x, dequantize(weight, x.dtype), bias)
    tokens, _ = round_tokens(x)
    return fp8_matmul(tokens, weight, bias)


def norm_linear(
    x: Tensor,  # [tokens, inputs]
    residual: Tensor | None,  # [tokens, inputs], or None in the first layer
    norm_weight: Tensor,  # [inputs]
    eps: float,
    weight: QuantizedWeight,  # with twice the outputs if there is a gate
    bias: Tensor | None,
    gate: str | None,  # "silu_and_mul" or "gelu_and_mul"
    *,
    norm: Callable[..., Tensor] = rms_norm,
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_rms_norm,
    gemma: bool = False,
    fixed_order: bool = False,
    **gates: Callable[..., Tensor],  # Only a 16-bit product may leave the gate to one of these.
) -> tuple[Tensor, Tensor]:
    """Residual add, norm, product and gate. Returns the result and the new residual."""
    check_inputs(x, weight)
    check_norm(x, norm_weight, None, None)
    x = x.contiguous()
    if residual is not None:
        check_residual(x, residual, None)
        residual = residual.contiguous()
    product = choose_product(len(x), weight, x.dtype, card_of(x.device), fixed_order=fixed_order)
    if product == "dequantised":
        parts: dict[str, Any] = {"norm": norm, "add_norm": add_norm, "gemma": gemma, **gates}
        wide = dequantize(weight, x.dtype)
        return dense.norm_linear(x, residual, norm_weight, eps, wide, bias, gate, **parts)

    if product == "weight-only":
        if residual is None:
            normed = norm(x, norm_weight, eps, gemma=gemma)
            residual = x
        else:
            normed, residual = add_norm(x, residual, norm_weight, eps, gemma=gemma)
        return matmul(normed, weight, bias, gate=gate, fixed_order=fixed_order), residual

    folded: dict[str, Any] = {"residual": residual, "norm_weight": norm_weight, "eps": eps}
    if product == "matvec":
        return matvec(x, weight, bias, gate=gate, gemma=gemma, **folded)
    tokens, residual = round_tokens(x, gemma=gemma, **folded)
    return fp8_matmul(tokens, weight, bias, gate=gate), residual
