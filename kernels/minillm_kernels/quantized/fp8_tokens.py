"""Rounding activations to FP8, with the residual add and the norm before it folded in.

Each token has its own scale. One for the whole batch would make a token's result depend on its
neighbours, and on a graph's padding, which may hold any numbers at all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.fp8 import FP8_MAX, store_scaled
from minillm_kernels.launch import FP_FUSION, cdiv, next_power_of_2
from minillm_kernels.norms import scale_by_weight
from minillm_kernels.pdl import has_pdl, wait_for_inputs
from minillm_kernels.quantized.edges import load_inputs

LEAST_SCALE = tl.constexpr(1e-30)  # A token of zeros must not be divided by zero.
# Whole tiles are allocated from the start, so that `with_whole_tiles` has nothing to copy.
PADDED_TO = 128


class Fp8Tokens(NamedTuple):
    values: Tensor  # [tokens, inputs], and then padding that may hold anything
    scales: Tensor  # [tokens, 1], float32
    dtype: torch.dtype  # What they were rounded from, and so what a product returns.


@triton.jit
def round_tokens_kernel(
    x_ptr,  # [tokens, INPUTS]
    values_ptr,  # [tokens, INPUTS], FP8
    scales_ptr,  # [tokens]
    norm_weight_ptr,  # [INPUTS], or None for no norm.
    residual_ptr,  # [tokens, INPUTS], or None for no residual add.
    residual_out_ptr,  # [tokens, INPUTS]. It receives x + residual.
    eps,
    INPUTS: tl.constexpr,
    GEMMA: tl.constexpr,
    BLOCK_K: tl.constexpr,  # INPUTS, padded to a power of 2.
    USE_PDL: tl.constexpr,
):
    """Grid: (token)."""
    token = tl.program_id(0).to(tl.int64)
    inputs = tl.arange(0, BLOCK_K)
    wait_for_inputs(USE_PDL=USE_PDL)

    x = load_inputs(x_ptr, residual_ptr, token, inputs, INPUTS)
    if residual_ptr is not None:
        tl.store(residual_out_ptr + token * INPUTS + inputs, x, mask=inputs < INPUTS)
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + inputs, mask=inputs < INPUTS, other=0.0)
        x_float = x.to(tl.float32)
        normed = x_float * tl.rsqrt(tl.sum(x_float * x_float) / INPUTS + eps)
        x = scale_by_weight(normed, norm_weight, GEMMA=GEMMA)
    scale = tl.maximum(tl.max(tl.abs(x.to(tl.float32))) / FP8_MAX, LEAST_SCALE)
    tl.store(scales_ptr + token, scale)
    store_scaled(values_ptr + token * INPUTS + inputs, x, scale, mask=inputs < INPUTS)


def round_tokens(
    x: Tensor,
    *,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gemma: bool = False,
) -> tuple[Fp8Tokens, Tensor]:
    """Returns norm(x + residual) in FP8, and x + residual."""
    num_tokens, num_inputs = x.shape
    num_padded_tokens = cdiv(num_tokens, PADDED_TO) * PADDED_TO
    values = x.new_empty(num_padded_tokens, num_inputs, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(num_tokens, 1, dtype=torch.float32)
    residual_out = None if residual is None else x.new_empty(x.shape)
    block_k = next_power_of_2(num_inputs)
    use_pdl = has_pdl(x.device)
    round_tokens_kernel[(num_tokens,)](
        x_ptr=x,
        values_ptr=values,
        scales_ptr=scales,
        norm_weight_ptr=norm_weight,
        residual_ptr=residual,
        residual_out_ptr=residual_out,
        eps=eps,
        INPUTS=num_inputs,
        GEMMA=gemma,
        BLOCK_K=block_k,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        num_warps=min(max(block_k // 1024, 2), 16),
        enable_fp_fusion=FP_FUSION,
    )
    return Fp8Tokens(values, scales, x.dtype), x if residual_out is None else residual_out
