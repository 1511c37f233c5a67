"""Attention for sequences with few new tokens.

They have too few queries to fill a card, so their keys are split over programs, and the parts are
merged (Flash-Decoding: Dao et al., 2023). A prefix that all of them share is one more part, which
is computed for all of them together and so read once (Hydragen: Juravsky et al., 2024).

A part is a normalised output and the logarithm of its total weight. Their buffers are
[sequences, KV heads, rows in use, parts, DIM_PAD], and the same without the last.
"""

import triton
import triton.language as tl

from minillm_kernels.attention import attend_keys, query_rows, start_rows
from minillm_kernels.kv_cache import store_scaled
from minillm_kernels.overlap import wait_for_inputs


@triton.jit
def store_part(parts_ptr, log_totals_ptr, places, is_real, output, top, total, value_scale):
    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    offsets = places[:, None] * output.shape[1] + tl.arange(0, output.shape[1])[None, :]
    tl.store(parts_ptr + offsets, output * (value_scale / total)[:, None], mask=is_real[:, None])
    tl.store(log_totals_ptr + places, top + tl.log2(total), mask=is_real)


@triton.jit(do_not_specialize=["num_parts", "used_rows"])
def decode_kernel(
    query_ptr, keys_ptr, values_ptr, out_ptr, starts_ptr, seq_lens_ptr, rows_ptr, tables_ptr,
    tables_stride, scale, value_scale, output_scale,
    parts_ptr, log_totals_ptr, num_parts, used_rows, shared_len_ptr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, DIM_PAD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, split, sequence). With one part, parts_ptr is None and there is no merge."""
    split, splits, seq = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    start, seq_len = tl.load(starts_ptr + seq), tl.load(seq_lens_ptr + seq)
    new = tl.load(starts_ptr + seq + 1) - start
    table_ptr = tables_ptr + tl.load(rows_ptr + seq).to(tl.int64) * tables_stride
    wait_for_inputs(OVERLAP)  # those four were copied from the host before the step began
    tokens, offsets, live = query_rows(start, new, KV_HEADS, GROUP, DIM, ROWS, DIM_PAD)
    query, output, top, total = start_rows(query_ptr, offsets, live, keys_ptr)

    if shared_len_ptr is not None:
        oldest = tl.load(shared_len_ptr) // TILE * TILE
    else:
        oldest = tl.maximum(seq_len - new + 1 - WINDOW, 0) // TILE * TILE if WINDOW else 0
    share = tl.cdiv(tl.maximum(seq_len - oldest, 0), splits * TILE) * TILE
    first = oldest + split * share
    output, top, total = attend_keys(
        query, seq_len - new + tokens, output, top, total,
        keys_ptr, values_ptr, table_ptr, first, tl.minimum(first + share, seq_len), scale,
        KV_HEADS, BLOCK_SIZE, DIM, WINDOW, TILE, True,
    )  # fmt: skip
    if parts_ptr is None:
        output *= (value_scale / tl.maximum(total, 1e-30))[:, None]
        store_scaled(out_ptr + offsets, output, output_scale, live)
    else:
        rows = (seq * KV_HEADS + tl.program_id(0)) * used_rows + tl.arange(0, ROWS)
        places = rows * num_parts + split
        store_part(parts_ptr, log_totals_ptr, places, tokens < new, output, top, total, value_scale)


@triton.jit(do_not_specialize=["num_parts", "num_seqs"])
def shared_prefix_kernel(
    query_ptr, keys_ptr, values_ptr, rows_ptr, tables_ptr, tables_stride, scale, value_scale,
    parts_ptr, log_totals_ptr, num_parts, num_seqs, shared_len_ptr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr,
    DIM_PAD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DECODE_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, split, tile of sequences), each with one query. It fills the last parts."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_seq = tl.program_id(2) * (ROWS // GROUP)
    count = tl.minimum(num_seqs - first_seq, ROWS // GROUP)
    seqs, offsets, live = query_rows(first_seq, count, KV_HEADS, GROUP, DIM, ROWS, DIM_PAD)
    query, output, top, total = start_rows(query_ptr, offsets, live, keys_ptr)

    shared_len = tl.load(shared_len_ptr) // DECODE_TILE * DECODE_TILE  # where decode_kernel starts
    share = tl.cdiv(shared_len, splits * TILE) * TILE
    first, last = split * share, tl.minimum((split + 1) * share, shared_len)
    table_ptr = tables_ptr + tl.load(rows_ptr).to(tl.int64) * tables_stride  # any one's will do
    output, top, total = attend_keys(
        query, shared_len + seqs, output, top, total, keys_ptr, values_ptr, table_ptr, first, last,
        scale, KV_HEADS, BLOCK_SIZE, DIM, 0, TILE, True,
    )  # fmt: skip
    rows = ((first_seq + seqs) * KV_HEADS + tl.program_id(0)) * GROUP + tl.arange(0, ROWS) % GROUP
    places = (rows + 1) * num_parts - splits + split
    store_part(parts_ptr, log_totals_ptr, places, seqs < count, output, top, total, value_scale)


@triton.jit(do_not_specialize=["num_parts"])
def merge_kernel(
    parts_ptr, log_totals_ptr, out_ptr, starts_ptr, num_parts, output_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr,
    PARTS_PAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, row, sequence). Averages the parts by their total weights."""
    kv_head, row, seq = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, end = tl.load(starts_ptr + seq) + row // GROUP, tl.load(starts_ptr + seq + 1)
    wait_for_inputs(OVERLAP)
    if token >= end:
        return
    each, dims = tl.arange(0, PARTS_PAD), tl.arange(0, DIM_PAD)
    places = ((seq * KV_HEADS + kv_head) * tl.num_programs(1) + row) * num_parts + each
    log_totals = tl.load(log_totals_ptr + places, mask=each < num_parts, other=float("-inf"))
    offsets = places[:, None] * DIM_PAD + dims[None, :]
    outputs = tl.load(parts_ptr + offsets, mask=(each < num_parts)[:, None], other=0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    output = tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights)
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    store_scaled(out_ptr + head * DIM + dims, output, output_scale, dims < DIM)
