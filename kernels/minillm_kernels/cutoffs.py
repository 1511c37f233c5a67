"""Exact min-p, top-k and top-p, with no sort.

Each filter keeps the scores from some value up, so all we need is that value: the
cutoff. For min-p it is a formula. For the other two, call the *mass* of a pivot the
number (top-k) or the probability (top-p) of the scores from the pivot up. The cutoff is
the greatest score whose mass reaches a goal, and a binary search finds it. Each round
moves one end of the range onto a real score. For the top 2 of 9, 7, 4, 3 and 1:

    range 1 to 9    pivot 5 keeps 9 and 7, which is enough    the least kept is 7
    range 7 to 9    pivot 8 keeps only 9, which is too few    the greatest dropped is 7
    range 7 to 7    the cutoff is 7

A round would have to read the whole vocabulary. So one first pass deals the scores out
to LANES lanes, like cards, and keeps the best two of each in registers: the shortlist.
`unlisted_max` is the greatest score that missed it. A pivot above that needs only the
shortlist, and the pivots of a usual top-k or top-p are above it.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, next_power_of_2

INF = tl.constexpr(float("inf"))
MAX_LANES = 4096


@triton.jit
def tally(
    scores,  # [LANES]
    pivot,
    best,
    temperature,
    mass,  # [LANES]
    least_kept,  # [LANES]
    greatest_dropped,  # [LANES]
    COUNT: tl.constexpr,
):
    """Folds one more score into each lane's three results."""
    is_kept = (scores >= pivot) & (scores > -INF)
    if COUNT:
        mass += is_kept.to(tl.float32)
    else:  # These are probabilities relative to the best token's, so none overflows.
        mass += tl.where(is_kept, tl.exp((scores - best) / temperature), 0.0)
    least_kept = tl.minimum(least_kept, tl.where(is_kept, scores, INF))
    greatest_dropped = tl.maximum(greatest_dropped, tl.where(is_kept, -INF, scores))
    return mass, least_kept, greatest_dropped


@triton.jit
def measure(
    scores_ptr,  # [vocab_size]
    vocab_size,
    shortlist,  # The lanes' best [LANES], their second best, and unlisted_max.
    pivot,
    best,  # The greatest score.
    temperature,
    COUNT: tl.constexpr,  # Whether the mass is a count, or else a probability.
):
    """Returns the pivot's mass, the least score it keeps and the greatest it drops."""
    first, second, unlisted_max = shortlist
    LANES: tl.constexpr = first.shape[0]
    mass = tl.zeros([LANES], tl.float32)
    least_kept = tl.full([LANES], INF, tl.float32)
    greatest_dropped = tl.full([LANES], -INF, tl.float32)
    if pivot > unlisted_max:  # All that it keeps is on the shortlist.
        greatest_dropped = tl.maximum(greatest_dropped, unlisted_max)
        mass, least_kept, greatest_dropped = tally(
            first, pivot, best, temperature, mass, least_kept, greatest_dropped, COUNT=COUNT
        )
        mass, least_kept, greatest_dropped = tally(
            second, pivot, best, temperature, mass, least_kept, greatest_dropped, COUNT=COUNT
        )
    else:
        for start in range(0, vocab_size, LANES):
            token_ids = start + tl.arange(0, LANES)
            in_vocab = token_ids < vocab_size
            scores = tl.load(scores_ptr + token_ids, mask=in_vocab, other=-INF)
            mass, least_kept, greatest_dropped = tally(
                scores, pivot, best, temperature, mass, least_kept, greatest_dropped, COUNT=COUNT
            )
    return tl.sum(mass), tl.min(least_kept), tl.max(greatest_dropped)


@triton.jit
def search(
    scores_ptr,
    vocab_size,
    shortlist,
    low,
    best,
    goal,
    temperature,
    COUNT: tl.constexpr,
):
    """The greatest score, from `low` up, whose mass reaches `goal`.

    Both ends move onto real scores, so they meet exactly, in some 15 rounds.
    """
    first, second, unlisted_max = shortlist
    # Find the lowest score that, as a pivot, needs no pass over memory.
    second_is_cheap = second > unlisted_max
    cheap_pivots = tl.where(first > unlisted_max, first, INF)
    cheap_pivots = tl.where(second_is_cheap, second, cheap_pivots)
    lowest_cheap_pivot = tl.min(cheap_pivots)

    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high  # low + high could overflow.
        # Prefer a cheap pivot for as long as the range holds one.
        in_range = lowest_cheap_pivot <= high
        middle = tl.where(in_range, tl.maximum(middle, lowest_cheap_pivot), middle)
        pivot = tl.where(middle > low, middle, high)  # Adjacent floats have no middle.
        mass, least_kept, greatest_dropped = measure(
            scores_ptr=scores_ptr,
            vocab_size=vocab_size,
            shortlist=shortlist,
            pivot=pivot,
            best=best,
            temperature=temperature,
            COUNT=COUNT,
        )
        low = tl.where(mass >= goal, least_kept, low)
        high = tl.where(mass >= goal, high, greatest_dropped)
    return low


