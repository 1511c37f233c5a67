"""Storing to a tensor that may be FP8: the KV cache, or the output of attention."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)  # The largest number of the e4m3 format.


@triton.jit
def store_scaled(pointers, x, scale, mask):
    """Stores x, or x / scale if the destination is FP8."""
    if pointers.dtype.element_ty.is_fp8():
        # e4m3 has no infinity, so a large value saturates. A NaN must stay a NaN:
        # by default the clamp would hide it as an ordinary number.
        x = x.to(tl.float32) / scale
        x = tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask=mask)
