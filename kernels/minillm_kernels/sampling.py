"""The Gumbel-max sampler. `cutoffs.py` finds which tokens it may choose from.

The token with the largest `score + temperature * Gumbel noise` is an exact draw from
softmax(scores / temperature). So sampling is an argmax, with no softmax and no running
sum, and greedy decoding is the same argmax with no noise. The noise is a hash of the
seed, the position and the token id, so a request draws the same in any batch.

The argmax takes two rounds, so that even one request is spread over the whole card:
many programs each find the best of one block of the vocabulary, and one compares those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.cutoffs import INF, find_cutoffs
from minillm_kernels.launch import FP_FUSION, cdiv, next_power_of_2

__all__ = ["find_cutoffs", "gumbel", "sample"]

MAX_BLOCK_VOCAB = 2048


@triton.jit
def mix(x):
    """Scrambles uint32s, to the same bits as the PyTorch sampler's `mix`."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def gumbel(bits):
    """Turns random uint32s into Gumbel noise, which is finite for any bits."""
    # u is uniform, and strictly between 0 and 1.
    u = ((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    u = tl.minimum(u, 1 - 2.0**-24)
    # -log(1 - u) is an exponential draw. For a small u the subtraction would lose its
    # digits, and those are the draws that win, so they use the Taylor series.
    is_small = u < 2.0**-6
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    exponential = tl.where(is_small, series, -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def best_of_block_kernel(
    scores_ptr,  # [num_logits, vocab_size]
    cutoffs_ptr,  # [num_logits]
    rows_ptr,  # [num_logits]
    positions_ptr,  # [num_logits]
    temperatures_ptr,  # [request rows]
    seeds_ptr,  # [request rows], int64
    best_scores_ptr,  # [num_logits, blocks], an output
    best_ids_ptr,  # [num_logits, blocks], an output
    scores_stride,
    vocab_size,
    BLOCK_VOCAB: tl.constexpr,
):
    """Grid: (logit index, block of the vocabulary)."""
    logit_index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token_ids = block * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    score_ptrs = scores_ptr + logit_index * scores_stride + token_ids
    scores = tl.load(score_ptrs, mask=token_ids < vocab_size, other=-INF)
    row = tl.load(rows_ptr + logit_index)
    temperature = tl.load(temperatures_ptr + row)
    if temperature > 0:
        seed = tl.load(seeds_ptr + row)
        position = tl.load(positions_ptr + logit_index).to(tl.uint32)
        seed_low = seed.to(tl.uint32)
        seed_high = (seed >> 32).to(tl.uint32)
        key = mix(seed_low ^ mix(position + mix(seed_high + 1)))
        noise = gumbel(mix(key + mix(token_ids.to(tl.uint32))))
        cutoff = tl.load(cutoffs_ptr + logit_index)
        scores = tl.where(scores < cutoff, -INF, scores + temperature * noise)

    # On a tie the lowest index wins, as it does in PyTorch.
    best_score, index_in_block = tl.max(scores, axis=0, return_indices=True)
    offset = logit_index * tl.num_programs(1) + block
    tl.store(best_scores_ptr + offset, best_score)
    # Among NaNs the padding could win, and an id must never leave the vocabulary.
    best_id_ptr = best_ids_ptr + offset
    best_id = tl.minimum(block * BLOCK_VOCAB + index_in_block, vocab_size - 1)
    tl.store(best_id_ptr, best_id)


@triton.jit
def best_of_all_kernel(
    best_scores_ptr,  # [num_logits, num_blocks]
    best_ids_ptr,  # [num_logits, num_blocks]
    sampled_ptr,  # [num_logits], the output
    num_blocks,
    PADDED_BLOCKS: tl.constexpr,
):
    """Grid: (logit index)."""
    logit_index = tl.program_id(0)
    start = logit_index * num_blocks
    blocks = tl.arange(0, PADDED_BLOCKS)
    scores = tl.load(best_scores_ptr + start + blocks, mask=blocks < num_blocks, other=-INF)
    best_block = tl.minimum(tl.argmax(scores, axis=0), num_blocks - 1)
    tl.store(sampled_ptr + logit_index, tl.load(best_ids_ptr + start + best_block))


def sample(
    scores: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    positions: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
) -> Tensor:
    """Returns the sampled token ids, int32 [num_logits]."""
    num_logits, vocab_size = scores.shape
    block_vocab = min(MAX_BLOCK_VOCAB, next_power_of_2(vocab_size))
    num_blocks = cdiv(vocab_size, block_vocab)
    best_scores = scores.new_empty((num_logits, num_blocks))
    best_ids = torch.empty_like(best_scores, dtype=torch.int32)
    sampled = best_ids.new_empty(num_logits)
    best_of_block_kernel[(num_logits, num_blocks)](
        scores_ptr=scores,
        cutoffs_ptr=cutoffs,
        rows_ptr=rows,
        positions_ptr=positions,
        temperatures_ptr=temperatures,
        seeds_ptr=seeds,
        best_scores_ptr=best_scores,
        best_ids_ptr=best_ids,
        scores_stride=scores.stride(0),
        vocab_size=vocab_size,
        BLOCK_VOCAB=block_vocab,
        enable_fp_fusion=FP_FUSION,
    )
    best_of_all_kernel[(num_logits,)](
        best_scores_ptr=best_scores,
        best_ids_ptr=best_ids,
        sampled_ptr=sampled,
        num_blocks=num_blocks,
        PADDED_BLOCKS=next_power_of_2(num_blocks),
        num_warps=1,
        enable_fp_fusion=FP_FUSION,
    )
    return sampled
