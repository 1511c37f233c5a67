"""Counting the calls that PyTorch code makes, the bytes they move and the tensors they allocate."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    name: str
    part: str  # the label of the function that made it
    read: int  # bytes. Each argument counts in full, which overstates a call that picks from one
    written: int
    allocations: int

    @property
    def moved(self) -> int:
        return self.read + self.written


class Traffic(TorchDispatchMode):
    """Inside `with Traffic() as traffic`, each PyTorch call is appended to `traffic.calls`.

    Views move nothing and are left out. Triton's launches do not pass through PyTorch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._part = "other"

    def label(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with the calls that it makes put down to `part`."""

        def labelled(*args: Any, **options: Any) -> Any:
            outer, self._part = self._part, part
            try:
                return function(*args, **options)
            finally:
                self._part = outer

        return labelled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, outputs = _tensors((args, kwargs)), _tensors(result)
        known = {tensor.untyped_storage().data_ptr() for tensor in given}
        fresh = [tensor for tensor in outputs if tensor.untyped_storage().data_ptr() not in known]
        if fresh or func._schema.is_mutable:
            read, written = (sum(t.nbytes for t in each) for each in (_tensors(args), outputs))
            name = func.overloadpacket.__name__
            self.calls.append(Call(name, self._part, read, written, len(fresh)))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    """Without the weights that oneDNN has packed, whose storage cannot be inspected."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_mkldnn]
