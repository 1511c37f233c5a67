"""Partial results of attention, and their merge.

A *part* is the output as if some of the keys were the only ones, and `lse`, the logarithm
of the sum of their exponentiated scores. The merge weighs each part by that sum. In base 2:

    output a with lse 3, and output b with lse 1, merge to (8 * a + 2 * b) / 10
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.attention.inner_loop import (
    SMALLEST_SUM,
)
from minillm_kernels.attention.inputs import Batch
from minillm_kernels.attention.tiles import pad_for_dot
from minillm_kernels.fp8 import store_scaled
from minillm_kernels.launch import FP_FUSION, next_power_of_2
from minillm_kernels.pdl import has_pdl, wait_for_inputs


class Parts(NamedTuple):
    """Partial results in float32. A query's own splits come before the prefix's."""

    outputs: Tensor | None  # [sequences * KV heads * queries, parts, BLOCK_D]
    lse: Tensor | None  # [sequences * KV heads * queries, parts]
    per_query: int  # If this is 1, there is nothing to merge and there are no tensors.


@triton.jit
def store_parts(
    part_outputs_ptr,
    part_lse_ptr,
    part_indices,  # [BLOCK_M]: where the part of each query goes.
    is_query,  # [BLOCK_M]
    acc,  # [BLOCK_M, BLOCK_D]
    running_max,  # [BLOCK_M]
    running_sum,  # [BLOCK_M]
    value_scale,
    BLOCK_D: tl.constexpr,
):
    running_sum = tl.maximum(running_sum, SMALLEST_SUM)  # A split may have had no keys.
    offsets = part_indices[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    output_ptrs = part_outputs_ptr + offsets
    output = acc * (value_scale / running_sum)[:, None]
    tl.store(output_ptrs, output, mask=is_query[:, None])
    lse = running_max + tl.log2(running_sum)
    tl.store(part_lse_ptr + part_indices, lse, mask=is_query)


@triton.jit(do_not_specialize=["num_parts"])
def merge_kernel(
    part_outputs_ptr,  # [sequences, KV_HEADS, queries, num_parts, BLOCK_D]
    part_lse_ptr,  # [sequences, KV_HEADS, queries, num_parts]
    out_ptr,  # [tokens, KV_HEADS * GROUP, HEAD_DIM]
    cu_seqlens_q_ptr,  # [sequences + 1]
    num_parts,
    output_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (KV head, query, sequence). A program averages the parts of one query."""
    kv_head = tl.program_id(0)
    query_in_seq = tl.program_id(1)
    seq = tl.program_id(2)
    token = tl.load(cu_seqlens_q_ptr + seq) + query_in_seq // GROUP
    end_token = tl.load(cu_seqlens_q_ptr + seq + 1)
    wait_for_inputs(USE_PDL=USE_PDL)
    if token >= end_token:  # This sequence has fewer new tokens than the grid allows.
        return

    parts = tl.arange(0, BLOCK_PARTS)
    dims = tl.arange(0, BLOCK_D)
    query_index = (seq * KV_HEADS + kv_head) * tl.num_programs(1) + query_in_seq
    part_indices = query_index * num_parts + parts
    is_part = parts < num_parts
    lse = tl.load(part_lse_ptr + part_indices, mask=is_part, other=float("-inf"))
    offsets = part_indices[:, None] * BLOCK_D + dims[None, :]  # [BLOCK_PARTS, BLOCK_D]
    outputs = tl.load(part_outputs_ptr + offsets, mask=is_part[:, None], other=0.0)

    weights = tl.exp2(lse - tl.max(lse))  # Less the largest, so that none overflows.
    output = tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights)
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + query_in_seq % GROUP
    store_scaled(out_ptr + head * HEAD_DIM + dims, output, output_scale, dims < HEAD_DIM)


def launch_merge(
    parts: Parts, batch: Batch, out: Tensor, *, kv_heads: int, output_scale: float
) -> None:
    _, heads, head_dim = out.shape
    group = heads // kv_heads
    # Each BLOCK_PARTS is compiled separately, so there are only a few of them.
    if parts.per_query <= 8:
        block_parts = 8
        num_warps = 1
    else:
        block_parts = max(32, next_power_of_2(parts.per_query))
        num_warps = 4
    use_pdl = has_pdl(out.device)
    merge_kernel[(kv_heads, batch.decode_width * group, batch.num_decodes)](
        part_outputs_ptr=parts.outputs,
        part_lse_ptr=parts.lse,
        out_ptr=out,
        cu_seqlens_q_ptr=batch.query_starts,
        num_parts=parts.per_query,
        output_scale=output_scale,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_D=pad_for_dot(head_dim),
        BLOCK_PARTS=block_parts,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        num_warps=num_warps,
        enable_fp_fusion=FP_FUSION,
    )
