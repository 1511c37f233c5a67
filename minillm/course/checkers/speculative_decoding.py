"""Checkers for lesson 05."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from minillm.course.exercises import Mistake

TRIALS = 4000
STANDARD_ERRORS = 4.5  # a right answer strays this far about once in 150,000 comparisons

# Acceptance, draft cost and row cost. No two values of k tie for any of them.
COSTS = [(0.8, 0.1, 0.05), (0.6, 0.0, 0.05), (0.9, 0.3, 0.1), (0.3, 0.5, 0.1), (1.0, 0.2, 0.1)]

# Token ids, a limit, the right drafts, and what the case is about.
VOTES = [
    ([1, 2, 1], 1, [2], "Guess the token that followed the last token before."),
    ([1, 2, 1, 2, 1, 3, 1], 1, [2], "Count the followers. The latest is not always the commonest."),
    ([1, 3, 1, 2, 1, 2, 1], 1, [2], "Count the followers. The first is not always the commonest."),
    ([1, 2, 3, 4, 1], 3, [2, 3, 4], "Each draft follows the draft before it, up to the limit."),
    ([5, 6, 5], 4, [6, 5, 6, 5], "A chain of drafts may go round a cycle."),
    ([1, 2, 3], 4, [], "Nothing has ever followed the last token, so guess nothing."),
    ([7], 2, [], "Nothing has ever followed the last token, so guess nothing."),
]


def best_k(answer: Callable[[float, float, float], Any]) -> None:
    for acceptance, draft_cost, row_cost in COSTS:
        tokens = (acceptance ** torch.arange(17.0)).cumsum(0)
        gains = tokens / (1 + torch.arange(17) * (draft_cost + row_cost))
        right, result = int(gains.argmax()), answer(acceptance, draft_cost, row_cost)
        if isinstance(result, Integral) and result == right:
            continue
        hint = "A round gives 1 + a + ... + a**k tokens and costs 1 + k * (draft + row) steps."
        if not isinstance(result, Integral):
            hint = "Return the number of drafts, and not the speed-up that it gives."
        elif right == 0:
            hint = "k = 0 is a choice too: here every k above it is slower than not drafting."
        call = f"best_k({acceptance}, {draft_cost}, {row_cost})"
        raise Mistake(f"{call} is {result!r}, and should be {right}.", hint)


def verify_certain(answer: Callable[[int, Tensor], Any]) -> None:
    for draft, probabilities in ((1, [0.2, 0.5, 0.3, 0]), (3, [0.6, 0.1, 0.1, 0.2]), (0, [1, 0])):
        p = torch.tensor(probabilities, dtype=torch.float32)
        shares = _shares(answer, draft, p)
        wrong = (shares - p).abs() > STANDARD_ERRORS * (p * (1 - p) / TRIALS).sqrt()
        if not wrong.any():
            continue
        hint = "After a rejection, draw from what is left of p, in proportion."
        if wrong[draft] and shares[draft] > p[draft]:
            hint = "The draft comes out too often. Once rejected, it must not be drawn again."
        elif wrong[draft]:
            hint = "q is 1 at the draft. What does that make of min(1, p / q)?"
        seen = [round(share, 2) for share in shares.tolist()]
        raise Mistake(f"With draft {draft} and p = {probabilities}, the shares are {seen}.", hint)


def _shares(answer: Callable[[int, Tensor], Any], draft: int, p: Tensor) -> Tensor:
    counts, given = [0] * len(p), p.clone()
    with torch.random.fork_rng(devices=[]):  # the same verdict every time
        torch.default_generator.manual_seed(0)
        for _ in range(TRIALS):
            token = answer(draft, given)
            if not (isinstance(token, Integral) and 0 <= int(token) < len(p)):
                raise Mistake(f"It returned {token!r}.", "Return one token id, as an int.")
            if not torch.equal(given, p):
                raise Mistake("It changed p.", "The caller still needs p. Work on p.clone().")
            counts[int(token)] += 1
    return torch.tensor(counts) / TRIALS


def most_frequent(answer: Callable[[list[int], int], Any]) -> None:
    for token_ids, limit, right, hint in VOTES:
        given = list(token_ids)
        result = answer(given, limit)
        if given != token_ids:
            raise Mistake(
                f"It changed token_ids from {token_ids} to {given}.",
                "That list is the request's own text. Keep the drafts in another.",
            )
        if result != right:
            call = f"most_frequent({token_ids}, {limit})"
            raise Mistake(f"{call} is {result!r}, and should be {right}.", hint)
