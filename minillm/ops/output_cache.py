"""Output caching: operations write into buffers that are kept, and so allocate none."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class OutputCache:
    """The rule: a result lives until its operation has been called twice more at that width.

    Each operation and width has two buffers of `max_tokens` tokens, used in turn. They are made
    once and never grow or move, so memory is bounded and a CUDA graph may hold their addresses.
    An input of more tokens gets a fresh output, whose cost is small beside the work on it.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.buffers: dict[tuple[Any, ...], Tensor] = {}
        self._turns: dict[tuple[Any, ...], Iterator[int]] = {}
        self._views: dict[tuple[Any, ...], tuple[Iterator[int], tuple[Tensor, ...]]] = {}

    def take(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor | None:
        """Where the next result of `name` goes, or None if it is too large to keep."""
        if len(shape) < 2 or shape[0] > self.max_tokens:
            return None
        view_key = (name, shape, like.dtype, like.device)
        entry = self._views.get(view_key)  # kept too, as slicing costs as much as allocating
        if entry is None:
            key = (name, shape[1:], like.dtype, like.device)
            if key not in self.buffers:
                self.buffers[key] = like.new_empty(2, self.max_tokens, *shape[1:])
                self._turns[key] = cycle((0, 1))
            entry = (self._turns[key], self.buffers[key][:, : shape[0]].unbind())
            self._views[view_key] = entry
        turn, views = entry
        return views[next(turn)]

    def wrap(self, name: str, op: Callable[..., Result]) -> Callable[..., Result]:
        """`op`, one of the norms or gated activations, with its `out` argument supplied."""
        is_gate = name.endswith("_and_mul")
        has_residual = name == "add_rms_norm"

        def cached(x: Tensor, *args: Any, **options: Any) -> Result:
            shape = (*x.shape[:-1], x.shape[-1] // 2) if is_gate else x.shape
            out: Any = self.take(name, shape, x)
            if has_residual and out is not None:
                out = (out, self.take("residual", shape, x))
            return op(x, *args, out=out, **options)

        return cached

    @property
    def num_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())
