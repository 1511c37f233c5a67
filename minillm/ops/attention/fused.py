"""Prefill with no cached prefix: PyTorch's fused kernels, straight on the packed new tokens."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm.ops.attention.interface import AttentionSpec, Batch, finish, without_cudnn
from minillm.ops.kv_cache import KVCache


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
) -> Tensor:
    """Reads no page and builds no mask. Neighbours of equal length go in one call, as a view."""
    outputs = []
    start = 0
    with without_cudnn(query.device):
        for query_len, neighbours in groupby(batch.query_lens):
            end = start + query_len * len(list(neighbours))
            output = F.scaled_dot_product_attention(
                as_sequences(query[start:end], query_len),
                as_sequences(key[start:end], query_len),
                as_sequences(value[start:end], query_len),
                is_causal=spec.causal,
                scale=spec.scale,
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
            start = end
    return finish(torch.cat(outputs), spec)


def as_sequences(x: Tensor, length: int) -> Tensor:
    """From [tokens, heads, dim] to [sequences, heads, length, dim]."""
    return x.unflatten(0, (-1, length)).transpose(1, 2)
