"""Every sequence padded to the longest, then matmul, softmax, matmul. It runs anywhere."""

from typing import NamedTuple

import torch
from torch import Tensor

from minillm.ops.attention.interface import AttentionSpec, Batch, finish, from_cache, score_bias
from minillm.ops.kv_cache import KVCache


class Padding(NamedTuple):
    """Padding repeats a real token, since unwritten slots may hold NaN and 0 * NaN is NaN."""

    query_index: Tensor  # [sequences, queries]: which token of the step each padded query is
    real_index: Tensor  # [tokens]: which padded query each token of the step is
    cache_index: Tensor  # [sequences * kv_heads * keys]: which vector of the cache each key is
    bias: Tensor  # [sequences * kv_heads, group * queries, keys]


def lay_out_padding(batch: Batch, spec: AttentionSpec, heads: int, pages: Tensor) -> Padding:
    _, kv_heads, block_size, _ = pages.shape
    queries = torch.arange(max(batch.query_lens), device=pages.device)
    keys = torch.arange(max(batch.seq_lens), device=pages.device)
    new, total = batch.query_starts.diff()[:, None], batch.device_seq_lens[:, None]
    offsets = torch.minimum(queries, new - 1)

    bias = score_bias(total - new + offsets, keys, spec)
    bias = bias.masked_fill((keys >= total)[:, None, None], -torch.inf)
    bias = bias.expand(-1, heads, -1, -1).reshape(len(new) * kv_heads, -1, len(keys))

    positions = torch.minimum(keys, total - 1)
    blocks = batch.tables.gather(1, positions // block_size).long()
    head = torch.arange(kv_heads, device=pages.device)[:, None]
    vectors = (blocks[:, None] * kv_heads + head) * block_size + positions[:, None] % block_size
    real_index = (queries < new).flatten().nonzero().flatten()
    return Padding(batch.query_starts[:-1, None] + offsets, real_index, vectors.flatten(), bias)


def padded_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
) -> Tensor:
    heads, kv_heads, dtype = query.shape[1], key.shape[1], query.dtype
    layout = (spec.causal, spec.window, spec.alibi_slopes, heads, cache.keys.shape[1:3])
    if layout not in batch.memo:  # the layers of a step share it
        batch.memo[layout] = lay_out_padding(batch, spec, heads, cache.keys)
    padding: Padding = batch.memo[layout]
    folded, _, num_keys = padding.bias.shape

    def read(pages: Tensor, scale: float, new: Tensor) -> Tensor:
        vectors = pages.flatten(0, 2).index_select(0, padding.cache_index)
        vectors = from_cache(vectors, scale, dtype).view(folded, num_keys, -1)
        return vectors if spec.new_keys_cached else with_new(vectors, new, batch)

    keys = read(cache.keys, cache.key_scale, key)
    values = read(cache.values, cache.value_scale, value)
    is_decode = len(query) == len(batch.seq_lens)  # one query each, so no query is padding
    if not is_decode:
        query = query[padding.query_index].transpose(1, 2)  # [sequences, heads, queries, dim]
    # A group's query heads become more rows for their KV head, so keys are never repeated.
    query = query.reshape(folded, -1, query.shape[-1])
    scores = torch.baddbmm(padding.bias, query.float(), keys.float().mT, alpha=spec.scale)
    output = torch.bmm(scores.softmax(-1).to(dtype), values)
    if is_decode:
        return finish(output.view(len(key), heads, -1), spec)
    output = output.view(folded // kv_heads, heads, -1, values.shape[-1]).transpose(1, 2)
    return finish(output.flatten(0, 1)[padding.real_index], spec)


def with_new(cached: Tensor, new: Tensor, batch: Batch) -> Tensor:
    """Put the step's own keys or values [tokens, kv_heads, dim] after each cached prefix."""
    positions = torch.arange(cached.shape[1], device=new.device)
    starts, ends = batch.query_starts[:-1, None], batch.query_starts[1:, None]
    index = positions - batch.device_seq_lens[:, None] + ends  # [sequences, keys]
    own = new[index.clamp(starts, ends - 1)].transpose(1, 2)
    return torch.where((index >= starts)[:, None, :, None], own, cached.view_as(own)).flatten(0, 1)
