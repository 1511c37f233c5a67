"""First kernels in Triton: two that fuse several of PyTorch's operations, and a tiled product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm.course.given import Matrix


@triton.jit
def silu_and_mul_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    """Grid: (token, block of features). x is [tokens, 2 * size], and out is [tokens, size]."""
    token = tl.program_id(0).to(tl.int64)  # an offset may pass 2 ** 31
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = features < size
    gate_ptrs = x_ptr + token * 2 * size + features
    gate = tl.load(gate_ptrs, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + size, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * size + features, gate * tl.sigmoid(gate) * up, mask=mask)


def silu_and_mul(x: Tensor) -> Tensor:
    size = x.shape[1] // 2
    out = x.new_empty(len(x), size)
    grid = (len(x), triton.cdiv(size, 1024))
    silu_and_mul_kernel[grid](x.contiguous(), out, size, BLOCK=1024)
    return out


@triton.jit
def rope_kernel(
    x_ptr,  # [tokens, heads, 2 * half]
    cos_ptr,  # [tokens, half]
    sin_ptr,
    out_ptr,
    token_stride,  # of x, which may be a slice of a wider tensor
    num_heads,
    half,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
):
    """Grid: (token,). A program holds all its token's heads, as a tile of [heads, pairs]."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    mask = (heads < num_heads) & (pairs < half)
    cos = tl.load(cos_ptr + token * half + pairs, mask=pairs < half, other=0.0)
    sin = tl.load(sin_ptr + token * half + pairs, mask=pairs < half, other=0.0)
    first_ptrs = x_ptr + token * token_stride + heads * 2 * half + pairs
    first = tl.load(first_ptrs, mask=mask, other=0.0)
    second = tl.load(first_ptrs + half, mask=mask, other=0.0)
    out_ptrs = out_ptr + (token * num_heads + heads) * 2 * half + pairs
    tl.store(out_ptrs, first * cos - second * sin, mask=mask)
    tl.store(out_ptrs + half, second * cos + first * sin, mask=mask)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    num_tokens, num_heads, head_dim = x.shape
    if not x[0].is_contiguous():
        x = x.contiguous()
    out = x.new_empty(x.shape)
    rope_kernel[(num_tokens,)](
        x,
        cos.contiguous(),
        sin.contiguous(),
        out,
        token_stride=x.stride(0),
        num_heads=num_heads,
        half=head_dim // 2,
        BLOCK_HEADS=triton.next_power_of_2(num_heads),
        BLOCK_PAIRS=triton.next_power_of_2(head_dim // 2),
    )
    return out


@triton.jit
def matmul_kernel(
    x_ptr,  # [M, K]
    weight_ptr,  # [N, K]
    out_ptr,  # [M, N]
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid: (tile of tokens, tile of outputs). Each number that is loaded serves a whole tile."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inputs = start + tl.arange(0, BLOCK_K)
        x_mask = (tokens < M) & (inputs[None, :] < K)
        x = tl.load(x_ptr + tokens * K + inputs[None, :], mask=x_mask, other=0.0)
        weight_mask = (outputs < N) & (inputs[:, None] < K)
        weight = tl.load(weight_ptr + outputs * K + inputs[:, None], mask=weight_mask, other=0.0)
        acc = tl.dot(x, weight, acc, input_precision="ieee")  # or float32 would lose digits
    tl.store(out_ptr + tokens * N + outputs, acc, mask=(tokens < M) & (outputs < N))


def linear(x: Tensor, weight: Matrix) -> Tensor:
    num_outputs, num_inputs = weight.shape
    out = torch.empty(len(x), num_outputs, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(len(x), 64), triton.cdiv(num_outputs, 64))
    matmul_kernel[grid](
        x.contiguous(),
        weight.dense().contiguous(),
        out,
        M=len(x),
        N=num_outputs,
        K=num_inputs,
        BLOCK_M=64,
        BLOCK_N=64,
        BLOCK_K=32,
    )
    return out
