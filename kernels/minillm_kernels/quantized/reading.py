"""Reading a quantised weight inside a kernel. layout.py explains strips and planes.

FP8 needs no unpacking, so the kernels treat it as strips of FP8_BLOCK numbers with a single plane.
"""

from typing import Any

import triton
import triton.language as tl

from minillm_kernels.launch import cdiv
from minillm_kernels.quantized.layout import FP8_BLOCK, STRIP_WORDS, WORD_BITS, QuantizedWeight

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def strip_shape(weight: QuantizedWeight) -> tuple[int, int]:
    """Its planes, and the inputs of each."""
    if weight.is_fp8:
        return 1, FP8_BLOCK
    return WORD_BITS // weight.bits, STRIP_WORDS


def count_strips(weight: QuantizedWeight) -> int:
    num_planes, width = strip_shape(weight)
    return cdiv(weight.num_inputs, num_planes * width)


def weight_arguments(weight: QuantizedWeight) -> dict[str, Any]:
    """The keywords with which every kernel here takes all of a weight but its data."""
    tensors = (weight.data, weight.scales, weight.zeros)
    # A copy made here would be the previous kernel, which matvec.py does not wait for.
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("a quantised weight's tensors must be contiguous")
    num_planes, width = strip_shape(weight)
    if weight.group_size < weight.num_inputs and weight.group_size % width != 0:
        raise ValueError(f"groups must be multiples of {width} inputs, not {weight.group_size}")
    return {
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "INPUTS": weight.num_inputs,
        "GROUP_SIZE": weight.group_size,
        "PLANES": num_planes,
        "WIDTH": width,
    }


@triton.jit
def load_words(
    data_ptr,
    vectors,
    places,
    INPUTS: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = None,  # How soon the cache may drop them.
):
    """The words at these places of these vectors, which must all exist. The two broadcast."""
    NUM_STRIPS: tl.constexpr = (INPUTS + PLANES * WIDTH - 1) // (PLANES * WIDTH)
    NUM_WORDS: tl.constexpr = INPUTS if PLANES == 1 else NUM_STRIPS * WIDTH
    pointers = data_ptr + vectors.to(tl.int64) * NUM_WORDS + places
    return tl.load(pointers, mask=places < NUM_WORDS, other=0.0, eviction_policy=EVICTION)


@triton.jit
def load_group(
    scales_ptr,
    zeros_ptr,
    vectors,
    first_inputs,  # Of the planes.
    INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
):
    """The scales and zeros of these planes, in float32. Padding gets those of the last group."""
    NUM_GROUPS: tl.constexpr = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    offsets = vectors * NUM_GROUPS
    if NUM_GROUPS > 1:
        offsets += tl.minimum(first_inputs // GROUP_SIZE, NUM_GROUPS - 1)
    scales = tl.load(scales_ptr + offsets)
    if zeros_ptr is None:
        zeros = tl.full(scales.shape, 2 ** (16 // PLANES - 1), tl.float32)
    else:
        zeros = tl.load(zeros_ptr + offsets).to(tl.float32)
    return scales, zeros


@triton.jit
def pick_bits(words, SHIFT: tl.constexpr, MASK: tl.constexpr, OTHER_BITS: tl.constexpr):
    """(words >> SHIFT) & MASK | OTHER_BITS, for 16 or 32 bits.

    The GPU does the AND and the OR in one instruction, for two 16-bit words at once. The compiler
    finds neither saving, so we name the instruction: `lop3`, with 0xEA for its truth table.
    """
    if IS_INTERPRETED:
        picked = (words >> SHIFT) & MASK | OTHER_BITS
    else:
        PER_REGISTER: tl.constexpr = 32 // words.dtype.primitive_bitwidth
        TWICE: tl.constexpr = 0x1_0001 if PER_REGISTER == 2 else 1
        picked = tl.inline_asm_elementwise(
            lop3_text(SHIFT, MASK * TWICE, OTHER_BITS * TWICE),
            constraints="=r,r",
            args=[words],
            dtype=words.dtype,
            is_pure=True,
            pack=PER_REGISTER,
        )
    return picked


@triton.constexpr_function
def lop3_text(shift: int, mask: int, other_bits: int) -> str:
    return f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, {mask}, {other_bits}, 0xEA;"


@triton.jit
def unpack_plane(words, zeros, PLANE: tl.constexpr, PLANES: tl.constexpr):
    """One plane's codes minus their zeros, in float32.

    A GPU converts integers to floats several times slower than it adds. So we build the float
    ourselves: the bits of 2 ** 23, with a code in the lowest of them, are the float 2 ** 23 + code.
    A code that lies higher in its word stays where it is, under a smaller power of 2.
    """
    if PLANES == 1:
        numbers = words.to(tl.float32)
    else:
        BITS: tl.constexpr = 16 // PLANES
        EXPONENT: tl.constexpr = 23 - PLANE * BITS
        MASK: tl.constexpr = (2**BITS - 1) << (PLANE * BITS)
        float_bits = pick_bits(words.to(tl.int32), 0, MASK, (127 + EXPONENT) << 23)
        numbers = float_bits.to(tl.float32, bitcast=True) - (2.0**EXPONENT + zeros)
    return numbers


@triton.jit
def biased_plane(words, PLANE: tl.constexpr, PLANES: tl.constexpr, DTYPE: tl.constexpr):
    """One plane's codes plus 2 ** DTYPE.fp_mantissa_width, built as in `unpack_plane`."""
    BITS: tl.constexpr = 16 // PLANES
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS_BITS: tl.constexpr = (DTYPE.exponent_bias + MANTISSA) << MANTISSA
    if DTYPE.primitive_bitwidth == 32:
        words = words.to(tl.int32)
    return pick_bits(words, PLANE * BITS, 2**BITS - 1, BIAS_BITS).to(DTYPE, bitcast=True)


@triton.jit
def unpack_strips(
    words,  # [vectors, whole strips of words]
    zeros,  # [vectors, spans]. The spans are equal parts of the strips' inputs.
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,  # The activations'.
):
    """The codes minus their zeros, in the order of the inputs: [vectors, spans, a span's inputs].

    Four bits come out in DTYPE, so that two may share each register and each instruction, and their
    scales are rounded to it. Eight come out in float32: their scales may be too small for float16.
    """
    NUM_VECTORS: tl.constexpr = words.shape[0]
    NUM_SPANS: tl.constexpr = zeros.shape[1]
    SPAN: tl.constexpr = words.shape[1] * PLANES // NUM_SPANS
    FLOAT: tl.constexpr = DTYPE if PLANES == 4 else tl.float32
    if PLANES == 1:
        numbers = words.to(FLOAT).reshape(NUM_VECTORS, NUM_SPANS, SPAN)
    else:
        # `join` adds a last axis of 2. All this only renames registers, and moves no number.
        even = biased_plane(words, 0, PLANES, FLOAT)
        odd = biased_plane(words, 1, PLANES, FLOAT)
        if PLANES == 4:
            even = tl.join(even, biased_plane(words, 2, PLANES, FLOAT))
            odd = tl.join(odd, biased_plane(words, 3, PLANES, FLOAT))
        strips = tl.join(even, odd).reshape(NUM_VECTORS, words.shape[1] // WIDTH, WIDTH, PLANES)
        biased = strips.permute(0, 1, 3, 2).reshape(NUM_VECTORS, NUM_SPANS, SPAN)
        numbers = biased - (2**FLOAT.fp_mantissa_width + zeros).to(FLOAT)[:, :, None]
    return numbers
