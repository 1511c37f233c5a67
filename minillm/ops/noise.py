"""Sampling noise that is a pure function of a seed, a position and a token id.

With no generator state, a request draws the same noise alone, in a batch, after a preemption
and as a draft. The Triton sampler computes the same bits.
"""

import torch
from torch import Tensor


def as_int64(seed: int) -> int:
    """The low 64 bits of any seed, as the signed number that a tensor can hold."""
    return (seed + 2**63) % 2**64 - 2**63


def mix(x: Tensor) -> Tensor:
    """Scramble int32s. The shifts and multipliers are those of Chris Wellons's `lowbias32`."""
    # PyTorch has no uint32 arithmetic, so each shift masks off the sign bits that it drags in.
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (0x846CA68B - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def random_bits(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """From int64 seeds and int32 positions, both [logits], to int32 [logits, vocab_size]."""
    keys = mix(seeds.int() ^ mix(positions + mix((seeds >> 32).int() + 1)))
    token_ids = torch.arange(vocab_size, device=seeds.device, dtype=torch.int32)
    return mix(keys[:, None] + mix(token_ids))


def gumbel(bits: Tensor) -> Tensor:
    """Gumbel noise, which is finite for any bits."""
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    # The winning token has the most extreme draw. Put that near 0, where floats are dense.
    return uniform.neg_().log1p_().neg_().log_().neg_()
