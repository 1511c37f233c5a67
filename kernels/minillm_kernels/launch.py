"""What the launchers share. A launcher is the Python function that starts a kernel."""

import torch
from torch import Tensor

# Every launch passes this as `enable_fp_fusion`. It lets `a * b + c` be one fused
# multiply-add, which is faster and rounds once. Triton's default is on until 3.9 and
# off from 3.10, so without it our speed and our last bits would follow the version.
FP_FUSION = True


# Triton has these two as well, but its own are wrapped for use inside kernels, and
# that makes them slow to call on the host.
def cdiv(a: int, b: int) -> int:
    """Divides and rounds up."""
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    """Each side of a Triton tensor is a power of 2, so kernels pad and then mask."""
    return 1 << (n - 1).bit_length()


def as_matrix(x: Tensor) -> Tensor:
    """[..., n] as [vectors, n], with each vector contiguous. Copies only if it must."""
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    if x.stride(1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    return x
