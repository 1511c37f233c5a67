"""Checkers of lesson 01."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minillm.course.exercises import Mistake
from minillm.ops.attention import AttentionSpec
from minillm.ops.attention.loop import attend_one

HEADS, DIM = 6, 8


def check_tensor(answer: Any, shape: tuple[int, ...], hint: str) -> None:
    if not isinstance(answer, Tensor):
        raise Mistake(f"It returned {type(answer).__name__}, not a tensor.", hint)
    if answer.shape != shape:
        raise Mistake(f"The result has shape {tuple(answer.shape)}, not {shape}.", hint)


def my_attend(attend: Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor]) -> None:
    """Each case adds one difficulty, so the first that fails names the mistake."""
    generator, usual = torch.Generator().manual_seed(0), DIM**-0.5
    for case, kv_heads, new, total, scale, size, hint in (
        ("one token alone", HEADS, 1, 1, usual, 1,
         "A token sees itself, and the softmax runs over the keys."),
        ("a prefill of 5 tokens", HEADS, 5, 5, usual, 1,
         "Scale the scores, hide later keys, then take the softmax over the last dimension."),
        ("3 new tokens after 5 cached", HEADS, 3, 8, usual, 1,
         "Query i is at position prefix + i, so the mask's diagonal starts at column prefix."),
        ("a decode step", HEADS, 1, 8, usual, 1, "The newest token sees every key."),
        ("6 query heads on 2 KV heads", 2, 3, 8, usual, 1,
         "Neighbours share: heads 0, 1 and 2 use KV head 0. See repeat_interleave."),
        ("a scale of 0.9", 2, 3, 8, 0.9, 1, "Use spec.scale: not every model's is dim ** -0.5."),
        ("very large scores", 2, 5, 8, usual, 1e6,
         "Hide a key with -inf. A large score can outweigh any finite penalty."),
    ):  # fmt: skip
        query = torch.randn(HEADS, new, DIM, generator=generator) * size
        keys, values = torch.randn(2, kv_heads, total, DIM, generator=generator)
        expected = attend_one(query, keys, values, AttentionSpec(scale))
        answer = attend(query, keys, values, AttentionSpec(scale))
        check_tensor(answer, (HEADS, new, DIM), "Return [heads, new, dim], like the query.")
        if not torch.allclose(answer, expected, atol=1e-4):
            raise Mistake(f"The output is wrong for {case}.", hint)


def window_mask(mask_of: Callable[[int, int, int], Tensor]) -> None:
    for new, total, window, hint in (
        (4, 4, 9, "True means visible, and a query still sees no key after its own."),
        (6, 6, 3, "The window counts the query's own token: a window of 3 shows 3 keys."),
        (3, 8, 4, "Query i is at position total - new + i. Measure distances from there."),
        (1, 8, 4, "With a window, even a decode step has keys to hide."),
        (2, 5, 1, "A window of 1 shows a token only itself."),
    ):
        answer = mask_of(new, total, window)
        check_tensor(answer, (new, total), "One row for each new token, a column for each key.")
        if answer.dtype != torch.bool:
            raise Mistake(
                f"The mask is {answer.dtype}, not torch.bool.",
                "SDPA adds a mask of floats to the scores, so ones and zeros would hide nothing.",
            )
        for position, row in enumerate(answer.tolist(), start=total - new):
            seen = [key for key, is_seen in enumerate(row) if is_seen]
            expected = list(range(max(position + 1 - window, 0), position + 1))
            if seen != expected:
                raise Mistake(
                    f"With new={new}, total={total} and window={window}, the query at position "
                    f"{position} sees keys {seen}, not {expected}.",
                    hint,
                )


def batch_to_reach(answer: Callable[[float, float, float, float], Any]) -> None:
    never = "As the batch grows, the intensity rises towards flops / own_bytes, and stays below it."
    for intensity, own_bytes, right, hint in (
        (2, 0, 4, "A batch of n does n * flops, and reads the shared bytes once."),
        (2, 5, 5, "A batch of n also reads n * own_bytes."),
        (2, 10, 7, "A batch is a whole number of sequences: round up."),
        (0.25, 10, 1, "One sequence may be enough, and a batch has at least one."),
        (6, 10, None, never),
        (5, 10, None, never),
    ):
        arguments = intensity, 50, 100, own_bytes
        result = answer(*arguments)
        if result != right:
            raise Mistake(f"batch_to_reach{arguments} is {result!r}, not {right}.", hint)
