"""Kernels that let a test call a helper which only kernels can call."""

import triton
import triton.language as tl

from minillm_kernels.fp8 import store_scaled
from minillm_kernels.sampling import gumbel


@triton.jit
def gumbel_kernel(bits_ptr, out_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out_ptr + index, gumbel(tl.load(bits_ptr + index).to(tl.uint32)))


@triton.jit
def store_scaled_kernel(x_ptr, out_ptr, scale, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    store_scaled(out_ptr + index, tl.load(x_ptr + index), scale, index < SIZE)
