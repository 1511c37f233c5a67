"""A weight matrix that knows how it is stored.

However it is stored, its product with x is defined as `F.linear(x, matrix.dense(), bias)`.
"""

from abc import ABC, abstractmethod

import torch.nn.functional as F
from torch import Tensor


class Matrix(ABC):
    shape: tuple[int, int]  # outputs, inputs
    storage: str  # in words, for `LLM.describe`

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """What a product has to read."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The same numbers as a plain tensor, [outputs, inputs]."""

    @abstractmethod
    def copy_(self, source: Tensor, outputs: slice = slice(None)) -> None:
        """Replace the weights of these outputs."""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """From [tokens, inputs] to [tokens, outputs]."""
        return F.linear(x, self.dense(), bias)


class DenseMatrix(Matrix):
    storage = "plain"

    def __init__(self, weight: Tensor) -> None:
        self.shape = (weight.shape[0], weight.shape[1])
        self._weight = weight

    @property
    def nbytes(self) -> int:
        return self._weight.nbytes

    def dense(self) -> Tensor:
        return self._weight

    def copy_(self, source: Tensor, outputs: slice = slice(None)) -> None:
        self._weight[outputs].copy_(source)  # in place, since a CUDA graph holds the address
