"""One SDPA call per sequence. The plainest backend, and the oracle for the others."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm.ops.attention.interface import (
    AttentionSpec,
    Batch,
    finish,
    from_cache,
    score_bias,
    without_cudnn,
)
from minillm.ops.kv_cache import KVCache


def attend_one(query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """One sequence. query: [heads, new, dim]. keys and values: [kv_heads, prefix + new, dim]."""
    query_len = query.shape[1]
    seq_len = keys.shape[1]
    plain = spec.window is None and spec.alibi_slopes is None
    mask = None
    is_causal = False
    if plain and query_len == seq_len:
        is_causal = spec.causal  # which lines up query 0 with key 0: right only with no prefix
    elif not plain or query_len > 1:  # a lone query is the newest token, and sees every key
        positions = torch.arange(seq_len, device=query.device)
        mask = score_bias(positions[-query_len:], positions, spec).to(query.dtype)[None]
    return F.scaled_dot_product_attention(
        query[None],
        keys[None],
        values[None],
        mask,
        is_causal=is_causal,
        scale=spec.scale,
        enable_gqa=True,
    )[0]


def read_sequence(pages: Tensor, block_table: Tensor, length: int) -> Tensor:
    """From [blocks, kv_heads, block_size, dim] to one sequence's [kv_heads, length, dim]."""
    num_blocks = math.ceil(length / pages.shape[2])
    own = pages.index_select(0, block_table[:num_blocks])
    return own.transpose(0, 1).flatten(1, 2)[:, :length]  # the last block's tail may hold anything


def loop_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    batch: Batch,
    spec: AttentionSpec,
    attend: Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor] = attend_one,
) -> Tensor:
    outputs = []
    start = 0
    sequences = zip(batch.tables, batch.query_lens, batch.seq_lens, strict=True)
    with without_cudnn(query.device):
        for block_table, query_len, seq_len in sequences:
            own = slice(start, start + query_len)
            start += query_len
            num_cached = seq_len if spec.new_keys_cached else seq_len - query_len
            keys = read_sequence(cache.keys, block_table, num_cached)
            keys = from_cache(keys, cache.key_scale, key.dtype)
            values = read_sequence(cache.values, block_table, num_cached)
            values = from_cache(values, cache.value_scale, value.dtype)
            if not spec.new_keys_cached:
                keys = torch.cat([keys, key[own].transpose(0, 1)], dim=1)
                values = torch.cat([values, value[own].transpose(0, 1)], dim=1)
            output = attend(query[own].transpose(0, 1), keys, values, spec)  # [heads, new, dim]
            outputs.append(output.transpose(0, 1))
    return finish(torch.cat(outputs), spec)
