"""Solutions to the exercises of lesson 02.

Exercise 3. Hits never fade, so a system prompt that has been replaced keeps its blocks, while the
new one, with no hits yet, is evicted before it can earn any. LRU has no such memory. Policies that
count hits therefore let the counts decay.
"""

import torch
from torch import Tensor

from minillm.course.checkers.paged_kv_cache import FreeBlock


def read_slots(pages: Tensor, table: Tensor, length: int) -> Tensor:
    block_size = pages.shape[2]
    positions = torch.arange(length, device=pages.device)
    return pages[table[positions // block_size], :, positions % block_size].transpose(0, 1)


def blocks_needed(prompts: list[list[int]], block_size: int) -> int:
    cached: set[tuple[int, ...]] = set()  # a full block goes by the whole prefix that it ends
    needed = 0
    for prompt in prompts:
        for end in range(block_size, len(prompt) + block_size, block_size):
            prefix = tuple(prompt[:end])
            is_hit = end < len(prompt) and prefix in cached
            needed += not is_hit
            if end <= len(prompt):
                cached.add(prefix)
    return needed


def choose_victim(free: list[FreeBlock]) -> int:
    # min returns the first of equals, which is the least recently used.
    return min(free, key=lambda block: (block.is_cached, block.hits)).number
