"""Checkers for lesson 04."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from minillm.course.exercises import Mistake


def pick_rows(answer: Callable[[int, int, int, range], Any]) -> None:
    for start, end, num_tokens, unscored in _chunks():
        call = f"pick_rows({start}, {end}, {num_tokens}, {unscored})"
        result = answer(start, end, num_tokens, unscored)
        if not (
            isinstance(result, tuple)
            and len(result) == 2
            and all(isinstance(part, range) for part in result)
        ):
            raise Mistake(
                f"{call} returned {result!r}.",
                "Return two ranges, (scored, sampled). Either may be empty, such as range(0).",
            )
        scored, sampled = map(list, result)
        chunk = range(start, end)
        if not set(scored + sampled) <= set(chunk):
            raise Mistake(
                f"{call} picks positions {scored + sampled}, but the chunk holds {list(chunk)}.",
                "Count positions from the start of the sequence, and pick only this chunk's.",
            )
        if sampled != (right := [p for p in chunk if p + 1 >= num_tokens]):
            hint = "Every position from num_tokens - 1 on is sampled, and there may be several."
            if set(sampled) - set(right):
                hint = "The end of a chunk is not always the end of the prompt."
            raise Mistake(f"{call} samples {sampled}, and should sample {right}.", hint)
        if scored != (right := [p for p in chunk if p in unscored]):
            hint = "Score the positions that are both in the chunk and in `unscored`."
            if right and scored == right[:-1] and right[-1] == end - 1:
                hint = "A chunk's last row scores the first token of the next chunk."
            raise Mistake(f"{call} scores {scored}, and should score {right}.", hint)


def _chunks() -> Iterator[tuple[int, int, int, range]]:
    """Every chunk of a 6-token sequence: plain, scored, resumed, and then with 2 guesses."""
    for last in (6, 8):
        for unscored in (range(0), range(5), range(3, 5)):
            for start in (4, 0, 1, 2, 3, 5):
                for end in range(last, start, -1):
                    yield start, end, 6, unscored


def score_in_slices(answer: Callable[..., Any]) -> None:
    generator = torch.Generator().manual_seed(0)
    for rows, rows_at_once, scale in ((8, 4, 1), (11, 4, 1), (3, 8, 1), (11, 4, 100)):
        hidden = torch.randn(rows, 6, generator=generator) * scale
        targets = torch.randint(20, (rows,), generator=generator)
        head = _WatchedHead(torch.randn(6, 20, generator=generator), rows_at_once)
        result = answer(hidden, head, targets, rows_at_once)
        if not isinstance(result, Tensor) or result.shape != (rows,):
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise Mistake(
                f"For {rows} rows in slices of {rows_at_once}, it returned {got}.",
                "Return a tensor with one number for each row. The last slice may be short.",
            )
        right = (hidden @ head.weight).log_softmax(-1)[range(rows), targets]
        if not torch.allclose(result, right, atol=1e-3):
            hint = "Take log_softmax over the vocabulary, then row i's entry for targets[i]."
            if not result.isfinite().all():
                hint = "softmax rounds a small probability to 0. log_softmax does not."
            worst = int((result - right).abs().nan_to_num(torch.inf).argmax())
            raise Mistake(f"Row {worst} is {result[worst]:.3f}, not {right[worst]:.3f}.", hint)


class _WatchedHead:
    """An LM head that notices when too many of its logits exist at once."""

    def __init__(self, weight: Tensor, rows_at_once: int) -> None:
        self.weight, self.rows_at_once = weight, rows_at_once
        self.given: list[weakref.ref[Tensor]] = []

    def __call__(self, hidden: Tensor) -> Tensor:
        if hidden.ndim > 1 and len(hidden) > self.rows_at_once:
            raise Mistake(
                f"The head was given {len(hidden)} rows, with rows_at_once={self.rows_at_once}.",
                "Slice the hidden states, before the product. Slicing the logits saves nothing.",
            )
        # A loop variable may hold the previous slice's.
        if sum(logits() is not None for logits in self.given) > 1:
            raise Mistake(
                "The logits of earlier slices are still in memory.",
                "Reduce each slice to one number a row before you compute the next.",
            )
        logits = hidden @ self.weight
        self.given.append(weakref.ref(logits))
        return logits


def reusable_blocks(answer: Callable[[int, range, int], Any]) -> None:
    for num_tokens in (33, 32, 31, 17, 16, 1):
        # The last is what remains of `unscored` once the whole prompt has been scored.
        for first in (None, 0, 15, 16, 20, num_tokens - 1):
            unscored = range(0) if first is None else range(first, num_tokens - 1)
            needed = [*unscored, num_tokens - 1]
            for size in (16, 4):
                right = sum(end <= min(needed) for end in range(size, num_tokens + 1, size))
                result = answer(num_tokens, unscored, size)
                if isinstance(result, int) and result == right:
                    continue
                hint = "Count the whole blocks that lie before the first position with logits."
                if isinstance(result, int) and result > right:
                    hint = (
                        "A cached block holds no logits, so a row that scores must be computed."
                        if unscored
                        else "The last token must be computed, or there is no row to sample."
                    )
                call = f"reusable_blocks({num_tokens}, {unscored}, {size})"
                raise Mistake(f"{call} is {result!r}, and should be {right}.", hint)
