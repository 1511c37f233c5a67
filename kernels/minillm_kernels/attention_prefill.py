"""Attention for sequences with many new tokens: a program for each tile of queries."""

import triton
import triton.language as tl

from minillm_kernels.attention import attend_keys, query_rows, start_rows
from minillm_kernels.kv_cache import store_scaled


@triton.jit
def find_tile(starts_ptr, tile, first_seq, num_seqs, TOKENS: tl.constexpr):
    """The sequence that a tile of queries belongs to, and which of its tiles this is.

    Sequence s owns the tiles from `starts[s] // TOKENS + s` on, which leaves room for its last,
    partial one. That number grows with s, so bisection finds the owner.
    """
    tile += tl.load(starts_ptr + first_seq) // TOKENS + first_seq
    low, high = first_seq, num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        starts_before = tl.load(starts_ptr + middle) // TOKENS + middle <= tile
        low, high = tl.where(starts_before, middle, low), tl.where(starts_before, high, middle)
    return low, tile - (tl.load(starts_ptr + low) // TOKENS + low)


@triton.jit(do_not_specialize=["first_seq", "num_seqs"])
def prefill_kernel(
    query_ptr, keys_ptr, values_ptr, out_ptr, starts_ptr, seq_lens_ptr, rows_ptr, tables_ptr,
    tables_stride, scale, value_scale, output_scale, first_seq, num_seqs,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, DIM_PAD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, tile of queries), the tiles in reverse so that the longest start first."""
    TOKENS: tl.constexpr = ROWS // GROUP
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    seq, own_tile = find_tile(starts_ptr, tile, first_seq, num_seqs, TOKENS)
    start = tl.load(starts_ptr + seq) + own_tile * TOKENS
    left = tl.load(starts_ptr + seq + 1) - start
    if left <= 0:
        return
    position, count = tl.load(seq_lens_ptr + seq) - left, tl.minimum(left, TOKENS)
    table_ptr = tables_ptr + tl.load(rows_ptr + seq).to(tl.int64) * tables_stride
    tokens, offsets, live = query_rows(start, count, KV_HEADS, GROUP, DIM, ROWS, DIM_PAD)
    query, output, top, total = start_rows(query_ptr, offsets, live, keys_ptr)

    if WINDOW:
        masked_from = tl.maximum(position + 1 - WINDOW, 0) // TILE * TILE
    else:  # tiles before the diagonal need no mask
        masked_from = position // TILE * TILE
        output, top, total = attend_keys(
            query, position + tokens, output, top, total,
            keys_ptr, values_ptr, table_ptr, 0, masked_from, scale,
            KV_HEADS, BLOCK_SIZE, DIM, WINDOW, TILE, False,
        )  # fmt: skip
    output, top, total = attend_keys(
        query, position + tokens, output, top, total,
        keys_ptr, values_ptr, table_ptr, masked_from, position + count, scale,
        KV_HEADS, BLOCK_SIZE, DIM, WINDOW, TILE, True,
    )  # fmt: skip
    output *= (value_scale / tl.maximum(total, 1e-30))[:, None]
    store_scaled(out_ptr + offsets, output, output_scale, live)
