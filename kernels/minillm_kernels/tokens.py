"""Reading a step's tokens from the request rows, and writing its results back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION

BLOCK = 256


@triton.jit(do_not_specialize=["num_tokens"])
def read_tokens_kernel(
    tokens_ptr, tables_ptr, rows_ptr, positions_ptr, ids_ptr, slots_ptr,
    tokens_stride, tables_stride, num_tokens, BLOCK_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < num_tokens
    rows = tl.load(rows_ptr + index, mask=live, other=0).to(tl.int64)
    positions = tl.load(positions_ptr + index, mask=live, other=0)
    token_ids = tl.load(tokens_ptr + rows * tokens_stride + positions)
    blocks = tl.load(tables_ptr + rows * tables_stride + positions // BLOCK_SIZE)
    tl.store(ids_ptr + index, token_ids, mask=live)
    tl.store(slots_ptr + index, blocks, mask=live)
    tl.store(slots_ptr + num_tokens + index, positions % BLOCK_SIZE, mask=live)


def read_tokens(
    tokens: Tensor, block_tables: Tensor, rows: Tensor, positions: Tensor, block_size: int
) -> tuple[Tensor, Tensor]:
    count = rows.shape[0]
    token_ids, slots = tokens.new_empty(count), tokens.new_empty((2, count), dtype=torch.int64)
    read_tokens_kernel[(-(-count // BLOCK),)](
        tokens, block_tables, rows, positions, token_ids, slots,
        tokens.stride(0), block_tables.stride(0), count, block_size, BLOCK,
        enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
    return token_ids, slots


@triton.jit
def commit_kernel(
    sampled_ptr, starts_ptr, rows_ptr, tokens_ptr, lengths_ptr, counts_ptr, kept_ptr,
    tokens_stride, counts_stride,
):  # fmt: skip
    """One program per sequence walks its logits rows until a token differs from the draft."""
    seq = tl.program_id(0)
    index, end = tl.load(starts_ptr + seq), tl.load(starts_ptr + seq + 1)
    row = tl.load(rows_ptr + seq).to(tl.int64)
    length = tl.load(lengths_ptr + row)
    while index < end:
        token = tl.load(sampled_ptr + index)
        place = tokens_ptr + row * tokens_stride + length
        draft = tl.atomic_xchg(place, token, sem="relaxed")  # every thread sees the old value
        tl.atomic_add(counts_ptr + row * counts_stride + token, 1, sem="relaxed")
        tl.store(kept_ptr + index, token)
        length += 1
        tl.store(lengths_ptr + row, length)
        index = tl.where(token == draft, index + 1, end)


def commit(
    sampled: Tensor,
    logit_starts: Tensor,
    seq_rows: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    counts: Tensor,
) -> Tensor:
    kept = torch.full_like(sampled, -1)
    commit_kernel[(seq_rows.shape[0],)](
        sampled, logit_starts, seq_rows, tokens, lengths, counts, kept,
        tokens.stride(0), counts.stride(0), num_warps=1, enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
    return kept
