"""Getting through a lesson on kernels where Triton is not installed.

With these stand-ins for `triton` and `tl`, a kernel can be defined and read, but not launched.
"""

from types import SimpleNamespace
from typing import Any

from minillm.course.setup import HAS_TRITON

triton: Any = SimpleNamespace(jit=lambda function: function)
tl: Any = SimpleNamespace(constexpr=object)


def can_run(what: str) -> bool:
    """Whether Triton is installed. If it is not, says that `what` is skipped."""
    if not HAS_TRITON:
        print(f"Skipped {what}: Triton is not installed.")
    return HAS_TRITON
