"""Reading a step's tokens from the request rows, and writing its results back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, cdiv

BLOCK_TOKENS = 256  # One program reads this many tokens.


@triton.jit(do_not_specialize=["num_tokens"])
def read_tokens_kernel(
    tokens_ptr,  # [request rows, max_model_len]
    block_tables_ptr,  # [request rows, most blocks]
    rows_ptr,  # [num_tokens]
    positions_ptr,  # [num_tokens]
    token_ids_ptr,  # [num_tokens], an output
    slot_mapping_ptr,  # [2, num_tokens], an output: blocks, then offsets in them.
    tokens_stride,
    block_tables_stride,
    num_tokens,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Grid: (block of the step's tokens)."""
    indices = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    mask = indices < num_tokens
    rows = tl.load(rows_ptr + indices, mask=mask, other=0).to(tl.int64)
    positions = tl.load(positions_ptr + indices, mask=mask, other=0)
    # These two need no mask, since position 0 of row 0 always exists.
    token_ids = tl.load(tokens_ptr + rows * tokens_stride + positions)
    blocks = tl.load(block_tables_ptr + rows * block_tables_stride + positions // BLOCK_SIZE)
    tl.store(token_ids_ptr + indices, token_ids, mask=mask)
    tl.store(slot_mapping_ptr + indices, blocks, mask=mask)
    tl.store(slot_mapping_ptr + num_tokens + indices, positions % BLOCK_SIZE, mask=mask)


def read_tokens(
    tokens: Tensor, block_tables: Tensor, rows: Tensor, positions: Tensor, block_size: int
) -> tuple[Tensor, Tensor]:
    """Returns each token's id [tokens], and its slot in the cache [2, tokens]."""
    num_tokens = rows.shape[0]
    token_ids = tokens.new_empty(num_tokens)
    slot_mapping = tokens.new_empty((2, num_tokens), dtype=torch.int64)
    read_tokens_kernel[(cdiv(num_tokens, BLOCK_TOKENS),)](
        tokens_ptr=tokens,
        block_tables_ptr=block_tables,
        rows_ptr=rows,
        positions_ptr=positions,
        token_ids_ptr=token_ids,
        slot_mapping_ptr=slot_mapping,
        tokens_stride=tokens.stride(0),
        block_tables_stride=block_tables.stride(0),
        num_tokens=num_tokens,
        BLOCK_SIZE=block_size,
        BLOCK_TOKENS=BLOCK_TOKENS,
        enable_fp_fusion=FP_FUSION,
    )
    return token_ids, slot_mapping


@triton.jit
def commit_kernel(
    sampled_ptr,  # [num_logits]
    logit_starts_ptr,  # [sequences + 1]: each sequence's first logit index.
    seq_rows_ptr,  # [sequences]
    tokens_ptr,  # [request rows, max_model_len]
    lengths_ptr,  # [request rows]: the committed tokens. Drafts lie after them.
    counts_ptr,  # [request rows, vocab_size]
    kept_ptr,  # [num_logits], an output
    tokens_stride,
    counts_stride,
):
    """Grid: (sequence). Appends its sampled tokens, until one differs from the draft."""
    seq = tl.program_id(0)
    logit_index = tl.load(logit_starts_ptr + seq)
    end = tl.load(logit_starts_ptr + seq + 1)
    row = tl.load(seq_rows_ptr + seq).to(tl.int64)
    length = tl.load(lengths_ptr + row)
    while logit_index < end:
        token_id = tl.load(sampled_ptr + logit_index)
        # The token replaces the draft. With a load and then a store, a late thread of
        # this program could read the new token. An exchange gives them all the old one.
        draft_ptr = tokens_ptr + row * tokens_stride + length
        draft_id = tl.atomic_xchg(draft_ptr, token_id, sem="relaxed")
        tl.atomic_add(counts_ptr + row * counts_stride + token_id, 1, sem="relaxed")
        tl.store(kept_ptr + logit_index, token_id)
        length += 1
        tl.store(lengths_ptr + row, length)
        # The logits after a wrong draft are worthless. Triton has no `break`.
        logit_index = tl.where(token_id == draft_id, logit_index + 1, end)


def commit(
    sampled: Tensor,
    logit_starts: Tensor,
    seq_rows: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    counts: Tensor,
) -> Tensor:
    """Returns the sampled tokens, with -1 for those that were dropped."""
    kept = torch.full_like(sampled, -1)
    commit_kernel[(seq_rows.shape[0],)](
        sampled_ptr=sampled,
        logit_starts_ptr=logit_starts,
        seq_rows_ptr=seq_rows,
        tokens_ptr=tokens,
        lengths_ptr=lengths,
        counts_ptr=counts,
        kept_ptr=kept,
        tokens_stride=tokens.stride(0),
        counts_stride=counts.stride(0),
        num_warps=1,
        enable_fp_fusion=FP_FUSION,
    )
    return kept
