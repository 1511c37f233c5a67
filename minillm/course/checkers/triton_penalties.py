"""The checkers of lesson 06."""

from collections.abc import Callable

import torch
from torch import Tensor

from minillm.course.exercises import Mistake
from minillm.course.setup import DEVICE
from minillm.ops.penalties import bincount, pack_bits, unpack_bits

VOCAB = 70
# Row 1 was preempted, so it has output. The tokens after a row's length are left-overs.
TOKENS = [[9, 9, 9, 9, 9, 9, 9, 9], [5, 31, 5, 69, 7, 7, 5, 40], [32, 33, 41, 41, 41, 41, 41, 41]]
PROMPT_LENS, LENGTHS, ADMITTED = [3, 4, 2], [6, 7, 2], [2, 1]


def _ints(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _build(function: Callable[..., None], left_over: int) -> tuple[Tensor, Tensor]:
    """The prompt flags and the counts that `function` makes of tables full of `left_over`."""
    mask, counts = _ints([[left_over] * 3] * 3), _ints([[left_over] * VOCAB] * 3)
    function(*map(_ints, (ADMITTED, TOKENS, PROMPT_LENS, LENGTHS)), mask, counts)
    return unpack_bits(mask, VOCAB), counts


def build_state(answer: Callable[..., None]) -> None:
    (flags, counts), (right_flags, right_counts) = _build(answer, 0), _build(bincount, 0)
    for row in ADMITTED:
        prompt = TOKENS[row][: PROMPT_LENS[row]]
        output = TOKENS[row][PROMPT_LENS[row] : LENGTHS[row]]
        if not flags[row].equal(right_flags[row]):
            raise Mistake(
                f"For the prompt {prompt}, the mask has {flags[row].nonzero().flatten().tolist()}.",
                "Write into prompt_mask[row], from the prompt's tokens only. Two of them may share "
                "a word, and one may come twice: pack flags, do not add bits.",
            )
        if wrong := (counts[row] != right_counts[row]).nonzero().flatten().tolist():
            token, count = wrong[0], int(counts[row, wrong[0]])
            raise Mistake(
                f"For the prompt {prompt} and output {output}, token {token} has count {count}.",
                "counts[row, ids] += 1 adds once however often an id comes. Try index_add_."
                if 0 < count < output.count(token)
                else "Count the output alone: the positions from prompt_lens[row] to lengths[row].",
            )
    for ours, right in zip(_build(answer, 6), _build(bincount, 6), strict=True):
        if not ours[0].equal(right[0]):
            raise Mistake(
                "Row 0 changed, though it was not among the rows to build.",
                "Another request is running in it. Touch only the rows that you are given.",
            )
        if not ours.equal(right):
            raise Mistake(
                "A request inherited the state of the one that had its row before.",
                "Rows are reused. Clear both the mask and the counts of a row first.",
            )


def keep_allowed(answer: Callable[[Tensor, Tensor], None]) -> None:
    vocab, spare = 4099, 8192  # so that an answer with no mask stays within our own memory
    generator = torch.Generator().manual_seed(0)
    allowed = torch.rand(vocab, generator=generator) < 0.5
    allowed[[31, 4095]], allowed[4096] = True, False
    words = torch.cat([pack_bits(allowed), torch.zeros(spare, dtype=torch.int32)]).to(DEVICE)
    before = torch.randn(3, vocab + spare, generator=generator)
    memory = before.to(DEVICE, copy=True)
    answer(memory[:, :vocab], words[: -(-vocab // 32)])
    after, right = memory.cpu(), before[:, :vocab].where(allowed, -torch.inf)

    wrong = (after[:, :vocab] != right).nonzero().tolist()
    if wrong:
        row, token = wrong[0]
        if row > 0:
            hint = "Row 0 is right. Launch programs for each row, and step by scores.stride(0)."
        elif all(token % 32 == 31 for _, token in wrong):
            hint = "Bit 31 is the sign bit. Shift the word down, then test its lowest bit."
        elif token > 0 and token % 32 == 0 and after[0, token:vocab].equal(before[0, token:vocab]):
            hint = "No program reached it. Round the number of blocks up."
        else:
            hint = "Token t is allowed if bit t % 32 of word t // 32 is set. Work in place."
        raise Mistake(
            f"Row {row}, token {token} is {after[row, token]:.3g}, not {right[row, token]:.3g}.",
            hint,
        )
    if not after[:, vocab:].equal(before[:, vocab:]):
        raise Mistake(
            "The kernel wrote past the end of a row.",
            f"The last block hangs over a vocabulary of {vocab}. The store needs a mask.",
        )
