"""Reading a step's tokens from the requests' rows, and writing its results back."""

import torch
from torch import Tensor


def read_tokens(
    tokens: Tensor,  # [rows, max_model_len]
    block_tables: Tensor,  # [rows, most blocks]
    rows: Tensor,  # [tokens]: the row of each
    positions: Tensor,  # [tokens]
    block_size: int,
) -> tuple[Tensor, Tensor]:
    """Each token's id [tokens], and its cache slot [2, tokens]: a block and a place in it."""
    blocks = block_tables[rows, positions // block_size]
    return tokens[rows, positions], torch.stack([blocks, positions % block_size]).long()


def commit(
    sampled: Tensor,  # [logits]
    logit_starts: Tensor,  # [sequences + 1]: each sequence's first among the logits
    seq_rows: Tensor,  # [sequences]: each sequence's row
    tokens: Tensor,  # [rows, max_model_len]
    lengths: Tensor,  # [rows]: tokens that are committed; drafts lie after them
    counts: Tensor,  # [rows, vocabulary]
) -> Tensor:
    """Append each sequence's sampled tokens to its row. Returns them, with -1 for those dropped.

    A sequence with drafts samples several tokens. Each was sampled as if the drafts before it
    were right, so it stands only if the sampler chose every one of those drafts too.
    """
    index = torch.arange(len(sampled), device=sampled.device, dtype=torch.int32)
    seq = torch.searchsorted(logit_starts[1:], index, right=True).clamp(max=len(seq_rows) - 1)
    first = logit_starts[seq]
    rows = seq_rows[seq]
    places = (lengths[rows] + index - first).clamp(max=tokens.shape[1] - 1)
    missed = (sampled != tokens[rows, places]).int()
    misses_before = missed.cumsum(0) - missed
    is_real = index < logit_starts[-1]  # the rest is a graph's padding
    keep = is_real & (misses_before == misses_before[first.clamp(max=len(sampled) - 1)])

    rows = rows[keep]
    kept = sampled[keep]
    tokens[rows, places[keep]] = kept
    counts.index_put_((rows, kept), torch.ones_like(kept), accumulate=True)
    lengths.index_put_((rows,), torch.ones_like(kept), accumulate=True)
    return torch.where(keep, sampled, -1)
