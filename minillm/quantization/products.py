"""The table of operations, with Triton's products for the matrices that are quantised."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minillm.ops.matrix import Matrix
from minillm.ops.table import Ops, Pair
from minillm.quantization.matrices import QuantizedMatrix
from minillm_kernels.card import Card
from minillm_kernels.quantized import linear as kernels


def with_quantized_products(ops: Ops, fixed_order: bool) -> Ops:
    """`linear_into` is left as it is, since only the LM head uses it, and that is not quantised."""

    def linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return kernels.linear(x, matrix.weight, bias, fixed_order=fixed_order)
        return ops.linear(x, matrix, bias)

    def norm_linear(
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        matrix: Matrix,
        bias: Tensor | None,
        gate: str | None,
        **options: Any,
    ) -> Pair:
        before = (x, residual, norm_weight, eps)
        if isinstance(matrix, QuantizedMatrix):
            return kernels.norm_linear(
                *before, matrix.weight, bias, gate, fixed_order=fixed_order, **options
            )
        return ops.norm_linear(*before, matrix, bias, gate, **options)

    return replace(ops, linear=linear, norm_linear=norm_linear)


def product_for(num_tokens: int, matrix: Matrix, dtype: torch.dtype, card: Card) -> str:
    """Its name, for `LLM.describe`."""
    assert isinstance(matrix, QuantizedMatrix)
    return kernels.choose_product(num_tokens, matrix.weight, dtype, card)
