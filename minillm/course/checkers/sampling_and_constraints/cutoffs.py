"""The checkers of the search for a cutoff."""

import math
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import product
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from minillm.course.checkers.common import forbidding
from minillm.course.checkers.seeds import case_rng
from minillm.course.exercises import Mistake, exercise
from minillm.ops import sampling

MOST_ROUNDS = 40
SORTS = ("sort", "argsort", "msort", "topk", "kthvalue", "quantile", "median", "unique")
WAYS_OUT_OF_PYTORCH = ("tolist", "numpy", "__array__", "unbind")


def without_sorting() -> AbstractContextManager[None]:
    hint = "Do not put the scores in order, or go through them in Python. Compare them to a pivot."
    return forbidding(*SORTS, *WAYS_OUT_OF_PYTORCH, hint=hint)


def call(function: Any, *arguments: Any) -> Any:
    """Call an answer on copies, which it must leave as they are."""
    copies = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
    with without_sorting():
        result = function(*copies)
    for copy, original in zip(copies, arguments, strict=True):
        if isinstance(original, Tensor) and not torch.equal(copy, original):
            raise Mistake("It changed one of its arguments.", "The sampler still needs the scores.")
    return result


def number(value: Any, what: str) -> float:
    if isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0):
        return float(value)
    got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise Mistake(f"{what} is {got}, and not one number.", "Look at what you return.")


def described(scores: Tensor) -> str:
    if len(scores) > 8:
        return f"{len(scores)} scores"
    return f"the scores [{', '.join(f'{score:.8g}' for score in scores.tolist())}]"


def some_scores(rng: random.Random) -> Iterator[Tensor]:
    """Small ones first, so that a message can show them. Rounded ones have ties."""
    yield torch.tensor([4.0, 9.0, 1.0, 7.0, 3.0])
    yield torch.tensor([-2.0, -5.0, -2.0, -8.0, -5.0])
    yield torch.tensor([3.0])
    yield torch.tensor([2.0, 2.0, 2.0])
    for size in (2, 7, 50, 1000, 5000):
        scores = torch.randn(size) * rng.uniform(1, 5) + rng.uniform(-20, 20)
        yield scores
        yield scores.round()


@exercise("cutoffs", "measure", points=1)
def measure(mine: ModuleType) -> None:
    rng = case_rng()
    hints = {
        "mass": "Add the weights of the scores from the pivot up. A score equal to it is kept.",
        "least kept score": "Put +inf in place of the dropped scores, and take the minimum.",
        "greatest dropped score": "Put -inf in place of the kept scores, and take the maximum.",
    }
    for scores in some_scores(rng):
        weights = torch.rand(len(scores), dtype=torch.float64)
        pairs = list(zip(scores.tolist(), weights.tolist(), strict=True))
        for pivot in (scores.mean(), scores[0], scores.max(), scores.min(), scores.max() + 1):
            edge = float(pivot)
            expected = (
                sum(weight for score, weight in pairs if score >= edge),
                min((score for score, _ in pairs if score >= edge), default=math.inf),
                max((score for score, _ in pairs if score < edge), default=-math.inf),
            )
            actual = call(mine.measure, scores, weights, pivot)
            if not isinstance(actual, tuple | list) or len(actual) != 3:
                raise Mistake("measure did not return three things.", "See its docstring.")
            for (name, hint), ours, right in zip(hints.items(), actual, expected, strict=True):
                ours = number(ours, f"The {name}")
                if not math.isclose(ours, right, rel_tol=1e-9):
                    case = f"For {described(scores)} and the pivot {edge:g}"
                    if name == "mass" and math.isclose(ours, right, rel_tol=1e-5):
                        hint = "That is as close as float32 gets. Keep the sum in float64."
                    raise Mistake(f"{case}, the {name} is {ours:.10g}, not {right:.10g}.", hint)


def why_it_goes_on(scores: Tensor, weights: Tensor, goal: float, pivots: list[float]) -> str:
    """A hint for a search that has not ended, from the pivots that it has tried."""
    low = -math.inf
    high = math.inf
    for pivot in pivots:
        if pivot > high:
            return (
                f"It tries the pivot {pivot:.9g}, when the answer is known to be at most "
                f"{high:.9g}. If the mass falls short, move `high` onto the greatest dropped "
                "score, and not onto the pivot."
            )
        if pivot < low:
            return (
                f"It tries the pivot {pivot:.9g}, when the answer is known to be at least "
                f"{low:.9g}. If the mass is enough, move `low` onto the least kept score, and "
                "not onto the pivot."
            )
        is_kept = scores >= pivot
        if weights[is_kept].sum() >= goal:
            low = float(scores[is_kept].min())
        elif not is_kept.all():
            high = float(scores[~is_kept].max())
    if pivots[-1] == pivots[-2]:
        return (
            f"It keeps trying the pivot {pivots[-1]:.9g}. Each round must move an end. The "
            "middle of two adjacent float32 numbers can round to the lower: try the higher. "
            "Python's floats are float64, and hide that, so keep both ends as tensors."
        )
    return "Halve the range in each round, and move one end onto a score."


