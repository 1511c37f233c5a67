"""Solutions to the exercises of lesson 07."""

import torch
from torch import Tensor

from minillm import course

if course.HAS_TRITON:
    import triton
    import triton.language as tl
else:
    from minillm.course.without_triton import tl, triton


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    gemma: bool = False,
    residual_alpha: float = 1.0,
    var_hidden_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    total = (x.float() + residual_alpha * residual.float()).to(x.dtype)
    wide = total.float()
    mean_square = wide[..., :var_hidden_size].square().mean(-1, keepdim=True)
    normed = wide * torch.rsqrt(mean_square + eps)
    if gemma:
        return (normed * (1 + weight.float())).to(x.dtype), total
    return normed.to(x.dtype) * weight, total


@triton.jit
def tiled_norm_kernel(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros([BLOCK], tl.float32)  # a sum for each place, so that we reduce only once
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row_start + columns, mask=columns < WIDTH, other=0.0)
        squares += x * x
    factor = tl.rsqrt(tl.sum(squares, axis=0) / WIDTH + eps)
    for start in range(0, WIDTH, BLOCK):  # x is read again: 12 bytes for each number, not 8
        columns = start + tl.arange(0, BLOCK)
        live = columns < WIDTH
        x = tl.load(x_ptr + row_start + columns, mask=live)
        weight = tl.load(weight_ptr + columns, mask=live)
        tl.store(out_ptr + row_start + columns, x * factor * weight, mask=live)


def tiled_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    tiled_norm_kernel[(len(x),)](x, weight, out, eps, x.shape[1], BLOCK=4096)
    return out
