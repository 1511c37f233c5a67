"""Causal attention over a paged KV cache.

Keys are taken a tile at a time under an online softmax (FlashAttention: Dao et al., 2022). A
program serves one KV head, with the query heads that share it as extra rows, so each key is read
once. Decode has too few queries to fill a card, so it also splits the keys over programs and
merges the parts (Flash-Decoding: Dao et al., 2023).
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.attention_tiles import MAX_SPLITS, decode_tiles, num_splits, prefill_tiles
from minillm_kernels.card import card_of
from minillm_kernels.kv_cache import store_scaled

LOWEST = tl.constexpr(-1e30)  # not -inf, or a row that has seen no key would compute inf - inf


class Sequences(NamedTuple):
    query_starts: Tensor  # [sequences + 1]
    seq_lens: Tensor  # [sequences]
    rows: Tensor  # [sequences]: each one's row of block_tables
    block_tables: Tensor
    num_decodes: int  # so many leading sequences have at most `decode_width` new tokens
    decode_width: int


@triton.jit
def attend_keys(
    query, positions, output, top, total, keys_ptr, values_ptr, table_ptr, first, last, scale,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys `first` to `last - 1` into each row's running output, top score and total weight.

    query: [rows, dim], at `positions` [rows]. Unless MASKED, every row sees all of these keys.
    """
    dims = tl.arange(0, query.shape[1])[None, :]
    for start in range(first, last, TILE):
        key_positions = start + tl.arange(0, TILE)
        live = key_positions < last if MASKED else tl.full([TILE], True, tl.int1)
        blocks = tl.load(table_ptr + key_positions // BLOCK_SIZE, mask=live, other=0).to(tl.int64)
        slots = (blocks * KV_HEADS + tl.program_id(0)) * BLOCK_SIZE + key_positions % BLOCK_SIZE
        # Slots past the end may hold NaN, which even a weight of 0 would let through.
        offsets, readable = slots[:, None] * DIM + dims, live[:, None] & (dims < DIM)
        keys = tl.load(keys_ptr + offsets, mask=readable, other=0.0).to(query.dtype)
        values = tl.load(values_ptr + offsets, mask=readable, other=0.0).to(query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if MASKED:
            distance = positions[:, None] - key_positions[None, :]
            visible = live[None, :] & (distance >= 0)
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, axis=1)
        output *= shrink[:, None]
        output = tl.dot(weights.to(query.dtype), values, output, input_precision="ieee")
        top = new_top
    return output, top, total


@triton.jit
def query_rows(
    first_token, num_tokens, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, DIM_PAD: tl.constexpr,
):  # fmt: skip
    """A program's rows go token by token, and within a token through this KV head's query heads.

    Returns each row's token, counted from `first_token`, then offsets and a mask, [ROWS, DIM_PAD].
    """
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    tokens = rows // GROUP
    heads = (
        (first_token + tokens).to(tl.int64) * KV_HEADS + tl.program_id(0)
    ) * GROUP + rows % GROUP
    return tokens, heads[:, None] * DIM + dims, (tokens < num_tokens)[:, None] & (dims < DIM)


@triton.jit
def decode_kernel(
    query_ptr, keys_ptr, values_ptr, out_ptr, starts_ptr, seq_lens_ptr, rows_ptr, tables_ptr,
    tables_stride, scale, value_scale, output_scale, parts_ptr, log_totals_ptr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, DIM_PAD: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, split, sequence). With one split, parts_ptr is None and there is no merge."""
    split, splits, seq = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    start, seq_len = tl.load(starts_ptr + seq), tl.load(seq_lens_ptr + seq)
    new = tl.load(starts_ptr + seq + 1) - start
    table_ptr = tables_ptr + tl.load(rows_ptr + seq).to(tl.int64) * tables_stride
    tokens, offsets, live = query_rows(start, new, KV_HEADS, GROUP, DIM, ROWS, DIM_PAD)
    query = tl.load(query_ptr + offsets, mask=live, other=0.0)

    oldest = tl.maximum(seq_len - new + 1 - WINDOW, 0) // TILE * TILE if WINDOW else 0
    share = tl.cdiv(seq_len - oldest, splits * TILE) * TILE
    first = oldest + split * share
    output = tl.zeros([ROWS, DIM_PAD], tl.float32)
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    output, top, total = attend_keys(
        query, seq_len - new + tokens, output, top, total,
        keys_ptr, values_ptr, table_ptr, first, tl.minimum(first + share, seq_len), scale,
        KV_HEADS, BLOCK_SIZE, DIM, WINDOW, TILE, True,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    output *= (value_scale / total)[:, None]
    if parts_ptr is None:
        store_scaled(out_ptr + offsets, output, output_scale, live)
    else:  # parts: [sequences, KV heads, ROWS, splits, DIM_PAD]
        parts = ((seq * KV_HEADS + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)) * splits + split
        dims = tl.arange(0, DIM_PAD)[None, :]
        tl.store(parts_ptr + parts[:, None] * DIM_PAD + dims, output, mask=live)
        tl.store(log_totals_ptr + parts, top + tl.log2(total), mask=tokens < new)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts_ptr, log_totals_ptr, out_ptr, starts_ptr, splits, output_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr,
    ROWS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Grid: (KV head, row, sequence). Averages the splits' outputs by their total weights."""
    kv_head, row, seq = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token = tl.load(starts_ptr + seq) + row // GROUP
    if token >= tl.load(starts_ptr + seq + 1):
        return
    each, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_PAD)
    parts = ((seq * KV_HEADS + kv_head) * ROWS + row) * splits + each
    log_totals = tl.load(log_totals_ptr + parts, mask=each < splits, other=float("-inf"))
    readable = (each < splits)[:, None] & (dims < DIM)[None, :]
    outputs = tl.load(
        parts_ptr + parts[:, None] * DIM_PAD + dims[None, :], mask=readable, other=0.0
    )
    weights = tl.exp2(log_totals - tl.max(log_totals))
    output = tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights)
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    store_scaled(out_ptr + head * DIM + dims, output, output_scale, dims < DIM)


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
    query = tl.load(query_ptr + offsets, mask=live, other=0.0)

    output = tl.zeros([ROWS, DIM_PAD], tl.float32)
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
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


