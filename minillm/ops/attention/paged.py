"""The Triton kernels, which read the pages where they lie."""

import torch
from torch import Tensor

from minillm.ops.attention.interface import AttentionSpec, Batch, finish
from minillm.ops.kv_cache import FP8, KVCache
from minillm_kernels.card import card_of


def triton_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
) -> Tensor:
    from minillm_kernels.attention import paged_attention

    quantise_inside = spec.output_scale is not None and card_of(query.device).has_fp8
    out = torch.empty(query.shape, device=query.device, dtype=FP8 if quantise_inside else key.dtype)
    output_scale = spec.output_scale if quantise_inside else None
    paged_attention(
        query, cache, batch, out, scale=spec.scale, window=spec.window, output_scale=output_scale
    )
    return out if quantise_inside else finish(out, spec)
