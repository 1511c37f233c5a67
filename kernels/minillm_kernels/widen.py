"""Copies logits to float32 for the sampler, and looks for faults on the way.

A NaN or +inf among the logits means that the model has overflowed. The copy reads every
logit anyway, so the check costs no further pass over memory and no further launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, as_matrix, cdiv

PART_SIZE = 4096  # One program copies this many logits.


@triton.jit
def widen_kernel(
    logits_ptr,  # [num_logits, vocab_size]
    scores_ptr,  # [num_logits, vocab_size], float32
    faults_ptr,  # [num_logits, parts], int8
    logits_stride,
    vocab_size,
    PART_SIZE: tl.constexpr,
):
    """Grid: (logit index, part of the vocabulary)."""
    logit_index = tl.program_id(0).to(tl.int64)  # Offsets can pass 2 ** 31.
    part = tl.program_id(1)
    token_ids = part * PART_SIZE + tl.arange(0, PART_SIZE)
    mask = token_ids < vocab_size
    logits_ptr += logit_index * logits_stride
    scores = tl.load(logits_ptr + token_ids, mask=mask, other=0.0).to(tl.float32)
    tl.store(scores_ptr + logit_index * vocab_size + token_ids, scores, mask=mask)

    # Only a NaN differs from itself. -inf is no fault: it just rules a token out.
    is_fault = (scores != scores) | (scores == float("inf"))
    has_fault = tl.max(is_fault.to(tl.int32)).to(tl.int8)
    # Each program writes a flag of its own, so nothing has to clear the flags first.
    tl.store(faults_ptr + logit_index * tl.num_programs(1) + part, has_fault)


def widen(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a float32 copy of logits [num_logits, vocab_size], and the faults.

    The faults are int8 [num_logits, parts]: 1 where a part holds a NaN or +inf.
    """
    num_logits, vocab_size = logits.shape
    logits = as_matrix(logits)
    num_parts = cdiv(vocab_size, PART_SIZE)
    scores = logits.new_empty((num_logits, vocab_size), dtype=torch.float32)
    faults = logits.new_empty((num_logits, num_parts), dtype=torch.int8)
    widen_kernel[(num_logits, num_parts)](
        logits_ptr=logits,
        scores_ptr=scores,
        faults_ptr=faults,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        PART_SIZE=PART_SIZE,
        num_warps=8,
        enable_fp_fusion=FP_FUSION,
    )
    return scores, faults
