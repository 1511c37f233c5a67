"""Attention for sequences with many new tokens: one program for each tile of queries.

The sequences lie end to end with no padding, and `cu_seqlens_q` says where each begins.
A CUDA graph fixes the grid before their lengths are known. So the grid has enough tiles
for any lengths, and each program finds out for itself which sequence it serves.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.attention.inner_loop import (
    attend_keys,
    finish_softmax,
    load_queries,
    locate_queries,
    start_softmax,
)
from minillm_kernels.attention.inputs import Batch, Scales
from minillm_kernels.attention.tiles import AttentionTiles, pad_for_dot
from minillm_kernels.fp8 import store_scaled
from minillm_kernels.launch import FP_FUSION


@triton.jit
def first_tile_of(cu_seqlens_q_ptr, seq, TILE_TOKENS: tl.constexpr):
    """Adding `seq` leaves room for a last, partial tile in every earlier sequence.

    With tiles of 16 tokens, sequences that begin at tokens 0, 20 and 25 begin at tiles
    0, 2 and 3. A tile that turns out to be spare has no tokens.
    """
    return tl.load(cu_seqlens_q_ptr + seq) // TILE_TOKENS + seq


@triton.jit
def find_sequence(cu_seqlens_q_ptr, tile, first_seq, num_seqs, TILE_TOKENS: tl.constexpr):
    """Returns the sequence that owns a tile, and which of its tiles that is."""
    tile += first_tile_of(cu_seqlens_q_ptr, seq=first_seq, TILE_TOKENS=TILE_TOKENS)
    # A later sequence has a later first tile, so a binary search finds the owner.
    low = first_seq
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        first_tile = first_tile_of(cu_seqlens_q_ptr, seq=middle, TILE_TOKENS=TILE_TOKENS)
        has_begun = first_tile <= tile
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    return low, tile - first_tile_of(cu_seqlens_q_ptr, seq=low, TILE_TOKENS=TILE_TOKENS)


@triton.jit(do_not_specialize=["first_seq", "num_seqs"])
def prefill_kernel(
    query_ptr,  # [tokens, KV_HEADS * GROUP, HEAD_DIM]
    key_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    value_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    out_ptr,  # [tokens, KV_HEADS * GROUP, HEAD_DIM]
    cu_seqlens_q_ptr,  # [sequences + 1]
    seq_lens_ptr,  # [sequences]
    rows_ptr,  # [sequences]
    block_tables_ptr,  # [request rows, most blocks]
    block_tables_stride,
    qk_scale,
    value_scale,
    output_scale,
    first_seq,  # The sequences before this one are decodes.
    num_seqs,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid: (KV head, tile of queries)."""
    TILE_TOKENS: tl.constexpr = BLOCK_M // GROUP
    # A sequence's last tiles see the most keys, so they are started first.
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    seq, tile_in_seq = find_sequence(
        cu_seqlens_q_ptr,
        tile=tile,
        first_seq=first_seq,
        num_seqs=num_seqs,
        TILE_TOKENS=TILE_TOKENS,
    )
    first_token = tl.load(cu_seqlens_q_ptr + seq) + tile_in_seq * TILE_TOKENS
    tokens_left = tl.load(cu_seqlens_q_ptr + seq + 1) - first_token
    if tokens_left <= 0:
        return
    first_position = tl.load(seq_lens_ptr + seq) - tokens_left
    num_tokens = tl.minimum(tokens_left, TILE_TOKENS)
    row = tl.load(rows_ptr + seq).to(tl.int64)
    block_table_ptr = block_tables_ptr + row * block_tables_stride

    tokens, offsets, mask = locate_queries(
        first_token=first_token,
        num_tokens=num_tokens,
        KV_HEADS=KV_HEADS,
        GROUP=GROUP,
        HEAD_DIM=HEAD_DIM,
        BLOCK_M=BLOCK_M,
        BLOCK_D=BLOCK_D,
    )
    query = load_queries(query_ptr, offsets, mask, key_cache_ptr)
    acc, running_max, running_sum = start_softmax(BLOCK_M=BLOCK_M, BLOCK_D=BLOCK_D)

    if WINDOW:
        # No query sees the tiles of keys before the first query's window.
        masked_start = tl.maximum(first_position + 1 - WINDOW, 0) // BLOCK_N * BLOCK_N
    else:
        # Every query sees the tiles of keys before the first query, so skip the mask.
        masked_start = first_position // BLOCK_N * BLOCK_N
        acc, running_max, running_sum = attend_keys(
            query=query,
            query_positions=first_position + tokens,
            acc=acc,
            running_max=running_max,
            running_sum=running_sum,
            key_cache_ptr=key_cache_ptr,
            value_cache_ptr=value_cache_ptr,
            block_table_ptr=block_table_ptr,
            key_start=0,
            key_end=masked_start,
            qk_scale=qk_scale,
            KV_HEADS=KV_HEADS,
            BLOCK_SIZE=BLOCK_SIZE,
            HEAD_DIM=HEAD_DIM,
            WINDOW=WINDOW,
            BLOCK_N=BLOCK_N,
            MASKED=False,
        )
    acc, running_max, running_sum = attend_keys(
        query=query,
        query_positions=first_position + tokens,
        acc=acc,
        running_max=running_max,
        running_sum=running_sum,
        key_cache_ptr=key_cache_ptr,
        value_cache_ptr=value_cache_ptr,
        block_table_ptr=block_table_ptr,
        key_start=masked_start,
        key_end=first_position + num_tokens,
        qk_scale=qk_scale,
        KV_HEADS=KV_HEADS,
        BLOCK_SIZE=BLOCK_SIZE,
        HEAD_DIM=HEAD_DIM,
        WINDOW=WINDOW,
        BLOCK_N=BLOCK_N,
        MASKED=True,
    )
    output = finish_softmax(acc, running_sum, value_scale)
    store_scaled(out_ptr + offsets, output, output_scale, mask)


def launch_prefill(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: Batch,
    out: Tensor,
    *,
    scales: Scales,
    window: int | None,
    tiles: AttentionTiles,
    first_seq: int,
) -> None:
    """Fills `out` for the sequences from `first_seq` on."""
    num_tokens, heads, head_dim = query.shape
    _, kv_heads, block_size, _ = key_cache.shape
    group = heads // kv_heads
    num_seqs = batch.device_seq_lens.shape[0]
    # Each sequence may end with a partial tile.
    num_tiles = num_tokens // (tiles.block_m // group) + num_seqs - first_seq
    prefill_kernel[(kv_heads, num_tiles)](
        query_ptr=query,
        key_cache_ptr=key_cache,
        value_cache_ptr=value_cache,
        out_ptr=out,
        cu_seqlens_q_ptr=batch.query_starts,
        seq_lens_ptr=batch.device_seq_lens,
        rows_ptr=batch.rows,
        block_tables_ptr=batch.block_tables,
        block_tables_stride=batch.block_tables.stride(0),
        qk_scale=scales.qk,
        value_scale=scales.value,
        output_scale=scales.output,
        first_seq=first_seq,
        num_seqs=num_seqs,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        WINDOW=window or 0,
        BLOCK_D=pad_for_dot(head_dim),
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.max_registers,
        enable_fp_fusion=FP_FUSION,
    )
