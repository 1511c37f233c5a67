"""Solutions to lesson 04."""

from collections.abc import Callable

import torch
from torch import Tensor


def pick_rows(start: int, end: int, num_tokens: int, unscored: range) -> tuple[range, range]:
    def within_chunk(wanted: range) -> range:
        return range(max(start, wanted.start), min(end, wanted.stop))

    return within_chunk(unscored), within_chunk(range(num_tokens - 1, end))


def score_in_slices(
    hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, rows_at_once: int
) -> Tensor:
    scores = []
    for rows, wanted in zip(hidden.split(rows_at_once), targets.split(rows_at_once), strict=True):
        # One number a row outlives this line, and the slice's logits do not.
        scores.append(head(rows).log_softmax(-1).gather(1, wanted[:, None])[:, 0])
    return torch.cat(scores)


def reusable_blocks(num_tokens: int, unscored: range, block_size: int) -> int:
    first_row_with_logits = unscored.start if unscored else num_tokens - 1
    return first_row_with_logits // block_size