@triton.jit
def cutoffs_kernel(
    scores_ptr,  # [num_logits, vocab_size]
    rows_ptr,  # [num_logits]
    temperatures_ptr,  # [request rows]
    filters_ptr,  # [request rows, 3]
    cutoffs_ptr,  # [num_logits], the output
    scores_stride,
    vocab_size,
    LANES: tl.constexpr,
):
    """Grid: (logit index)."""
    logit_index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + logit_index)
    temperature = tl.load(temperatures_ptr + row)
    min_p = tl.load(filters_ptr + row * 3)
    top_k = tl.load(filters_ptr + row * 3 + 1)
    top_p = tl.load(filters_ptr + row * 3 + 2)
    if (temperature == 0) | ((min_p == 0) & (top_k == 0) & (top_p == 1)):
        tl.store(cutoffs_ptr + logit_index, -INF)
        return

    # One pass finds the three best scores of each lane, and its least finite one.
    scores_ptr += logit_index * scores_stride
    first = tl.full([LANES], -INF, tl.float32)
    second = tl.full([LANES], -INF, tl.float32)
    third = tl.full([LANES], -INF, tl.float32)
    least = tl.full([LANES], INF, tl.float32)
    for start in tl.range(0, vocab_size, LANES, loop_unroll_factor=4):
        token_ids = start + tl.arange(0, LANES)
        in_vocab = token_ids < vocab_size
        scores = tl.load(scores_ptr + token_ids, mask=in_vocab, other=-INF)
        third = tl.maximum(third, tl.minimum(second, scores))
        second = tl.maximum(second, tl.minimum(first, scores))
        first = tl.maximum(first, scores)
        least = tl.minimum(least, tl.where(scores > -INF, scores, INF))
    unlisted_max = tl.max(third)
    shortlist = (first, second, unlisted_max)
    best = tl.max(first)

    # The cutoff starts by keeping every token, and each filter can only raise it.
    cutoff = tl.min(least)
    if min_p > 0:
        # At this score, a token is min_p times as likely as the best.
        cutoff = tl.maximum(cutoff, best + temperature * tl.log(min_p))
    if top_k > 0:
        cutoff = search(
            scores_ptr=scores_ptr,
            vocab_size=vocab_size,
            shortlist=shortlist,
            low=cutoff,
            best=best,
            goal=top_k,
            temperature=temperature,
            COUNT=True,
        )
    if top_p < 1:
        # top_p is a share of what the other two filters have left.
        mass_left, _, _ = measure(
            scores_ptr=scores_ptr,
            vocab_size=vocab_size,
            shortlist=shortlist,
            pivot=cutoff,
            best=best,
            temperature=temperature,
            COUNT=False,
        )
        cutoff = search(
            scores_ptr=scores_ptr,
            vocab_size=vocab_size,
            shortlist=shortlist,
            low=cutoff,
            best=best,
            goal=top_p * mass_left,
            temperature=temperature,
            COUNT=False,
        )
    tl.store(cutoffs_ptr + logit_index, cutoff)


def find_cutoffs(scores: Tensor, rows: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    """Returns [num_logits]: the sampler may choose only scores from the cutoff up."""
    num_logits, vocab_size = scores.shape
    cutoffs = scores.new_empty(num_logits)
    cutoffs_kernel[(num_logits,)](
        scores_ptr=scores,
        rows_ptr=rows,
        temperatures_ptr=temperatures,
        filters_ptr=filters,
        cutoffs_ptr=cutoffs,
        scores_stride=scores.stride(0),
        vocab_size=vocab_size,
        LANES=min(MAX_LANES, next_power_of_2(vocab_size)),
        num_warps=16,
        enable_fp_fusion=FP_FUSION,
    )
    return cutoffs
