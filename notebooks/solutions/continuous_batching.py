"""Solutions to the exercises of lesson 03.

Exercise 2. It would set aside 1,000 tokens for each answer of 50, and run few requests in a pool
that is mostly empty: lesson 02's reservation again.

Exercise 3. Short prompts gain and the longest lose. The median wait falls, and the worst rises.
"""

import math

from minillm.course.checkers.continuous_batching import Waiting


def steps_needed(lengths: list[int], seats: int) -> int:
    free_at = [0] * seats
    for length in lengths:
        free_at[free_at.index(min(free_at))] += length
    return max(free_at)


def surely_fits(max_lens: list[int], num_blocks: int, block_size: int) -> bool:
    # The last token is sampled and returned, but never computed.
    return sum(math.ceil((max_len - 1) / block_size) for max_len in max_lens) <= num_blocks


def pick_next(waiting: list[Waiting], patience: int) -> int:
    for index, request in enumerate(waiting):
        if request.overtaken >= patience:
            return index
    return min(range(len(waiting)), key=lambda index: waiting[index].prompt_len)
