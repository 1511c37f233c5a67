"""Attention to a prefix that all the decodes of a batch share.

It is computed for many sequences together, which reads the prefix once (Hydragen:
Juravsky et al., 2024). The results are further parts for the merge in parts.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.attention.inner_loop import (
    attend_keys,
    load_queries,
    locate_queries,
    start_softmax,
)
from minillm_kernels.attention.inputs import Batch, Scales
from minillm_kernels.attention.parts import Parts, store_parts
from minillm_kernels.attention.tiles import AttentionTiles, pad_for_dot
from minillm_kernels.launch import FP_FUSION


@triton.jit(do_not_specialize=["num_parts", "num_seqs"])
def shared_prefix_kernel(
    query_ptr,  # [sequences, KV_HEADS * GROUP, HEAD_DIM]: each has one token.
    key_cache_ptr,
    value_cache_ptr,
    rows_ptr,
    block_tables_ptr,
    block_tables_stride,
    qk_scale,
    value_scale,
    part_outputs_ptr,
    part_lse_ptr,
    num_parts,
    num_seqs,
    shared_len_ptr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DECODE_BLOCK_N: tl.constexpr,
):
    """Grid: (KV head, split, tile of sequences). It fills each query's last parts."""
    TILE_SEQS: tl.constexpr = BLOCK_M // GROUP
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    first_seq = tl.program_id(2) * TILE_SEQS
    seqs_in_tile = tl.minimum(num_seqs - first_seq, TILE_SEQS)
    # The tokens of many sequences make one tile, as those of one sequence do in prefill.
    seqs, offsets, mask = locate_queries(
        first_token=first_seq,
        num_tokens=seqs_in_tile,
        KV_HEADS=KV_HEADS,
        GROUP=GROUP,
        HEAD_DIM=HEAD_DIM,
        BLOCK_M=BLOCK_M,
        BLOCK_D=BLOCK_D,
    )
    query = load_queries(query_ptr, offsets, mask, key_cache_ptr)
    acc, running_max, running_sum = start_softmax(BLOCK_M=BLOCK_M, BLOCK_D=BLOCK_D)

    # Stop exactly where decode_kernel starts.
    shared_len = tl.load(shared_len_ptr) // DECODE_BLOCK_N * DECODE_BLOCK_N
    keys_per_split = tl.cdiv(shared_len, num_splits * BLOCK_N) * BLOCK_N
    key_start = split * keys_per_split
    key_end = tl.minimum((split + 1) * keys_per_split, shared_len)
    # All the block tables agree on the prefix, so the first sequence's will do.
    row = tl.load(rows_ptr).to(tl.int64)
    block_table_ptr = block_tables_ptr + row * block_tables_stride
    acc, running_max, running_sum = attend_keys(
        query=query,
        query_positions=shared_len + seqs,  # Any position after the prefix sees it all.
        acc=acc,
        running_max=running_max,
        running_sum=running_sum,
        key_cache_ptr=key_cache_ptr,
        value_cache_ptr=value_cache_ptr,
        block_table_ptr=block_table_ptr,
        key_start=key_start,
        key_end=key_end,
        qk_scale=qk_scale,
        KV_HEADS=KV_HEADS,
        BLOCK_SIZE=BLOCK_SIZE,
        HEAD_DIM=HEAD_DIM,
        WINDOW=0,
        BLOCK_N=BLOCK_N,
        MASKED=True,
    )

    groups = (first_seq + seqs) * KV_HEADS + tl.program_id(0)
    queries = groups * GROUP + tl.arange(0, BLOCK_M) % GROUP
    store_parts(
        part_outputs_ptr=part_outputs_ptr,
        part_lse_ptr=part_lse_ptr,
        part_indices=(queries + 1) * num_parts - num_splits + split,
        is_query=seqs < seqs_in_tile,
        acc=acc,
        running_max=running_max,
        running_sum=running_sum,
        value_scale=value_scale,
        BLOCK_D=BLOCK_D,
    )


def launch_shared_prefix(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: Batch,
    parts: Parts,
    *,
    scales: Scales,
    tiles: AttentionTiles,
    decode_block_n: int,
    num_splits: int,
    num_seq_tiles: int,
) -> None:
    _, kv_heads, block_size, head_dim = key_cache.shape
    shared_prefix_kernel[(kv_heads, num_splits, num_seq_tiles)](
        query_ptr=query,
        key_cache_ptr=key_cache,
        value_cache_ptr=value_cache,
        rows_ptr=batch.rows,
        block_tables_ptr=batch.block_tables,
        block_tables_stride=batch.block_tables.stride(0),
        qk_scale=scales.qk,
        value_scale=scales.value,
        part_outputs_ptr=parts.outputs,
        part_lse_ptr=parts.lse,
        num_parts=parts.per_query,
        num_seqs=batch.num_decodes,
        shared_len_ptr=batch.shared_len,
        KV_HEADS=kv_heads,
        GROUP=query.shape[1] // kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        BLOCK_D=pad_for_dot(head_dim),
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        DECODE_BLOCK_N=decode_block_n,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.max_registers,
        enable_fp_fusion=FP_FUSION,
    )
