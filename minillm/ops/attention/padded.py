"""Every sequence padded to the longest, so that one call serves the whole batch."""

from collections.abc import Callable
from typing import NamedTuple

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


class Padding(NamedTuple):
    """Padding repeats a real token, since unwritten slots may hold NaN and 0 * NaN is NaN."""

    query_index: Tensor  # [sequences, queries]: which token of the step each padded query is
    real_index: Tensor  # [tokens]: which padded query each token of the step is
    cache_index: Tensor  # [sequences * kv_heads * keys]: which vector of the cache each key is
    bias: Tensor  # [sequences, kv_heads, group * queries, keys]


def lay_out_padding(batch: Batch, spec: AttentionSpec, heads: int, pages: Tensor) -> Padding:
    _, kv_heads, block_size, _ = pages.shape
    queries = torch.arange(max(batch.query_lens), device=pages.device)
    keys = torch.arange(max(batch.seq_lens), device=pages.device)
    query_lens = batch.query_starts.diff()[:, None]
    seq_lens = batch.device_seq_lens[:, None]
    offsets = torch.minimum(queries, query_lens - 1)

    bias = score_bias(seq_lens - query_lens + offsets, keys, spec)
    bias = bias.masked_fill((keys >= seq_lens)[:, None, None], -torch.inf)
    bias = bias.expand(-1, heads, -1, -1).reshape(len(seq_lens), kv_heads, -1, len(keys))

    positions = torch.minimum(keys, seq_lens - 1)
    blocks = batch.tables.gather(1, positions // block_size).long()
    head = torch.arange(kv_heads, device=pages.device)[:, None]
    vectors = (blocks[:, None] * kv_heads + head) * block_size + positions[:, None] % block_size
    real_index = (queries < query_lens).flatten().nonzero().flatten()
    return Padding(batch.query_starts[:-1, None] + offsets, real_index, vectors.flatten(), bias)


def three_steps(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Matmul, masked softmax in float32, matmul. It asks nothing of the device."""
    scores = torch.add(bias, query.float() @ keys.float().mT, alpha=scale)
    return scores.softmax(-1).to(values.dtype) @ values


def one_call(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """The same through SDPA, which on a CPU is faster."""
    with without_cudnn(query.device):
        return F.scaled_dot_product_attention(
            query, keys, values, bias.to(query.dtype), scale=scale
        )


def padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    batch: Batch,
    spec: AttentionSpec,
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor] = three_steps,
) -> Tensor:
    num_tokens, heads, dim = query.shape
    dtype = query.dtype
    layout = (spec.causal, spec.window, spec.alibi_slopes, heads, cache.keys.shape)
    if layout not in batch.memo:  # the layers of a step share it
        batch.memo[layout] = lay_out_padding(batch, spec, heads, cache.keys)
    padding: Padding = batch.memo[layout]
    num_seqs, kv_heads, _, num_keys = padding.bias.shape

    def read(pages: Tensor, scale: float, new: Tensor) -> Tensor:
        vectors = pages.flatten(0, 2).index_select(0, padding.cache_index)
        vectors = from_cache(vectors, scale, dtype).view(num_seqs, kv_heads, num_keys, -1)
        return vectors if spec.new_keys_cached else with_new(vectors, new, batch)

    keys = read(cache.keys, cache.key_scale, key)
    values = read(cache.values, cache.value_scale, value)
    is_decode = num_tokens == num_seqs  # one query each, so no query is padding
    if not is_decode:
        query = query[padding.query_index].transpose(1, 2)  # [sequences, heads, queries, dim]
    # A group's query heads become more queries for their KV head, so keys are never repeated.
    output = attend(
        query.reshape(num_seqs, kv_heads, -1, dim), keys, values, padding.bias, spec.scale
    )
    if is_decode:
        return finish(output.reshape(num_tokens, heads, -1), spec)
    output = output.reshape(num_seqs, heads, -1, values.shape[-1]).transpose(1, 2)
    return finish(output.flatten(0, 1)[padding.real_index], spec)


def with_new(cached: Tensor, new: Tensor, batch: Batch) -> Tensor:
    """Put the step's own keys or values [tokens, kv_heads, dim] after each cached prefix."""
    positions = torch.arange(cached.shape[2], device=new.device)
    starts = batch.query_starts[:-1, None]
    ends = batch.query_starts[1:, None]
    index = positions - batch.device_seq_lens[:, None] + ends  # [sequences, keys]
    own = new[index.clamp(starts, ends - 1)].transpose(1, 2)
    return torch.where((index >= starts)[:, None, :, None], own, cached)