def check_search(mine: ModuleType, scores: Tensor, weights: Tensor, goal: float, hint: str) -> None:
    case = f"For {described(scores)} and the goal {goal:g}"
    real_measure = mine.measure
    pivots = []

    def counted_measure(scores: Tensor, weights: Tensor, pivot: Tensor) -> Any:
        pivots.append(float(pivot))
        if len(pivots) <= MOST_ROUNDS:
            return real_measure(scores, weights, pivot)
        advice = why_it_goes_on(scores, weights, goal, pivots)
        raise Mistake(f"{case}, it has not ended after {MOST_ROUNDS} rounds.", advice)

    with patch.object(mine, "measure", counted_measure):
        actual = number(call(mine.search, scores, weights, goal), "The result")
    ranked, order = scores.sort(descending=True)
    num_short = int((weights[order].cumsum(0) < goal).sum())
    expected = float(ranked[min(num_short, len(scores) - 1)])
    if actual != expected:
        raise Mistake(f"{case}, the result is {actual:.9g}, not {expected:.9g}.", hint)
    if not pivots and ranked[0] > expected > ranked[-1]:
        raise Mistake("It never calls measure.", "Call it once in each round.")


@exercise("cutoffs", "search", points=3)
def search(mine: ModuleType) -> None:
    rng = case_rng()
    hint = (
        "A mass that equals the goal has reached it. Then `low` moves up to the least kept score, "
        "and otherwise `high` moves down to the greatest dropped one."
    )
    for scores in some_scores(rng):
        ones = torch.ones(len(scores), dtype=torch.float64)
        for top_k in (2, 1, rng.randint(1, len(scores)), len(scores), len(scores) + 3):
            check_search(mine, scores, ones, top_k, f"Every weight is 1 here. {hint}")
        weights = torch.rand(len(scores), dtype=torch.float64)
        weights[1::3] = 0  # as for tokens that an earlier filter has dropped
        for share in (0.1, 0.5, 0.9):
            goal = share * float(weights.sum())
            check_search(mine, scores, weights, goal, f"The weights differ here. {hint}")
    # Consecutive float32 numbers, whose middles round down and up in turn.
    adjacent = 1 + torch.arange(4) * torch.finfo(torch.float32).eps
    for top_k in (1, 2, 3, 4):
        check_search(mine, adjacent, torch.ones(4, dtype=torch.float64), top_k, hint)
    # An end that only halves its way to the answer gets there in about 25 rounds, by rounding.
    # If the answer is 0, where floats are densest, it takes about 150.
    around_zero = torch.tensor([-4.0, -1.0, 0.0, 3.0])
    check_search(mine, around_zero, torch.ones(4, dtype=torch.float64), 2, hint)


def check_filters(
    mine: ModuleType, scores: Tensor, settings: tuple[float, float, int, float], hint: str
) -> None:
    temperature, min_p, top_k, top_p = settings
    real = scores[scores > -torch.inf]
    actual = number(call(mine.cutoff_of, scores, *settings), "The result")
    # A filter's edge may fall within rounding of a token, and then either side of it is right.
    expected = []
    for nudge in (1, 1 - 1e-5, 1 + 1e-5):
        nudged_top_p = top_p * nudge if top_p < 1 else 1
        filters = (min(min_p * nudge, 1), min(top_k, len(real)), nudged_top_p)
        expected.append(float(real[real >= sampling.cutoff_of(real, temperature, *filters)].min()))
    if actual not in expected:
        raise Mistake(
            f"For {described(scores)} with temperature={temperature}, min_p={min_p}, "
            f"top_k={top_k} and top_p={top_p}, the cutoff is {actual:.8g}, which keeps "
            f"{int((real >= actual).sum())}. It should be the score {expected[0]:.8g}, which keeps "
            f"{int((real >= expected[0]).sum())}.",
            hint,
        )


@exercise("cutoffs", "cutoff_of", points=2)
def cutoff_of(mine: ModuleType) -> None:
    rng = case_rng()
    kinds = [
        ((1.0, 0.0, 0, 1.0), "With every filter off, the cutoff is the least score."),
        ((1.0, 0.0, 3, 1.0), "For top-k, every weight is 1 and the goal is k."),
        ((1.0, 0.0, 0, 0.9), "For top-p, the goal is top_p times the sum of the weights."),
        ((1.0, 0.1, 0, 1.0), "min_p is a share of the best token's probability, and not of 1."),
        ((2.5, 0.0, 0, 0.8), "The probabilities are those after the temperature."),
        ((0.4, 0.02, 0, 1.0), "The probabilities are those after the temperature."),
        ((0.01, 0.0, 0, 0.9), "Subtract the best score before exp, so that nothing overflows."),
        ((3.0, 0.0, 4, 0.7), "top_p is a share of what top-k has left."),
        ((3.0, 0.3, 0, 0.7), "top_p is a share of what min-p has left."),
        ((2.0, 0.3, 20, 1.0), "A token must pass every filter. None brings a dropped one back."),
        ((3.0, 0.05, 20, 0.95), "The order is min-p, top-k, top-p."),
    ]
    for settings, hint in kinds:
        for scores in some_scores(rng):
            check_filters(mine, scores, settings, hint)
    extremes = [
        (
            (0.1, 0.0, 0, 1.0),
            "A top_p of 1 is off, so skip that search. A tiny weight is lost in a sum, and the "
            "goal would be reached without its token.",
        ),
        (
            (0.01, 0.0, 0, 1.0),
            "A weight can round to 0, and a min_p of 0 must still keep it. Compare with >=.",
        ),
        ((1.0, 1.0, 0, 1.0), "A min_p of 1 keeps the best score, and those that tie with it."),
    ]
    for scores, (settings, hint) in product(some_scores(rng), extremes):
        check_filters(mine, scores, settings, hint)
    for settings, _ in kinds + extremes:
        for num_real in (1, 2, 30):
            scores = torch.full([40], -torch.inf)
            scores[rng.sample(range(40), num_real)] = torch.randn(num_real)
            hint = "Most scores here are -inf. Leave those out first: such a range has no middle."
            check_filters(mine, scores, settings, hint)
