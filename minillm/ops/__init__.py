"""Each operation in plain PyTorch, and the choice of which implementation an engine runs."""

from minillm.ops.table import OP_NAMES, Ops

__all__ = ["OP_NAMES", "Ops"]
