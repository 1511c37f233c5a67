"""Programmatic dependent launch: from Hopper on, a kernel may start before the last one ends.

A small decode step is hundreds of kernels of a few microseconds each, and starting them takes as
long as running them. A kernel that is launched with `launch_pdl` starts early, and may read what
never changes, such as weights. It must call `wait_for_inputs` before it touches anything else.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.card import card_of


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    """Lets the next kernel start, then waits until the one before has finished."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def overlap_options(x: Tensor) -> dict[str, bool]:
    """Launch keywords for a kernel that calls `wait_for_inputs`."""
    overlap = card_of(x.device).capability >= (9, 0)
    return {"OVERLAP": overlap, "launch_pdl": overlap}
