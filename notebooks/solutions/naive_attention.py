"""Solutions to the exercises of lesson 01.

Exercise 2. The cache needs only `window` tokens: each new key can overwrite the oldest.

Exercise 3. As the batch grows, the weights' bytes are shared among ever more sequences, and what
is left is one sequence's FLOPs over its own cache's bytes. For SmolLM2 that is about 60 with 100
tokens cached, and 2.2 with 8,000. It falls towards attention's own 1.5, so with long contexts
decode is bound by memory at any batch size.
"""

import math

import torch
from torch import Tensor

from minillm.ops.attention import AttentionSpec


def my_attend(query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    (heads, new, _), (kv_heads, total, _) = query.shape, keys.shape
    keys = keys.repeat_interleave(heads // kv_heads, dim=0)
    values = values.repeat_interleave(heads // kv_heads, dim=0)
    scores = query @ keys.mT * spec.scale  # [heads, new, total]
    positions = torch.arange(total, device=query.device)
    is_later = positions > positions[total - new :, None]
    return scores.masked_fill(is_later, -torch.inf).softmax(dim=-1) @ values


def window_mask(new: int, total: int, window: int) -> Tensor:
    distance = torch.arange(total - new, total)[:, None] - torch.arange(total)
    return (distance >= 0) & (distance < window)


def batch_to_reach(
    intensity: float, flops: float, shared_bytes: float, own_bytes: float
) -> int | None:
    # Solve n * flops >= intensity * (shared_bytes + n * own_bytes) for n.
    surplus = flops - intensity * own_bytes
    return math.ceil(intensity * shared_bytes / surplus) if surplus > 0 else None
