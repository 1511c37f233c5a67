"""FlashAttention (Dao et al., 2022) that reads the cache's blocks where they lie.

A program takes a tile of one sequence's queries, and goes through that sequence's keys tile by
tile. The query heads that share a KV head go in the same tile, so each key is read once for all.
"""

import triton
import triton.language as tl
from torch import Tensor

from .batch import Batch


@triton.jit
def fold(acc, running_max, running_sum, scores, values):
    """Online softmax: add a tile of scores [M, N] and its values [N, head_dim] to the sums.

    Each query's `acc` and `running_sum` have weights of exp(score - running_max). When a larger
    score turns up, what was summed before is scaled down to match it.
    """
    new_max = tl.maximum(running_max, tl.max(scores, axis=1))
    weights = tl.exp(scores - new_max[:, None])
    rescale = tl.exp(running_max - new_max)
    running_sum = running_sum * rescale + tl.sum(weights, axis=1)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max, running_sum


@triton.jit
def page_offsets(
    table_ptr,
    positions,
    exists,
    kv_head,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Where one KV head's vectors for these positions lie in the pages: [positions, HEAD_DIM]."""
    blocks = tl.load(table_ptr + positions // BLOCK_SIZE, mask=exists, other=0)
    slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
    vectors = slots * KV_HEADS + kv_head
    return vectors[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def attention_kernel(
    query_ptr,  # [tokens, KV_HEADS * GROUP, HEAD_DIM]
    keys_ptr,  # [blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM]
    values_ptr,
    out_ptr,  # like the query
    query_starts_ptr,
    seq_lens_ptr,
    block_tables_ptr,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile
    BLOCK_N: tl.constexpr,  # keys in a tile
):
    """Grid: (KV head, tile of queries, sequence)."""
    kv_head = tl.program_id(0)
    first_query = tl.program_id(1) * BLOCK_M
    seq = tl.program_id(2)
    first_token = tl.load(query_starts_ptr + seq)
    query_len = tl.load(query_starts_ptr + seq + 1) - first_token
    if first_query >= query_len * GROUP:
        return  # the grid is sized for the longest chunk

    # The queries go token by token, and within a token through the group's heads.
    queries = first_query + tl.arange(0, BLOCK_M)
    tokens = queries // GROUP
    heads = ((first_token + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + queries % GROUP
    query_offsets = heads[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    is_query = (tokens < query_len)[:, None]
    query = tl.load(query_ptr + query_offsets, mask=is_query, other=0.0)
    seq_len = tl.load(seq_lens_ptr + seq)
    query_positions = seq_len - query_len + tokens

    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    running_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    table_ptr = block_tables_ptr + seq * table_stride
    num_keys = tl.minimum(tl.max(query_positions) + 1, seq_len)  # no query sees any beyond
    for start in range(0, num_keys, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        exists = positions < num_keys
        offsets = page_offsets(
            table_ptr, positions, exists, kv_head, KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )
        # An unwritten slot may hold NaN, which even a weight of 0 would let through.
        keys = tl.load(keys_ptr + offsets, mask=exists[:, None], other=0.0)
        values = tl.load(values_ptr + offsets, mask=exists[:, None], other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        visible = positions[None, :] <= query_positions[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        acc, running_max, running_sum = fold(acc, running_max, running_sum, scores, values)
    tl.store(out_ptr + query_offsets, acc / running_sum[:, None], mask=is_query)


def tile_sizes(most_queries: int, element_size: int) -> tuple[int, int]:
    """Queries and keys in a tile. `tl.dot` needs at least 16 of each."""
    if element_size == 4:
        return 16, 32  # larger tiles of float32 would outgrow a small card's shared memory
    if most_queries <= 16:
        return 16, 128  # decodes only stream their keys
    return 64, 64


def paged_attention(query: Tensor, key_pages: Tensor, value_pages: Tensor, batch: Batch) -> Tensor:
    """The twin of `loop_attention`. It reads no tensor on the host, so a graph can hold it."""
    _, block_size, kv_heads, head_dim = key_pages.shape
    if head_dim < 16 or head_dim != triton.next_power_of_2(head_dim):
        raise ValueError(f"the kernel needs a head_dim of 16, 32, 64 and so on, got {head_dim}")
    group = query.shape[1] // kv_heads
    most_queries = batch.max_query_len * group
    block_m, block_n = tile_sizes(most_queries, query.element_size())
    out = query.new_empty(query.shape)
    attention_kernel[(kv_heads, triton.cdiv(most_queries, block_m), len(batch.seq_lens))](
        query_ptr=query.contiguous(),
        keys_ptr=key_pages,
        values_ptr=value_pages,
        out_ptr=out,
        query_starts_ptr=batch.query_starts,
        seq_lens_ptr=batch.seq_lens,
        block_tables_ptr=batch.block_tables,
        table_stride=batch.block_tables.stride(0),
        scale=head_dim**-0.5,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_stages=2,  # the next tile of keys loads while this one is used
    )
    return out