def paged_attention(
    query: Tensor,  # [tokens, heads, dim]
    cache: tuple[Tensor, Tensor, float, float],  # keys, values, and their scales if they are FP8
    sequences: Sequences,
    out: Tensor,  # contiguous, of the query's shape
    scale: float,
    window: int | None,
    output_scale: float | None,  # if `out` is FP8
) -> None:
    keys, values, key_scale, value_scale = cache
    if keys.element_size() > 1:
        key_scale = value_scale = 1.0
    starts, seq_lens, rows, tables, num_decodes, width = sequences
    (num_tokens, heads, dim), (_, kv_heads, block_size, _) = query.shape, keys.shape
    group, dim_pad = heads // kv_heads, max(16, 1 << (dim - 1).bit_length())
    card, output_scale = card_of(query.device), float(output_scale or 1)
    arguments = (
        query.contiguous(), keys, values, out, starts, seq_lens, rows, tables, tables.stride(0),
        scale * key_scale * math.log2(math.e), float(value_scale), output_scale,
    )  # fmt: skip
    shape = kv_heads, group, block_size, dim, window or 0, dim_pad

    tiles = decode_tiles(card, width * group, dim_pad, query.element_size())
    if tiles is None:  # too many rows for one program
        num_decodes = 0
    elif num_decodes:
        splits, parts, log_totals = num_splits(card, num_decodes * kv_heads), None, None
        if splits > 1:
            num_parts = num_decodes * kv_heads * tiles.rows * splits
            parts = query.new_empty((num_parts, dim_pad), dtype=torch.float32)
            log_totals = parts.new_empty(num_parts)
        decode_kernel[(kv_heads, splits, num_decodes)](
            *arguments, parts, log_totals, *shape, tiles.rows, tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        if splits > 1:
            merge_kernel[(kv_heads, width * group, num_decodes)](
                parts, log_totals, out, starts, splits, output_scale,
                kv_heads, group, dim, dim_pad, tiles.rows, MAX_SPLITS,
            )  # fmt: skip

    num_seqs = seq_lens.shape[0]
    if num_decodes < num_seqs:
        tiles = prefill_tiles(card, group, dim_pad, query.element_size())
        num_tiles = num_tokens // (tiles.rows // group) + num_seqs - num_decodes
        prefill_kernel[(kv_heads, num_tiles)](
            *arguments, num_decodes, num_seqs, *shape, tiles.rows, tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
