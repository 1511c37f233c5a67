"""The Triton kernels, which read the pages where they lie."""

import torch
from torch import Tensor

from minillm.ops.attention.interface import AttentionSpec, Batch, finish
from minillm.ops.kv_cache import FP8, KVCache
from minillm_kernels.card import card_of


def triton_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
) -> Tensor:
    from minillm_kernels.paged_attention import Sequences, paged_attention

    quantise_inside = spec.output_scale is not None and card_of(query.device).has_fp8
    out = torch.empty(query.shape, device=query.device, dtype=FP8 if quantise_inside else key.dtype)
    sequences = Sequences(
        batch.query_starts,
        batch.device_seq_lens,
        batch.rows,
        batch.block_tables,
        batch.num_decodes,
        batch.decode_width,
        batch.shared_len,
    )
    output_scale = spec.output_scale if quantise_inside else None
    paged_attention(query, cache, sequences, out, spec.scale, spec.window, output_scale)
    return out if quantise_inside else finish(out, spec)
