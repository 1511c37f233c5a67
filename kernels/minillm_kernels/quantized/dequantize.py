"""Writing a quantised weight out in 16 bits, for a product with many tokens.

That product is bound by arithmetic, so the extra pass over memory costs less than unpacking each
weight again for every tile of tokens. The copy is a temporary, and is freed after the product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, cdiv
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.reading import (
    count_strips,
    load_group,
    load_words,
    unpack_plane,
    weight_arguments,
)

BLOCK_STRIPS = 32


@triton.jit
def dequantize_kernel(
    data_ptr,
    scales_ptr,
    zeros_ptr,
    out_ptr,  # [weight vectors, INPUTS]
    INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
):
    """Grid: (weight vector, block of strips)."""
    vector = tl.full([1, 1], tl.program_id(0), tl.int32)
    strips = (tl.program_id(1) * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS))[:, None]
    places = tl.arange(0, WIDTH)[None, :]
    words = load_words(data_ptr, vector, strips * WIDTH + places, INPUTS, PLANES, WIDTH)
    for plane in tl.static_range(PLANES):
        first_inputs = (strips * PLANES + plane) * WIDTH
        scales, zeros = load_group(
            scales_ptr, zeros_ptr, vector, first_inputs, INPUTS, GROUP_SIZE, PLANES
        )
        weights = unpack_plane(words, zeros, plane, PLANES) * scales
        inputs = first_inputs + places
        tl.store(out_ptr + vector.to(tl.int64) * INPUTS + inputs, weights, mask=inputs < INPUTS)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out = torch.empty(weight.shape, dtype=dtype, device=weight.data.device)
    dequantize_kernel[(len(out), cdiv(count_strips(weight), BLOCK_STRIPS))](
        data_ptr=weight.data,
        out_ptr=out,
        BLOCK_STRIPS=BLOCK_STRIPS,
        enable_fp_fusion=FP_FUSION,
        **weight_arguments(weight),
    )
    return out
