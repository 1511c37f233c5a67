"""Solutions to the exercises of lesson 06."""

import torch
from torch import Tensor

from minillm import course
from minillm.ops.penalties import pack_bits

if course.HAS_TRITON:
    import triton
    import triton.language as tl
else:
    from minillm.course.without_triton import tl, triton


def build_state(
    rows: Tensor,
    tokens: Tensor,
    prompt_lens: Tensor,
    lengths: Tensor,
    prompt_mask: Tensor,
    counts: Tensor,
) -> None:
    for row in rows.tolist():
        split, end = int(prompt_lens[row]), int(lengths[row])
        prompt, output = tokens[row, :split], tokens[row, split:end]
        flags = torch.zeros(counts.shape[1], dtype=torch.bool, device=counts.device)
        flags[prompt] = True  # repeats are harmless here: each writes the same value
        prompt_mask[row] = pack_bits(flags)
        counts[row].zero_().index_add_(0, output, torch.ones_like(output))


@triton.jit
def keep_allowed_kernel(scores_ptr, words_ptr, stride, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < vocab
    words = tl.load(words_ptr + columns // 32, mask=live, other=0)
    banned = ((words >> (columns % 32)) & 1) == 0
    # The mask does the choosing, so no score is ever loaded.
    tl.store(scores_ptr + row * stride + columns, float("-inf"), mask=live & banned)


def keep_allowed(scores: Tensor, words: Tensor) -> None:
    rows, vocab = scores.shape
    grid = (rows, triton.cdiv(vocab, 1024))
    keep_allowed_kernel[grid](scores, words, scores.stride(0), vocab, BLOCK=1024)
