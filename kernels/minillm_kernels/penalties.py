"""Repetition, frequency and presence penalties. `minillm.ops.penalties` gives the shapes.

The bit-packed prompt mask and the counting of drafts follow vLLM's V2 model runner in idea.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION

BLOCK = 1024  # tokens of a sequence that one program counts
WORDS = 128  # words of the prompt mask, so 32 times as many scores, that one program penalises


@triton.jit
def bincount_kernel(
    rows_ptr, tokens_ptr, prompt_lens_ptr, lengths_ptr, mask_ptr, counts_ptr,
    tokens_stride, mask_stride, counts_stride, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.load(rows_ptr + tl.program_id(0)).to(tl.int64)
    positions = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = positions < tl.load(lengths_ptr + row)
    in_prompt = positions < tl.load(prompt_lens_ptr + row)
    tokens = tl.load(tokens_ptr + row * tokens_stride + positions, mask=live, other=0)
    # Two positions may hold one token, or two tokens of one word, so plain stores would collide.
    words, bits = mask_ptr + row * mask_stride + tokens // 32, 1 << (tokens % 32)
    tl.atomic_or(words, bits, mask=in_prompt, sem="relaxed")
    counts = counts_ptr + row * counts_stride + tokens
    tl.atomic_add(counts, 1, mask=live & ~in_prompt, sem="relaxed")


def bincount(
    rows: Tensor,
    tokens: Tensor,
    prompt_lens: Tensor,
    lengths: Tensor,
    prompt_mask: Tensor,
    counts: Tensor,
) -> None:
    # Clear in launches of their own: a kernel's programs run in no order, so one could clear late.
    prompt_mask.index_fill_(0, rows.long(), 0)
    counts.index_fill_(0, rows.long(), 0)
    bincount_kernel[(rows.shape[0], -(-tokens.shape[1] // BLOCK))](
        rows, tokens, prompt_lens, lengths, prompt_mask, counts,
        tokens.stride(0), prompt_mask.stride(0), counts.stride(0), BLOCK,
        enable_fp_fusion=FP_FUSION,
    )  # fmt: skip


@triton.jit
def penalties_kernel(
    scores_ptr, rows_ptr, positions_ptr, penalties_ptr, mask_ptr, counts_ptr, tokens_ptr,
    lengths_ptr, scores_stride, mask_stride, counts_stride, tokens_stride, vocab,
    WORDS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)  # row 14,135 of 151,936 scores is past 2 ** 31
    row = tl.load(rows_ptr + index).to(tl.int64)
    repetition = tl.load(penalties_ptr + row * 3)
    frequency = tl.load(penalties_ptr + row * 3 + 1)
    presence = tl.load(penalties_ptr + row * 3 + 2)
    if (repetition == 1) & (frequency == 0) & (presence == 0):
        return

    words = (tl.program_id(1) * WORDS + tl.arange(0, WORDS))[:, None]
    bits = tl.arange(0, 32)[None, :]
    token_ids = words * 32 + bits  # [WORDS, 32]
    live = token_ids < vocab
    scores_ptrs = scores_ptr + index * scores_stride + token_ids
    scores = tl.load(scores_ptrs, mask=live, other=0.0)
    count = tl.load(counts_ptr + row * counts_stride + token_ids, mask=live, other=0)
    packed = tl.load(mask_ptr + row * mask_stride + words, mask=words * 32 < vocab, other=0)
    # Drafts lie after the committed tokens. Those up to this row's position count, for it alone.
    for position in range(tl.load(lengths_ptr + row), tl.load(positions_ptr + index) + 1):
        count += (token_ids == tl.load(tokens_ptr + row * tokens_stride + position)).to(tl.int32)

    seen = (((packed >> bits) & 1) != 0) | (count > 0)
    repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
    penalised = repeated - frequency * count - tl.where(count > 0, presence, 0.0)
    tl.store(scores_ptrs, penalised, mask=live & seen)  # most tokens are unseen: skip their writes


def apply_penalties(
    scores: Tensor,
    rows: Tensor,
    positions: Tensor,
    penalties: Tensor,
    prompt_mask: Tensor,
    counts: Tensor,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    num_rows, vocab = scores.shape
    penalties_kernel[(num_rows, -(-vocab // (32 * WORDS)))](
        scores, rows, positions, penalties, prompt_mask, counts, tokens, lengths,
        scores.stride(0), prompt_mask.stride(0), counts.stride(0), tokens.stride(0), vocab,
        WORDS, num_warps=8, enable_fp_fusion=FP_FUSION,
    )  # fmt: skip
