"""RMSNorm (Zhang and Sennrich, 2019) as one kernel, with the residual add fused into it."""

from collections import deque
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def rms_norm_kernel(
    x_ptr,  # [tokens, heads, size]; hidden states count as one head
    residual_ptr,  # the same shape, contiguous, or None
    weight_ptr,  # [size]
    out_ptr,
    sum_ptr,  # for x + residual, or None
    token_stride,  # of x, which may be a slice of a wider tensor
    size,
    eps,
    BLOCK: tl.constexpr,
):
    """Grid: (token, head). A program keeps its vector in registers, so reads it only once."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    features = tl.arange(0, BLOCK)
    mask = features < size
    offsets = (token * tl.num_programs(1) + head) * size + features
    x = tl.load(x_ptr + token * token_stride + head * size + features, mask=mask, other=0.0)
    weight = tl.load(weight_ptr + features, mask=mask, other=0.0)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, mask=mask, other=0.0)
        tl.store(sum_ptr + offsets, x, mask=mask)
    wide = x.to(tl.float32)
    mean_square = tl.sum(wide * wide) / size
    normed = wide * tl.rsqrt(mean_square + eps)
    tl.store(out_ptr + offsets, normed.to(x.dtype) * weight, mask=mask)  # round, then scale


def launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor,
    summed: Tensor | None,
) -> None:
    size = len(weight)
    if not x[0].is_contiguous():
        x = x.contiguous()
    rms_norm_kernel[(len(x), x[0].numel() // size)](
        x_ptr=x,
        residual_ptr=residual,
        weight_ptr=weight,
        out_ptr=out,
        sum_ptr=summed,
        token_stride=x.stride(0),
        size=size,
        eps=eps,
        BLOCK=triton.next_power_of_2(size),
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch(x, None, weight, eps, out, None)
    return out


def new_output(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    output_like: Callable[[Tensor], Tensor] = new_output,
) -> tuple[Tensor, Tensor]:
    out = output_like(x)
    summed = output_like(x)
    launch(x, residual.contiguous(), weight, eps, out, summed)
    return out, summed


class OutputCache:
    """Four buffers used in turn, so that `add_rms_norm` allocates nothing.

    A call takes two, so its results live until it has been called twice more.
    """

    def __init__(self, like: Tensor, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.buffers = deque(like.new_empty(4, max_tokens, like.shape[-1]))

    def output_like(self, x: Tensor) -> Tensor:
        """A buffer never grows or moves, so a larger input gets a new tensor."""
        if len(x) > self.max_tokens:
            return new_output(x)
        self.buffers.rotate()
        return self.buffers[0][: len(x)]
