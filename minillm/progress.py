"""A progress bar for the terminal and the notebook."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Plain text, so a notebook needs no widgets. There it avoids stderr, which shows in red."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return tqdm(items, file=sys.stdout, ncols=88, **options)
    # A log file would get a line for every redraw, so it gets few.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(items, dynamic_ncols=True, mininterval=interval, **options)
