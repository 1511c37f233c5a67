"""Turning a checkpoint's tensors into the decoder's, and remembering where each one went.

The decoder stacks some matrices, so that one product does the work of several. A checkpoint's
`q_proj`, `k_proj` and `v_proj` thus become three slices of one `Matrix`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.model.weights import Weights
from minillm.ops.matrix import DenseMatrix, Matrix, MatrixStack

EMBEDDINGS = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"

# From the arguments of `Loader.matrix` to a quantised matrix, or to None for one that is not.
TakeQuantized = Callable[[dict[str, int], int, Tensor | None], Matrix | None]


class WeightSlice(NamedTuple):
    """Where the decoder keeps one of the checkpoint's tensors."""

    holder: Matrix | MatrixStack | Tensor  # a bias or a norm's weight is a plain tensor
    outputs: slice
    order: Tensor | None = None  # [outputs]: their order here, if it is not the checkpoint's

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs.stop - self.outputs.start, *self.holder.shape[1:]

    def copy_(self, source: Tensor) -> None:
        if self.order is not None:
            source = source[self.order]
        if isinstance(self.holder, Tensor):
            self.holder[self.outputs].copy_(source)
        else:
            self.holder.copy_(source, self.outputs)


class Loader:
    def __init__(
        self,
        weights: Weights,
        store: Callable[[Tensor], Matrix],
        take_quantized: TakeQuantized | None = None,
    ) -> None:
        self.weights = weights
        self.store = store  # chooses how a matrix is kept
        self.take_quantized = take_quantized
        # By the checkpoint's name. A tied matrix that is packed is kept twice.
        self.slices: dict[str, list[WeightSlice]] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(name, *shape)

    def matrix(
        self,
        num_outputs: dict[str, int],
        num_inputs: int,
        order: Tensor | None = None,  # of a single matrix's outputs, if not the checkpoint's
    ) -> Matrix:
        """The named matrices, stacked along their outputs."""
        matrix = None
        if self.take_quantized is not None:
            matrix = self.take_quantized(num_outputs, num_inputs, order)
        if matrix is None:
            weight = self._stack(num_outputs, num_inputs)
            matrix = self.store(weight if order is None else weight[order])
        self._remember(matrix, num_outputs, order)
        return matrix

    def vector(self, sizes: dict[str, int]) -> Tensor:
        """The named vectors, end to end."""
        vector = self._stack(sizes)
        self._remember(vector, sizes)
        return vector

    def embeddings_and_head(
        self, vocab_size: int, hidden: int, tied: bool, may_differ: bool = False
    ) -> tuple[Tensor, Matrix]:
        """With `may_differ`, a stored head that is unlike the embeddings overrules `tied`."""
        # A tied matrix may be stored under either of its names.
        only_as_head = tied and self.weights.has(LM_HEAD) and not self.weights.has(EMBEDDINGS)
        embeddings = self.take(LM_HEAD if only_as_head else EMBEDDINGS, vocab_size, hidden)
        if tied and not self.weights.has(LM_HEAD):
            return embeddings, self._tied_head(embeddings)
        stored_head = self.take(LM_HEAD, vocab_size, hidden)
        if tied and stored_head.equal(embeddings):  # some checkpoints store a tied matrix twice
            return embeddings, self._tied_head(embeddings)
        if tied and not may_differ:
            raise ValueError(
                f"tie_word_embeddings is set, but {LM_HEAD} differs from the embeddings. "
                "To use both, set it to false in config.json"
            )
        head = self.store(stored_head)
        self._remember(DenseMatrix(embeddings), {EMBEDDINGS: vocab_size})
        self._remember(head, {LM_HEAD: vocab_size})
        return embeddings, head

    def _tied_head(self, embeddings: Tensor) -> Matrix:
        sizes = {EMBEDDINGS: len(embeddings)}
        head = self.store(embeddings)
        self._remember(head, sizes)
        if not isinstance(head, DenseMatrix):  # looking up a token needs the plain one too
            self._remember(DenseMatrix(embeddings), sizes)
        self.slices[LM_HEAD] = self.slices[EMBEDDINGS]
        return head

    def _stack(self, sizes: dict[str, int], *other_dims: int) -> Tensor:
        parts = [self.take(name, size, *other_dims) for name, size in sizes.items()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _remember(
        self, holder: Matrix | Tensor, sizes: dict[str, int], order: Tensor | None = None
    ) -> None:
        start = 0
        for name, size in sizes.items():
            place = WeightSlice(holder, slice(start, start + size), order)
            self.slices.setdefault(name, []).append(place)
            start += size
