"""Query and key norms, RoPE and the cache write, in one pass over a token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.fp8 import store_scaled
from minillm_kernels.launch import FP_FUSION
from minillm_kernels.norms import scale_by_weight
from minillm_kernels.pdl import has_pdl, wait_for_inputs


@triton.jit
def norm_and_turn(
    head_ptrs, live, pairs, cos, sin, weight_ptr, eps, DIM: tl.constexpr, GEMMA: tl.constexpr
):
    """Returns the two halves of each head, both [heads, DIM / 2]."""
    low = tl.load(head_ptrs + pairs, mask=live, other=0.0)
    high = tl.load(head_ptrs + DIM // 2 + pairs, mask=live, other=0.0)
    a, b = low.to(tl.float32), high.to(tl.float32)
    if weight_ptr is not None:
        factor = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / DIM + eps)[:, None]
        low_weight = tl.load(weight_ptr + pairs, mask=pairs < DIM // 2, other=0.0)
        high_weight = tl.load(weight_ptr + DIM // 2 + pairs, mask=pairs < DIM // 2, other=0.0)
        a = scale_by_weight(a * factor, low_weight, GEMMA).to(tl.float32)
        b = scale_by_weight(b * factor, high_weight, GEMMA).to(tl.float32)
    return (a * cos - b * sin).to(low.dtype), (b * cos + a * sin).to(low.dtype)


@triton.jit
def rope_and_cache_kernel(
    query_ptr, key_ptr, value_ptr, query_out_ptr, key_out_ptr, rotation_ptr,
    key_cache_ptr, value_cache_ptr, slots_ptr, query_weight_ptr, key_weight_ptr,
    query_stride, key_stride, value_stride, eps, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    GEMMA: tl.constexpr, HEADS_PAD: tl.constexpr, KV_HEADS_PAD: tl.constexpr, PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(USE_PDL)
    token, num_tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    HALF: tl.constexpr = DIM // 2
    pairs = tl.arange(0, PAIRS)[None, :]
    cos = tl.load(rotation_ptr + token * DIM + pairs, mask=pairs < HALF, other=0.0)
    sin_ptr = rotation_ptr + (num_tokens + token) * DIM + HALF  # the half with no minus sign
    sin = tl.load(sin_ptr + pairs, mask=pairs < HALF, other=0.0)

    if tl.program_id(1) == 0:  # queries, while a second program does the keys and values
        heads = tl.arange(0, HEADS_PAD)[:, None]
        is_query = (heads < HEADS) & (pairs < HALF)
        query = query_ptr + token * query_stride + heads * DIM
        q_low, q_high = norm_and_turn(
            query, is_query, pairs, cos, sin, query_weight_ptr, eps, DIM, GEMMA
        )
        query_out = query_out_ptr + (token * HEADS + heads) * DIM + pairs
        tl.store(query_out, q_low, mask=is_query)
        tl.store(query_out + HALF, q_high, mask=is_query)
    else:
        kv_heads = tl.arange(0, KV_HEADS_PAD)[:, None]
        live = (kv_heads < KV_HEADS) & (pairs < HALF)
        block, place = tl.load(slots_ptr + token), tl.load(slots_ptr + num_tokens + token)
        slot = ((block.to(tl.int64) * KV_HEADS + kv_heads) * BLOCK_SIZE + place) * DIM + pairs
        value = value_ptr + token * value_stride + kv_heads * DIM + pairs
        v_low, v_high = tl.load(value, mask=live), tl.load(value + HALF, mask=live)
        key = key_ptr + token * key_stride + kv_heads * DIM
        low, high = norm_and_turn(key, live, pairs, cos, sin, key_weight_ptr, eps, DIM, GEMMA)
        key_out = key_out_ptr + (token * KV_HEADS + kv_heads) * DIM + pairs
        tl.store(key_out, low, mask=live)
        tl.store(key_out + HALF, high, mask=live)
        store_scaled(key_cache_ptr + slot, low, key_scale, live)
        store_scaled(key_cache_ptr + slot + HALF, high, key_scale, live)
        store_scaled(value_cache_ptr + slot, v_low, value_scale, live)
        store_scaled(value_cache_ptr + slot + HALF, v_high, value_scale, live)


def with_packed_heads(x: Tensor) -> Tensor:
    """[tokens, heads, dim] in which only the tokens are strided, as in a view of a fused QKV."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Tensor,
    cache: tuple[Tensor, Tensor, float, float],
    slots: Tensor,
    norm_weights: tuple[Tensor, Tensor] | None,
    eps: float,
    *,
    gemma: bool = False,
) -> tuple[Tensor, Tensor]:
    if value.shape != key.shape:
        raise ValueError("the Triton cache write needs keys and values of one shape")
    key_cache, value_cache, key_scale, value_scale = cache
    query, key, value = with_packed_heads(query), with_packed_heads(key), with_packed_heads(value)
    (num_tokens, heads, dim), kv_heads = query.shape, key.shape[1]
    query_out, key_out = query.new_empty(query.shape), key.new_empty(key.shape)
    rope_and_cache_kernel[(num_tokens, 2)](
        query, key, value, query_out, key_out, rotation.contiguous(),
        key_cache, value_cache, slots.contiguous(), *(norm_weights or (None, None)),
        query.stride(0), key.stride(0), value.stride(0), eps, key_scale, value_scale,
        heads, kv_heads, dim, key_cache.shape[2],
        gemma, *(1 << (size - 1).bit_length() for size in (heads, kv_heads, dim // 2)),
        USE_PDL=has_pdl(query.device), launch_pdl=has_pdl(query.device), enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
    return query_out, key_out
