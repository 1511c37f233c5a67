"""Query and key norms, RoPE and the cache write, in one pass over a token's heads.

RoPE turns each pair (i, i + HEAD_DIM / 2) of a head by an angle. So the kernel holds a
head as two halves, `low` and `high`, in which the partners have the same index.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.fp8 import store_scaled
from minillm_kernels.launch import FP_FUSION, next_power_of_2
from minillm_kernels.norms import scale_by_weight
from minillm_kernels.pdl import has_pdl, wait_for_inputs


@triton.jit
def norm_and_rotate(
    head_ptrs,  # [heads, 1]: where each head begins.
    mask,  # [heads, pairs]
    pairs,  # [1, pairs]
    cos,  # [1, pairs]
    sin,  # [1, pairs]
    weight_ptr,  # [HEAD_DIM], or None for no norm.
    eps,
    HEAD_DIM: tl.constexpr,
    GEMMA: tl.constexpr,
):
    """Returns the low and the high half of each head, both [heads, pairs]."""
    HALF: tl.constexpr = HEAD_DIM // 2
    dtype = head_ptrs.dtype.element_ty
    low = tl.load(head_ptrs + pairs, mask=mask, other=0.0)
    high = tl.load(head_ptrs + HALF + pairs, mask=mask, other=0.0)
    low = low.to(tl.float32)
    high = high.to(tl.float32)
    if weight_ptr is not None:
        variance = tl.sum(low * low + high * high, axis=1) / HEAD_DIM
        factor = tl.rsqrt(variance + eps)[:, None]
        low_weight = tl.load(weight_ptr + pairs, mask=pairs < HALF, other=0.0)
        high_weight = tl.load(weight_ptr + HALF + pairs, mask=pairs < HALF, other=0.0)
        low = scale_by_weight(low * factor, low_weight, GEMMA=GEMMA).to(tl.float32)
        high = scale_by_weight(high * factor, high_weight, GEMMA=GEMMA).to(tl.float32)
    rotated_low = (low * cos - high * sin).to(dtype)
    rotated_high = (high * cos + low * sin).to(dtype)
    return rotated_low, rotated_high


@triton.jit
def rope_and_cache_kernel(
    query_ptr,  # [tokens, HEADS, HEAD_DIM]
    key_ptr,  # [tokens, KV_HEADS, HEAD_DIM]
    value_ptr,  # [tokens, KV_HEADS, HEAD_DIM]
    query_out_ptr,  # [tokens, HEADS, HEAD_DIM]
    key_out_ptr,  # [tokens, KV_HEADS, HEAD_DIM]
    rotation_ptr,  # [2, tokens, 1, HEAD_DIM]: cosines, then sines.
    key_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    value_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    slot_mapping_ptr,  # [2, tokens]: each token's block, then its offset in that block.
    query_weight_ptr,  # [HEAD_DIM], or None for no norm.
    key_weight_ptr,  # [HEAD_DIM], or None for no norm.
    query_stride,
    key_stride,
    value_stride,
    eps,
    key_scale,
    value_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GEMMA: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (token, 2). One program takes the queries, and one the keys and values."""
    HALF: tl.constexpr = HEAD_DIM // 2
    wait_for_inputs(USE_PDL=USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    num_tokens = tl.num_programs(0)
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    cos = tl.load(rotation_ptr + token * HEAD_DIM + pairs, mask=pairs < HALF, other=0.0)
    # The low half of the sines is negated, so read the high half.
    sin_ptr = rotation_ptr + (num_tokens + token) * HEAD_DIM + HALF
    sin = tl.load(sin_ptr + pairs, mask=pairs < HALF, other=0.0)

    if tl.program_id(1) == 0:
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        query_mask = (heads < HEADS) & (pairs < HALF)
        query_low, query_high = norm_and_rotate(
            head_ptrs=query_ptr + token * query_stride + heads * HEAD_DIM,
            mask=query_mask,
            pairs=pairs,
            cos=cos,
            sin=sin,
            weight_ptr=query_weight_ptr,
            eps=eps,
            HEAD_DIM=HEAD_DIM,
            GEMMA=GEMMA,
        )
        query_out_ptrs = query_out_ptr + (token * HEADS + heads) * HEAD_DIM + pairs
        tl.store(query_out_ptrs, query_low, mask=query_mask)
        tl.store(query_out_ptrs + HALF, query_high, mask=query_mask)
    else:
        kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
        kv_mask = (kv_heads < KV_HEADS) & (pairs < HALF)
        block = tl.load(slot_mapping_ptr + token)
        offset_in_block = tl.load(slot_mapping_ptr + num_tokens + token)
        slots = (block.to(tl.int64) * KV_HEADS + kv_heads) * BLOCK_SIZE + offset_in_block
        offsets = slots * HEAD_DIM + pairs  # [BLOCK_KV_HEADS, BLOCK_PAIRS]

        value_ptrs = value_ptr + token * value_stride + kv_heads * HEAD_DIM + pairs
        value_low = tl.load(value_ptrs, mask=kv_mask)
        value_high = tl.load(value_ptrs + HALF, mask=kv_mask)
        key_low, key_high = norm_and_rotate(
            head_ptrs=key_ptr + token * key_stride + kv_heads * HEAD_DIM,
            mask=kv_mask,
            pairs=pairs,
            cos=cos,
            sin=sin,
            weight_ptr=key_weight_ptr,
            eps=eps,
            HEAD_DIM=HEAD_DIM,
            GEMMA=GEMMA,
        )
        key_out_ptrs = key_out_ptr + (token * KV_HEADS + kv_heads) * HEAD_DIM + pairs
        tl.store(key_out_ptrs, key_low, mask=kv_mask)
        tl.store(key_out_ptrs + HALF, key_high, mask=kv_mask)

        store_scaled(key_cache_ptr + offsets, key_low, key_scale, kv_mask)
        store_scaled(key_cache_ptr + offsets + HALF, key_high, key_scale, kv_mask)
        store_scaled(value_cache_ptr + offsets, value_low, value_scale, kv_mask)
        store_scaled(value_cache_ptr + offsets + HALF, value_high, value_scale, kv_mask)


def with_packed_heads(x: Tensor) -> Tensor:
    """[tokens, heads, head_dim] with no gaps inside a token, as a view of QKV has."""
    if x.stride()[1:] == (x.shape[2], 1):
        return x
    return x.contiguous()


def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Tensor,
    cache: tuple[Tensor, Tensor, float, float],  # Keys, values and their FP8 scales.
    slots: Tensor,
    norm_weights: tuple[Tensor, Tensor] | None,
    eps: float,
    *,
    gemma: bool = False,
) -> tuple[Tensor, Tensor]:
    """Writes the keys and values to the cache. Returns the rotated query and key."""
    if value.shape != key.shape:
        raise ValueError("the Triton cache write needs keys and values of one shape")
    key_cache, value_cache, key_scale, value_scale = cache
    query_weight, key_weight = norm_weights or (None, None)
    query = with_packed_heads(query)
    key = with_packed_heads(key)
    value = with_packed_heads(value)
    num_tokens, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    query_out = query.new_empty(query.shape)
    key_out = key.new_empty(key.shape)
    use_pdl = has_pdl(query.device)
    rope_and_cache_kernel[(num_tokens, 2)](
        query_ptr=query,
        key_ptr=key,
        value_ptr=value,
        query_out_ptr=query_out,
        key_out_ptr=key_out,
        rotation_ptr=rotation.contiguous(),
        key_cache_ptr=key_cache,
        value_cache_ptr=value_cache,
        slot_mapping_ptr=slots.contiguous(),
        query_weight_ptr=query_weight,
        key_weight_ptr=key_weight,
        query_stride=query.stride(0),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        eps=eps,
        key_scale=key_scale,
        value_scale=value_scale,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=key_cache.shape[2],
        GEMMA=gemma,
        BLOCK_HEADS=next_power_of_2(heads),
        BLOCK_KV_HEADS=next_power_of_2(kv_heads),
        BLOCK_PAIRS=next_power_of_2(head_dim // 2),
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        enable_fp_fusion=FP_FUSION,
    )
    return query_out, key_out
