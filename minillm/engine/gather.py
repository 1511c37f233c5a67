"""Gather before matmul: which rows of a step need logits at all."""


def pick_rows(start: int, end: int, num_tokens: int, unscored: range) -> tuple[range, range]:
    """Of positions `start` to `end - 1`, those that score the prompt and those that are sampled.

    The logits at position p are about token p + 1. If that token is known, they can only score
    it, which is wanted for the positions in `unscored`. From the last of the sequence's
    `num_tokens` tokens on, it is unknown or only a draft, and they are sampled.
    """
    scored = range(max(start, unscored.start), min(end, unscored.stop))
    sampled = range(max(start, num_tokens - 1), end)
    return scored, sampled
