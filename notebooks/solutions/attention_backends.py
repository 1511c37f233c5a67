"""Solutions to the exercises of lesson 08."""

import torch
from torch import Tensor

from minillm import course
from minillm.course.attention_cases import each_query
from minillm.ops.attention import AttentionSpec, Batch, KVCache

if course.HAS_TRITON:
    import triton
    import triton.language as tl
else:
    from minillm.course.without_triton import tl, triton


def merge(outputs: Tensor, log_totals: Tensor) -> Tensor:
    """A part's share of the total weight is a softmax again, over the parts."""
    return (log_totals.softmax(dim=0)[..., None] * outputs).sum(dim=0)


@triton.jit
def window_kernel(
    query_ptr, keys_ptr, values_ptr, out_ptr, tables_ptr, lengths_ptr, table_width, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    kv_head, dims = head // (HEADS // KV_HEADS), tl.arange(0, DIM)
    own = (token * HEADS + head) * DIM + dims
    q = tl.load(query_ptr + own)
    length = tl.load(lengths_ptr + token)

    top = tl.full([1], float("-inf"), tl.float32)
    total, output = tl.zeros([1], tl.float32), tl.zeros([DIM], tl.float32)
    # The one change. Tiles need not line up with blocks, so older keys are never even read.
    for start in range(tl.maximum(length - window, 0), length, TILE):
        positions = start + tl.arange(0, TILE)
        live = positions < length
        table = tables_ptr + token * table_width
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=live, other=0).to(tl.int64)
        slots = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = slots[:, None] * DIM + dims[None, :]
        keys = tl.load(keys_ptr + offsets, mask=live[:, None], other=0.0)
        values = tl.load(values_ptr + offsets, mask=live[:, None], other=0.0)
        scores = tl.where(live, tl.sum(keys * q[None, :], axis=1) * scale, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, axis=0))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top)
        total = total * shrink + tl.sum(weights, axis=0)
        output = output * shrink + tl.sum(weights[:, None] * values, axis=0)
        top = new_top
    tl.store(out_ptr + own, output / total)


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
) -> Tensor:
    (tokens, heads, dim), (_, kv_heads, block_size, _) = query.shape, cache.keys.shape
    tables, lengths = each_query(batch)
    out = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    window = spec.window or max(batch.seq_lens)
    window_kernel[(tokens, heads)](
        query.contiguous(), cache.keys, cache.values, out, tables, lengths, tables.stride(0),
        spec.scale, window, heads, kv_heads, block_size, dim, 32,
    )  # fmt: skip
    return out
