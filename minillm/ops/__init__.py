"""Each operation in plain PyTorch, and the choice of which implementation an engine runs.

In the shapes here, "rows" are requests' rows of device state, and "logits" counts the tokens whose
logits are sampled. `scores` are those logits in float32, for penalties and filters to change.
"""

from minillm.ops.table import OP_NAMES, Ops

__all__ = ["OP_NAMES", "Ops"]
