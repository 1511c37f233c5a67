"""The checkers of the product of two quantised factors, and of the rotation."""

from types import ModuleType
from unittest.mock import patch

import torch

from minillm.course.checkers.common import call, require_close
from minillm.course.checkers.quantization.rounding import by_columns, describe, uneven
from minillm.course.exercises import Mistake, exercise


@exercise("quantization", "int8_product", points=2)
def int8_product(mine: ModuleType) -> None:
    for num_tokens, num_outputs, num_inputs, dtype in (
        (1, 1, 8, torch.float32),
        (4, 4, 4, torch.float32),
        (3, 7, 100, torch.float32),
        (5, 2, 600, torch.float16),  # the sums of the codes overflow float16
        (2, 9, 33, torch.bfloat16),
    ):
        x = by_columns(uneven(num_tokens, num_inputs, dtype))
        codes = torch.randint(-127, 128, (num_outputs, num_inputs), dtype=torch.int8)
        if dtype == torch.float16:
            x[0] = codes[0]  # its sum of squares overflows float16, also times its scale
            x[1] = 1e-4 * torch.randn(num_inputs)  # its scale times an output's underflows
        scales = torch.empty(num_outputs, 1).uniform_(0.001, 0.01)
        x_codes, x_scales = mine.round_symmetric(x, 8)
        expected = (x_codes.double() * x_scales) @ (codes.double() * scales).T
        case = f"For {describe(x)} and {num_outputs} outputs"
        with patch.object(mine, "integer_product", wraps=mine.integer_product) as product:
            actual = call(lambda x, *weight: mine.int8_product(x, weight), x, codes, scales)
        factors = [each for own in product.call_args_list for each in (*own[0], *own[1].values())]
        if [factor.dtype for factor in factors] != [torch.int8, torch.int8]:
            raise Mistake(
                f"{case}, it does not call `integer_product` once, on two tensors of int8.",
                "The gain comes from multiplying the codes themselves. Apply the scales last.",
            )
        hint = (
            "Round each token to 8 bits with a scale of its own. Multiply sum [t, n] by the scales "
            "of token t and of output n, in float32, and only then convert to the type of x."
        )
        error = 1e-4 if dtype == torch.float32 else 0.02
        require_close(actual, expected.to(dtype), case, hint, rtol=error, atol=1e-7)


@exercise("quantization", "rotate", points=2)
def rotate(mine: ModuleType) -> None:
    for x, size in (
        (torch.tensor([[3.0, 1.0]]), 2),
        (torch.tensor([[0.0, 8.0, 0.0, 0.0]]), 4),
        (torch.randn(2, 3), 1),
        (torch.randn(3, 24), 8),
        (torch.randn(96, 2).T, 32),
        (torch.randn(5, 128), 64),
        (torch.randn(1, 128), 128),
    ):
        # The doubling flips a sign once for each bit that a row's and a column's numbers share.
        signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
        rotation = torch.block_diag(*[torch.tensor(signs) / size**0.5] * (x.shape[1] // size))
        expected = x @ rotation
        actual = call(mine.rotate, x, size)
        hint = "Double H into [[H, H], [H, -H]], and multiply each `size` neighbours by it."
        if isinstance(actual, torch.Tensor) and abs(actual.norm() / x.norm() - 1) > 0.01:
            hint = "A rotation keeps a vector's length. Divide H by the square root of its size."
        require_close(actual, expected, f"For {describe(x)} and size={size}", hint)
