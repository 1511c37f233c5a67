"""Round-to-nearest quantisation, which needs nothing but the weights.

No scale is shared between outputs, so any slice of a matrix's outputs can be rounded alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm_kernels.quantized.layout import QuantizedWeight, pack_codes

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_SCALE = 1e-30  # a group of zeros must not be divided by zero
INT4_GROUP_SIZES = (128, 64, 32)


def scales_for(ranges: Tensor, num_steps: float) -> Tensor:
    # A GPU divides by a Python number through its reciprocal, so it would round unlike a CPU.
    return (ranges / ranges.new_full((), num_steps)).clamp(min=LEAST_SCALE)


def round_to_fp8(weight: Tensor) -> QuantizedWeight:
    """One scale for each output, which puts its largest weight at FP8's largest number."""
    weight = weight.float()
    scales = scales_for(weight.abs().amax(dim=1, keepdim=True), FP8_MAX)
    values = (weight / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8)  # beyond it, a cast may give NaN
    num_inputs = weight.shape[1]
    return QuantizedWeight(values, scales, None, 8, num_inputs, num_inputs)


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    """One scale for each output, and the code 128 for zero."""
    weight = weight.float()
    scales = scales_for(weight.abs().amax(dim=1, keepdim=True), 127)
    codes = ((weight / scales).round() + 128).to(torch.uint8)
    num_inputs = weight.shape[1]
    return QuantizedWeight(pack_codes(codes, 8), scales, None, 8, num_inputs, num_inputs)


def round_to_int4(weight: Tensor) -> QuantizedWeight:
    """16 levels are so few that each small group gets its own range: a scale and a zero."""
    num_outputs, num_inputs = weight.shape
    dividing = [size for size in INT4_GROUP_SIZES if num_inputs % size == 0]
    group_size = max(dividing, default=min(INT4_GROUP_SIZES))
    padded = F.pad(weight.float(), (0, -num_inputs % group_size))
    groups = padded.reshape(num_outputs, -1, group_size)
    # The range includes 0, so that the zero is one of the codes.
    least = groups.amin(dim=2, keepdim=True).clamp(max=0)
    greatest = groups.amax(dim=2, keepdim=True).clamp(min=0)
    scales = scales_for(greatest - least, 15)  # [outputs, groups, 1]
    zeros = (-least / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15).to(torch.uint8)
    words = pack_codes(codes.flatten(1)[:, :num_inputs], 4)
    zeros = zeros.squeeze(2).to(torch.uint8)
    return QuantizedWeight(words, scales.squeeze(2), zeros, 4, group_size, num_inputs)


ROUNDINGS = {"fp8": round_to_fp8, "int8": round_to_int8, "int4": round_to_int4}
