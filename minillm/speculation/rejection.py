"""Textbook speculative sampling, which the engine's shared noise replaces."""

import torch
from torch import Tensor


def rejection_sample(
    drafts: list[int],  # k tokens, each drawn from its row of draft_probs
    draft_probs: Tensor,  # [k, vocabulary]
    target_probs: Tensor,  # [k + 1, vocabulary]
    generator: torch.Generator | None = None,
) -> list[int]:
    """1 to k + 1 tokens, distributed exactly as if the target had sampled them one by one."""
    if not len(drafts) == len(draft_probs) == len(target_probs) - 1:
        raise ValueError(
            f"{len(drafts)} drafts need as many rows of draft_probs and one more of target_probs, "
            f"got {len(draft_probs)} and {len(target_probs)}"
        )
    for index, token in enumerate(drafts):
        p = target_probs[index]
        q = draft_probs[index]
        if torch.rand((), generator=generator, device=p.device) * q[token] >= p[token]:
            lacking = (p - q).clamp(min=0)  # where the draft proposes too seldom
            lacking = lacking if lacking.any() else p  # p and q differ only by rounding
            return [*drafts[:index], int(torch.multinomial(lacking, 1, generator=generator))]
    return [*drafts, int(torch.multinomial(target_probs[-1], 1, generator=generator))]
