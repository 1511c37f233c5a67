"""The checkers of lesson 07."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minillm.course.exercises import Mistake
from minillm.course.setup import DEVICE
from minillm.ops import norms

EPS = 0.01  # large enough for leaving it out to show
# Each option alone, so that a hint can name the one at fault, and then all together.
FORMS: list[tuple[dict[str, Any], str]] = [
    ({}, "Return the norm of the sum, then the sum. eps goes inside the square root."),
    ({"gemma": True}, "Gemma scales by 1 + weight."),
    ({"residual_alpha": 0.3}, "residual_alpha scales the residual, not x."),
    (
        {"var_hidden_size": 40},
        "Take the mean over the first var_hidden_size features only, but scale all of them.",
    ),
    (
        {"gemma": True, "residual_alpha": 0.3, "var_hidden_size": 40},
        "Each option works alone. They must work together too.",
    ),
]
ROUNDING = (
    "It is right in float32, so look at the casts. Add in float32 and round the sum before "
    "the norm. Then Llama rounds and scales, while Gemma scales in float32 and rounds. "
    "Widen Gemma's weight before you add 1."
)


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _check_kind(ours: Any, right: Tensor) -> None:
    if not isinstance(ours, Tensor) or (ours.shape, ours.dtype) != (right.shape, right.dtype):
        raise Mistake(
            f"A result is not a {right.dtype} tensor of shape {tuple(right.shape)}.",
            "Return tensors of the input's shape and dtype.",
        )


def add_norm(answer: Callable[..., tuple[Tensor, Tensor]]) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for form, hint in FORMS:
            inputs = [each.to(dtype) for each in _random((32, 96), (32, 96), (96,))]
            x, residual, weight = given = [each.clone() for each in inputs]
            expected = norms.add_rms_norm(x, residual, weight, EPS, **form)
            results = answer(x, residual, weight, EPS, **form)
            if not all(map(torch.equal, given, inputs)):
                raise Mistake(
                    f"An input changed, in {dtype}.",
                    ".float() does not copy a float32 tensor, so += and *= change the input.",
                )
            if not isinstance(results, tuple) or len(results) != 2:
                raise Mistake("The result is not a pair.", "Return the norm, then the sum.")
            for name, ours, right in zip(("norm", "sum"), results, expected, strict=True):
                _check_kind(ours, right)
                # Summing in another order flips a rare last bit, so a few may differ in bfloat16.
                wrong = (~ours.isclose(right, rtol=1e-4, atol=1e-5)).float().mean()
                if wrong > (0 if dtype == torch.float32 else 0.01):
                    raise Mistake(
                        f"In {dtype} with {form or 'no options'}, the {name} is {wrong:.0%} wrong.",
                        hint if dtype == torch.float32 else ROUNDING,
                    )


def tiled_norm(answer: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    cases = [
        (
            1,
            64,
            "Scale by rsqrt(sum(x * x) / width + eps), then by the weight. BLOCK is not width.",
        ),
        (3, 64, "One row works. Launch a program for each row, and offset both x and the output."),
        (3, 100, "The last tile overhangs. Mask it, load with other=0.0, and divide by the width."),
        (2, 2**20 + 3, "One tile works. Add up all tiles' squares before you scale any of them."),
    ]
    for rows, width, hint in cases:
        x, weight = (each.to(DEVICE) for each in _random((rows, width), (width,)))
        x *= torch.linspace(0.1, 3, width, device=DEVICE)  # so that no tile stands for the row
        right = norms.rms_norm(x, weight, EPS)
        ours = answer(x, weight, EPS)
        _check_kind(ours, right)
        if not ours.allclose(right, rtol=1e-3, atol=1e-5):
            error = float((ours - right).abs().max())
            raise Mistake(f"For shape ({rows}, {width}), it is off by up to {error:.3g}.", hint)
