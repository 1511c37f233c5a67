"""RMSNorm, alone and fused with the residual add.

A program holds whole tokens, so each number is read once and written once.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, as_matrix, cdiv, next_power_of_2
from minillm_kernels.shapes import check_norm, check_residual


@triton.jit
def scale_by_weight(normed, weight, GEMMA: tl.constexpr):
    """From float32 to the weight's dtype, rounding where transformers does."""
    if GEMMA:  # Gemma scales in float32, and then rounds.
        scaled = normed * (1 + weight.to(tl.float32))
    else:  # Llama rounds, and then scales.
        scaled = normed.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)
    return scaled.to(weight.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def rms_norm_kernel(
    x_ptr,  # [tokens, HIDDEN]
    residual_ptr,  # [tokens, HIDDEN], or None for no residual add.
    weight_ptr,  # [HIDDEN]
    out_ptr,  # [tokens, HIDDEN]
    residual_out_ptr,  # [tokens, HIDDEN]. It receives the sum, if there is one.
    x_stride,
    residual_stride,
    num_tokens,
    eps,
    residual_alpha,
    HIDDEN: tl.constexpr,
    VAR_HIDDEN: tl.constexpr,  # The variance is over this many leading features.
    GEMMA: tl.constexpr,
    BLOCK_M: tl.constexpr,  # The tokens of one program.
    BLOCK_N: tl.constexpr,  # HIDDEN, padded to a power of 2.
):
    """Grid: (block of tokens)."""
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M  # Offsets can pass 2 ** 31.
    tokens = (first_token + tl.arange(0, BLOCK_M))[:, None]  # [BLOCK_M, 1]
    features = tl.arange(0, BLOCK_N)[None, :]  # [1, BLOCK_N]
    mask = (tokens < num_tokens) & (features < HIDDEN)
    x = tl.load(x_ptr + tokens * x_stride + features, mask=mask, other=0.0)
    weight = tl.load(weight_ptr + features, mask=features < HIDDEN, other=0.0)

    if residual_ptr is not None:
        residual_ptrs = residual_ptr + tokens * residual_stride + features
        residual = tl.load(residual_ptrs, mask=mask, other=0.0)
        # The sum is rounded before the norm, as it would be with two kernels.
        x = (x.to(tl.float32) + residual_alpha * residual.to(tl.float32)).to(weight.dtype)
        tl.store(residual_out_ptr + tokens * HIDDEN + features, x, mask=mask)

    x = x.to(tl.float32)  # A sum of squares would overflow in float16.
    squares = tl.where(features < VAR_HIDDEN, x * x, 0.0)
    variance = tl.sum(squares, axis=1) / VAR_HIDDEN  # [BLOCK_M]
    normed = x * tl.rsqrt(variance + eps)[:, None]
    out_ptrs = out_ptr + tokens * HIDDEN + features
    tl.store(out_ptrs, scale_by_weight(normed, weight, GEMMA=GEMMA), mask=mask)


def launch_rms_norm(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    eps: float,
    gemma: bool,
    var_hidden_size: int | None,
    residual: Tensor | None = None,
    residual_out: Tensor | None = None,
    residual_alpha: float = 1.0,
) -> None:
    x = as_matrix(x)
    residual_stride = 0
    if residual is not None:
        residual = as_matrix(residual)
        residual_stride = residual.stride(0)
    num_tokens, hidden_size = x.shape
    block_n = next_power_of_2(hidden_size)
    # Small tokens share a program, or it would have too little to do.
    block_m = max(1, 1024 // block_n)
    rms_norm_kernel[(cdiv(num_tokens, block_m),)](
        x_ptr=x,
        residual_ptr=residual,
        weight_ptr=weight.contiguous(),
        out_ptr=out,
        residual_out_ptr=residual_out,
        x_stride=x.stride(0),
        residual_stride=residual_stride,
        num_tokens=num_tokens,
        eps=float(eps),
        residual_alpha=float(residual_alpha),
        HIDDEN=hidden_size,
        VAR_HIDDEN=var_hidden_size or hidden_size,
        GEMMA=gemma,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 4), 16),
        enable_fp_fusion=FP_FUSION,
    )


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    gemma: bool = False,
    var_hidden_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    check_norm(x, weight, var_hidden_size, out)
    if out is None:
        out = x.new_empty(x.shape)
    launch_rms_norm(x, weight, out, eps=eps, gemma=gemma, var_hidden_size=var_hidden_size)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual_alpha: float = 1.0,
    gemma: bool = False,
    var_hidden_size: int | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual_alpha * residual`, and that sum."""
    check_norm(x, weight, var_hidden_size, None if out is None else out[0])
    check_residual(x, residual, None if out is None else out[1])
    if out is None:
        out = (x.new_empty(x.shape), x.new_empty(x.shape))
    normed, residual_out = out
    launch_rms_norm(
        x,
        weight,
        normed,
        eps=eps,
        gemma=gemma,
        var_hidden_size=var_hidden_size,
        residual=residual,
        residual_out=residual_out,
        residual_alpha=residual_alpha,
    )
    return normed, residual_out
