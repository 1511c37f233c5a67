"""Solutions to lesson 05.

Exercise 2. No. Rejection sampling accepts the draft with probability p[draft], which is also the
chance that the target's own sample is the draft. For lookup, the engine's method loses nothing.
"""

from collections import Counter
from itertools import pairwise

import torch
from torch import Tensor


def best_k(acceptance: float, draft_cost: float, row_cost: float) -> int:
    def speed_up(k: int) -> float:
        tokens = sum(acceptance**i for i in range(k + 1))
        return tokens / (1 + k * (draft_cost + row_cost))

    return max(range(17), key=speed_up)


def verify_certain(draft: int, p: Tensor) -> int:
    # q is 1 at the draft, so p / q is p[draft], and what q lacks is p without the draft.
    if torch.rand(()) < p[draft]:
        return draft
    lacking = p.clone()
    lacking[draft] = 0
    return int(torch.multinomial(lacking, 1))


def most_frequent(token_ids: list[int], limit: int) -> list[int]:
    followers: dict[int, Counter[int]] = {}
    for token, following in pairwise(token_ids):
        followers.setdefault(token, Counter())[following] += 1
    drafts: list[int] = []
    last = token_ids[-1]
    while len(drafts) < limit and last in followers:
        [(last, _)] = followers[last].most_common(1)
        drafts.append(last)
    return drafts
