"""From scores to tokens: min-p, top-k and top-p, then the Gumbel-max trick."""

import torch
from torch import Tensor

from minillm.ops.noise import gumbel, random_bits


def widen(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 copy of logits [logits, vocabulary], and whether each holds a NaN or +inf.

    Those faults are [logits, parts], since a kernel reports on each part of the vocabulary.
    """
    scores = logits.to(torch.float32, copy=True)
    is_finite = scores.amax(-1, keepdim=True) < torch.inf  # NaN wins the max, and compares false
    return scores, ~is_finite


def find_cutoffs(
    scores: Tensor,  # [logits, vocabulary], float32
    rows: Tensor,  # [logits]: the row of each
    temperatures: Tensor,  # [rows]
    filters: Tensor,  # [rows, 3]: min_p, top_k, top_p; off at 0, 0 and 1
) -> Tensor:
    """Each filter keeps the scores from some value up, so one cutoff says it all."""
    cutoffs = scores.new_full([len(scores)], -torch.inf)
    settings = zip(temperatures[rows].tolist(), filters[rows].tolist(), strict=True)
    for index, (temperature, (min_p, top_k, top_p)) in enumerate(settings):
        if temperature > 0 and (min_p > 0 or top_k > 0 or top_p < 1):
            cutoffs[index] = cutoff_of(scores[index], temperature, min_p, int(top_k), top_p)
    return cutoffs


def cutoff_of(x: Tensor, temperature: float, min_p: float, top_k: int, top_p: float) -> Tensor:
    best = x.max()
    cutoff = best + temperature * torch.tensor(min_p).log()  # where p / p_best equals min_p
    if top_k > 0:
        cutoff = torch.maximum(cutoff, x.topk(top_k).values[-1])
    if top_p < 1:
        left = x[~(x < cutoff)].sort(descending=True).values
        mass = ((left - best) / temperature).exp().double().cumsum(0)
        cutoff = left[(mass < top_p * mass[-1]).sum()]  # the token that crosses top_p
    return cutoff


def sample(
    scores: Tensor,  # [logits, vocabulary], float32
    cutoffs: Tensor,  # [logits]
    rows: Tensor,  # [logits]
    positions: Tensor,  # [logits]
    temperatures: Tensor,  # [rows]
    seeds: Tensor,  # [rows]
) -> Tensor:
    """The largest of `score + temperature * Gumbel noise` is a draw from softmax(score / T)."""
    tokens = scores.argmax(-1)
    hot = (temperatures[rows] > 0).nonzero().flatten()
    if len(hot):
        scores = scores[hot]
        rows = rows[hot]
        noise = gumbel(random_bits(seeds[rows], positions[hot], scores.shape[1]))
        noisy = torch.addcmul(scores, temperatures[rows, None], noise)
        tokens[hot] = noisy.masked_fill_(scores < cutoffs[hot, None], -torch.inf).argmax(-1)
    return tokens.int()
