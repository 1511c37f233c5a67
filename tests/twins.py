"""For tests that run an operation and its Triton twin: on the GPU, or else in the interpreter."""

import pytest
import torch

from minillm.course import DEVICE, HAS_TRITON
from minillm.ops.table import TORCH_OPS

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
# The interpreter computes wrongly in bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
IMPLEMENTATIONS = ["torch", pytest.param("triton", marks=needs_triton)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def op(implementation, name):
    if implementation == "torch":
        return getattr(TORCH_OPS, name)
    from minillm.ops.triton_table import triton_ops

    return getattr(triton_ops(products=True, cache_write=True), name)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values).to(DEVICE, dtype)


def floats(values):
    return torch.as_tensor(values).to(DEVICE, torch.float32)


def assert_close(actual, expected, dtype=None):
    tolerance = TOLERANCE[dtype or actual.dtype]
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance
    )
