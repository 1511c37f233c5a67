"""Random quantised weights of every form, made without minillm's rounding."""

import torch

from minillm.course import DEVICE
from minillm_kernels.quantized.layout import QuantizedWeight, pack_codes

# The bits (None for FP8), a group's size (None for the whole vector), and whether it has zeros.
FORMS = {
    "fp8": (None, None, False),
    "fp8 blocks": (None, 128, False),
    "fp8 g256": (None, 256, False),
    "int8": (8, None, False),
    "int8 g32 zeros": (8, 32, True),
    "int8 g128": (8, 128, False),
    "int4 zeros": (4, None, True),
    "int4 g32": (4, 32, False),
    "int4 g64 zeros": (4, 64, True),
    "int4 g96 zeros": (4, 96, True),
    "int4 g128": (4, 128, False),
    "int4 g256 zeros": (4, 256, True),
}


def random_weight(form, num_outputs, num_inputs, device=DEVICE):
    """The weight, and its numbers in float32. Some scales are negative, as in real files."""
    bits, group_size, has_zeros = FORMS[form]
    group_size = group_size or num_inputs
    group_shape = (num_outputs, -(-num_inputs // group_size))

    def for_each_input(of_groups):
        return of_groups.repeat_interleave(group_size, dim=1)[:, :num_inputs]

    zeros = None
    if bits is None:
        data = (100 * torch.randn(num_outputs, num_inputs)).clamp(-448, 448)
        data = data.to(torch.float8_e4m3fn)
        numbers = data.float()
    else:
        codes = torch.randint(2**bits, (num_outputs, num_inputs), dtype=torch.uint8)
        data = pack_codes(codes, bits)
        numbers = codes.float() - 2 ** (bits - 1)
        if has_zeros:
            zeros = torch.randint(2**bits, group_shape, dtype=torch.uint8)
            numbers = codes.float() - for_each_input(zeros)
            zeros = zeros.to(device)
    signs = torch.randint(2, group_shape) * 2 - 1
    scales = signs * (0.5 + torch.rand(group_shape)) / (2 * numbers.std() * num_inputs**0.5)
    weight = QuantizedWeight(
        data.to(device), scales.to(device), zeros, bits or 8, group_size, num_inputs
    )
    return weight, (numbers * for_each_input(scales)).to(device)
