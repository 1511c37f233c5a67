"""Repetition (CTRL: Keskar et al., 2019), frequency and presence penalties.

Each request's row has one bit per token of the vocabulary that says whether the prompt holds it,
and a count of how often the output does.
"""

import torch
from torch import Tensor


def pack_bits(flags: Tensor) -> Tensor:
    """[n] booleans to [ceil(n / 32)] int32. Flag i is bit i % 32 of word i // 32."""
    padded = torch.nn.functional.pad(flags, (0, -len(flags) % 32)).view(-1, 32)
    return (padded.long() << torch.arange(32, device=flags.device)).sum(-1).int()


def unpack_bits(words: Tensor, size: int) -> Tensor:
    shifts = torch.arange(32, device=words.device, dtype=torch.int32)
    return ((words[..., None] >> shifts) & 1).flatten(-2)[..., :size].bool()


def bincount(
    rows: Tensor,  # [admitted requests]: the rows to build
    tokens: Tensor,  # [rows, max_model_len]
    prompt_lens: Tensor,  # [rows]
    lengths: Tensor,  # [rows]: prompt and output together
    prompt_mask: Tensor,  # [rows, ceil(vocabulary / 32)], overwritten for `rows`
    counts: Tensor,  # [rows, vocabulary], likewise
) -> None:
    vocab = counts.shape[1]
    for row in rows.tolist():
        prompt = tokens[row, : int(prompt_lens[row])]
        output = tokens[row, len(prompt) : int(lengths[row])]  # not empty after a preemption
        prompt_mask[row] = pack_bits(torch.bincount(prompt, minlength=vocab) > 0)
        counts[row] = torch.bincount(output, minlength=vocab)


def apply_penalties(
    scores: Tensor,  # [logits, vocabulary], float32, changed in place
    rows: Tensor,  # [logits]: the row of each
    positions: Tensor,  # [logits]: the position that each was computed at
    penalties: Tensor,  # [rows, 3]: repetition, frequency, presence
    prompt_mask: Tensor,
    counts: Tensor,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    chosen = penalties[rows]
    active = ((chosen[:, 0] != 1) | (chosen[:, 1:] != 0).any(-1)).nonzero().flatten()
    if len(active) == 0:
        return
    rows = rows[active]
    positions = positions[active]
    x = scores[active]
    repetition, frequency, presence = chosen[active].split(1, dim=-1)

    count = counts[rows]  # a copy, so the drafts below leave no trace
    # Drafts lie after a row's committed tokens. Those up to a position count for its logits.
    num_drafts = positions + 1 - lengths[rows]
    for draft in range(int(num_drafts.max())):
        follows = (num_drafts > draft).nonzero().flatten()
        own_rows = rows[follows]
        count[follows, tokens[own_rows, lengths[own_rows] + draft]] += 1

    seen = unpack_bits(prompt_mask[rows], scores.shape[1]) | (count > 0)
    x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
    scores[active] = x - frequency * count - presence * (count > 0)
