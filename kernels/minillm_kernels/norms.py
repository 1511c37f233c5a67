"""RMSNorm, alone and fused with the residual add. Each number is read once and written once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION
from minillm_kernels.shapes import check_norm, check_residual


@triton.jit
def scale_by_weight(normed, weight, GEMMA: tl.constexpr):
    """From float32 to the weight's dtype, rounding where transformers does."""
    if GEMMA:
        scaled = normed * (1 + weight.to(tl.float32))
    else:
        scaled = normed.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)
    return scaled.to(weight.dtype)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, total_ptr,  # the residual and the total may be None
    x_stride, residual_stride, num_rows, eps, residual_alpha,
    WIDTH: tl.constexpr, VAR_WIDTH: tl.constexpr, GEMMA: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    live = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(x_ptr + rows * x_stride + columns, mask=live, other=0.0)
    weight = tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + rows * residual_stride + columns, mask=live, other=0.0)
        x = (x.to(tl.float32) + residual_alpha * residual.to(tl.float32)).to(weight.dtype)
        tl.store(total_ptr + rows * WIDTH + columns, x, mask=live)
    x = x.to(tl.float32)
    variance = tl.sum(tl.where(columns < VAR_WIDTH, x * x, 0.0), axis=1) / VAR_WIDTH
    normed = x * tl.rsqrt(variance + eps)[:, None]
    tl.store(out_ptr + rows * WIDTH + columns, scale_by_weight(normed, weight, GEMMA), mask=live)


def as_rows(x: Tensor) -> Tensor:
    """[rows, width] with adjacent features: a view where the strides allow, otherwise a copy."""
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor,
    total: Tensor | None,
    eps: float,
    residual_alpha: float,
    gemma: bool,
    var_hidden_size: int | None,
) -> None:
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    num_rows, width = x.shape
    block = 1 << (width - 1).bit_length()
    rows = max(1, 1024 // block)  # narrow rows share a program, or it would have too little to do
    rms_norm_kernel[(-(-num_rows // rows),)](
        x, residual, weight.contiguous(), out, total,
        x.stride(0), 0 if residual is None else residual.stride(0),
        num_rows, float(eps), float(residual_alpha),
        width, var_hidden_size or width, gemma, rows, block,
        num_warps=min(max(block // 512, 4), 16), enable_fp_fusion=FP_FUSION,
    )  # fmt: skip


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
    out = x.new_empty(x.shape) if out is None else out
    launch(x, None, weight, out, None, eps, 1.0, gemma, var_hidden_size)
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
    check_norm(x, weight, var_hidden_size, out and out[0])
    check_residual(x, residual, out and out[1])
    normed, total = out or (x.new_empty(x.shape), x.new_empty(x.shape))
    launch(x, residual, weight, normed, total, eps, residual_alpha, gemma, var_hidden_size)
    return normed, total
