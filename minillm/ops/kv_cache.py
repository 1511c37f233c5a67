"""The paged KV cache, and what happens to keys on their way into it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.ops.norms import rms_norm

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class KVCache(NamedTuple):
    """One layer's part of the pool. An FP8 cache holds each number divided by its scale."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: Tensor  # [blocks, kv_heads, block_size, value_dim]
    key_scale: float = 1.0
    value_scale: float = 1.0


def to_fp8(x: Tensor, scale: float) -> Tensor:
    """Saturates: e4m3 has no infinity, so a bare cast turns a large value into NaN."""
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def rope(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn each pair (i, i + dim / 2) of x [tokens, heads, dim] by its position's angle."""
    cos, signed_sin = rotation.unbind()  # each [tokens, 1, dim], float32
    half = x.shape[-1] // 2
    first, second = x.split_with_sizes([half, half], dim=-1)
    partners = torch.cat([second, first], dim=-1)
    return (x * cos).addcmul_(partners, signed_sin).type_as(x)


def write_kv(key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
    """key and value: [tokens, kv_heads, dim]. slots: [2, tokens], a block and a place in it."""
    blocks, offsets = slots.unbind()
    if cache.keys.dtype == FP8:
        key = to_fp8(key, cache.key_scale)
        value = to_fp8(value, cache.value_scale)
    cache.keys[blocks, :, offsets] = key
    cache.values[blocks, :, offsets] = value


def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Tensor,
    cache: KVCache,
    slots: Tensor,
    norm_weights: tuple[Tensor, Tensor] | None,  # for models that normalise each query and key head
    eps: float,
    *,
    norm: Callable[..., Tensor] = rms_norm,
    rope: Callable[..., Tensor] = rope,
    write_kv: Callable[..., None] = write_kv,
    **norm_options: Any,  # the keywords of rms_norm
) -> tuple[Tensor, Tensor]:
    """Everything between the QKV product and attention. Returns the turned query and key."""
    if norm_weights is not None:
        query = norm(query, norm_weights[0], eps, **norm_options)
        key = norm(key, norm_weights[1], eps, **norm_options)
    query = rope(query, rotation)
    key = rope(key, rotation)
    write_kv(key, value, cache, slots)
    return query, key
