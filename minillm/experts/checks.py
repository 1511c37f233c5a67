"""Whether the user's own ops leave the experts fit for a CUDA graph. No weight is read yet."""

from collections.abc import Collection

from minillm.ops.table import replaced_parts


def check_graphs_can_hold(replaced: Collection[str]) -> None:
    """Replacing a part of `ops.experts` turns it into its definition, which is a Python loop."""
    parts = replaced_parts("experts", replaced)
    if parts and "experts" not in replaced:
        raise ValueError(
            f"with ops[{parts[0]!r}] the experts run as a loop on the host, which no graph "
            "can hold: leave out enforce_eager=False"
        )
