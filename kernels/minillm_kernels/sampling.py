"""Exact min-p, top-k and top-p with no sort, and the Gumbel-max sampler."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION

INF = tl.constexpr(float("inf"))


@triton.jit
def tally(x, pivot, best, temperature, weight, above, below, COUNT: tl.constexpr):
    """A score weighs 1 if COUNT, and otherwise its probability relative to the best."""
    kept = (x >= pivot) & (x > -INF)
    if COUNT:
        weight += kept.to(tl.float32)
    else:
        weight += tl.where(kept, tl.exp((x - best) / temperature), 0.0)
    return (
        weight,
        tl.minimum(above, tl.where(kept, x, INF)),
        tl.maximum(below, tl.where(kept, -INF, x)),
    )


@triton.jit
def weigh(row, pivot, best, temperature, COUNT: tl.constexpr):
    """The weight of the scores from `pivot` up, the least of them, and the greatest of the rest.

    Every score above `spill` is in `first` or `second`, so a high pivot needs no pass over memory.
    """
    scores_ptr, vocab, first, second, spill = row
    weight = tl.zeros_like(first)
    above, below = weight + INF, weight - INF
    if pivot > spill:
        below = tl.maximum(below, spill)
        weight, above, below = tally(first, pivot, best, temperature, weight, above, below, COUNT)
        weight, above, below = tally(second, pivot, best, temperature, weight, above, below, COUNT)
    else:
        for start in range(0, vocab, first.shape[0]):
            token_ids = start + tl.arange(0, first.shape[0])
            x = tl.load(scores_ptr + token_ids, mask=token_ids < vocab, other=-INF)
            weight, above, below = tally(x, pivot, best, temperature, weight, above, below, COUNT)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def bisect(row, low, best, goal, temperature, COUNT: tl.constexpr):
    """The greatest score, from `low` up, at which the weight reaches `goal`.

    Both ends snap to real scores, so they meet exactly, in some 15 rounds.
    """
    _, _, first, second, spill = row
    cheapest = tl.min(tl.where(second > spill, second, tl.where(first > spill, first, INF)))
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(cheapest <= high, tl.maximum(middle, cheapest), middle)
        pivot = tl.where(middle > low, middle, high)  # adjacent floats have no middle
        weight, above, below = weigh(row, pivot, best, temperature, COUNT)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
    return low


@triton.jit
def cutoffs_kernel(
    scores_ptr, rows_ptr, temperatures_ptr, filters_ptr, cutoffs_ptr, scores_stride, vocab,
    BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + index)
    temperature = tl.load(temperatures_ptr + row)
    min_p = tl.load(filters_ptr + row * 3)
    top_k = tl.load(filters_ptr + row * 3 + 1)
    top_p = tl.load(filters_ptr + row * 3 + 2)
    if (temperature == 0) | ((min_p == 0) & (top_k == 0) & (top_p == 1)):
        tl.store(cutoffs_ptr + index, -INF)
        return

    # One pass keeps the three best scores of each of BLOCK lanes, and the least.
    scores_ptr += index * scores_stride
    first = tl.full([BLOCK], -INF, tl.float32)
    second, third, least = first, first, -first
    for start in tl.range(0, vocab, BLOCK, loop_unroll_factor=4):
        token_ids = start + tl.arange(0, BLOCK)
        x = tl.load(scores_ptr + token_ids, mask=token_ids < vocab, other=-INF)
        third = tl.maximum(third, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(first, x))
        first, least = tl.maximum(first, x), tl.minimum(least, tl.where(x > -INF, x, INF))
    scores = scores_ptr, vocab, first, second, tl.max(third)
    best, cutoff = tl.max(first), tl.min(least)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, best + temperature * tl.log(min_p))
    if top_k > 0:
        cutoff = bisect(scores, cutoff, best, top_k, temperature, True)
    if top_p < 1:
        left, _, _ = weigh(scores, cutoff, best, temperature, False)
        cutoff = bisect(scores, cutoff, best, top_p * left, temperature, False)
    tl.store(cutoffs_ptr + index, cutoff)


def find_cutoffs(scores: Tensor, rows: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    num_rows, vocab = scores.shape
    cutoffs = scores.new_empty(num_rows)
    cutoffs_kernel[(num_rows,)](
        scores, rows, temperatures, filters, cutoffs, scores.stride(0), vocab,
        min(4096, triton.next_power_of_2(vocab)), num_warps=16, enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
    return cutoffs


@triton.jit
def mix(x):
    """`minillm.ops.noise.mix`, on uint32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def gumbel(bits):
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u). Near 0 the subtraction would lose u's digits, so there it is the series.
    wait = tl.where(u < 2.0**-6, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
    return -tl.log(wait)


@triton.jit
def best_of_block_kernel(
    scores_ptr, cutoffs_ptr, rows_ptr, positions_ptr, temperatures_ptr, seeds_ptr,
    values_ptr, winners_ptr, scores_stride, vocab, BLOCK: tl.constexpr,
):  # fmt: skip
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores_ptr + index * scores_stride + token_ids, mask=token_ids < vocab, other=-INF)
    row = tl.load(rows_ptr + index)
    temperature = tl.load(temperatures_ptr + row)
    if temperature > 0:
        seed, position = tl.load(seeds_ptr + row), tl.load(positions_ptr + index).to(tl.uint32)
        key = mix(seed.to(tl.uint32) ^ mix(position + mix((seed >> 32).to(tl.uint32) + 1)))
        noise = gumbel(mix(key + mix(token_ids.to(tl.uint32))))
        x = tl.where(x < tl.load(cutoffs_ptr + index), -INF, x + temperature * noise)
    value, at = tl.max(x, axis=0, return_indices=True)  # the lowest index on a tie
    place = index * tl.num_programs(1) + block
    tl.store(values_ptr + place, value)
    tl.store(winners_ptr + place, tl.minimum(block * BLOCK + at, vocab - 1))  # even among NaNs


@triton.jit
def best_of_row_kernel(values_ptr, winners_ptr, tokens_ptr, num_blocks, BLOCKS: tl.constexpr):
    first, blocks = tl.program_id(0) * num_blocks, tl.arange(0, BLOCKS)
    values = tl.load(values_ptr + first + blocks, mask=blocks < num_blocks, other=-INF)
    block = tl.minimum(tl.argmax(values, axis=0), num_blocks - 1)
    tl.store(tokens_ptr + tl.program_id(0), tl.load(winners_ptr + first + block))


def sample(
    scores: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    positions: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
) -> Tensor:
    """In two rounds, so that even a single row is spread over the whole card."""
    num_rows, vocab = scores.shape
    block = min(2048, triton.next_power_of_2(vocab))
    num_blocks = -(-vocab // block)
    values = scores.new_empty((num_rows, num_blocks))
    winners = torch.empty_like(values, dtype=torch.int32)
    tokens = winners.new_empty(num_rows)
    best_of_block_kernel[(num_rows, num_blocks)](
        scores, cutoffs, rows, positions, temperatures, seeds,
        values, winners, scores.stride(0), vocab, block, enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
    best_of_row_kernel[(num_rows,)](
        values,
        winners,
        tokens,
        num_blocks,
        triton.next_power_of_2(num_blocks),
        num_warps=1,
        enable_fp_fusion=FP_FUSION,
    )
    return tokens
