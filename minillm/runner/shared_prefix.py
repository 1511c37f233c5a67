"""Noticing that every sequence of a decode step begins with the same blocks."""

from minillm.engine import Plan

# Below these, the two extra kernels cost more than reading the prefix again.
FEWEST_SEQS, FEWEST_TOKENS = 16, 512


def shared_prefix_len(plan: Plan, block_size: int) -> int:
    """The tokens in those blocks, or 0 if it is not worth reading them once for all."""
    if not FEWEST_SEQS <= len(plan.chunks) == plan.num_tokens:
        return 0
    tables = [chunk.request.blocks for chunk in plan.chunks]
    if tables[0][0] != tables[-1][0]:  # the usual case, found at once
        return 0
    # What the first and the last in sorted order have in common, all have.
    pairs = zip(min(tables), max(tables), strict=False)
    num_blocks = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    return num_blocks * block_size if num_blocks * block_size >= FEWEST_TOKENS else 0
