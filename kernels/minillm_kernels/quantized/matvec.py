"""`minillm_kernels.matvec` for quantised weights: norm, product and gate in one launch.

The codes are unpacked in registers, so the only bytes that cross from memory are the packed ones.
With 4 bits there are then just a few instructions' time for each weight, and they all count.
So the norm's factor, which is the same all along a sum, is applied once to the finished sum:

    y = (weights . (x * norm_weight)) / rms(x)
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, cdiv, next_power_of_2
from minillm_kernels.pdl import has_pdl, wait_for_inputs
from minillm_kernels.quantized.edges import load_inputs, store_outputs, vectors_of
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.reading import (
    count_strips,
    load_group,
    load_words,
    strip_shape,
    unpack_plane,
    weight_arguments,
)

BYTES_PER_THREAD = 128  # Of weights, which wait in registers.
MAX_WARPS = 8
RUN = tl.constexpr(8)  # Neighbouring words, or inputs, that one thread loads together.


@triton.jit
def plane_indices(
    PLANE: tl.constexpr, PLANES: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
):
    """The inputs that this plane of the first SIZE words holds, [1, SIZE].

    The hints have words and inputs shared out alike, so that no weight moves to another thread.
    """
    places = tl.arange(0, SIZE)[None, :]
    indices = (places // WIDTH * PLANES + PLANE) * WIDTH + places % WIDTH
    return tl.max_contiguous(tl.multiple_of(indices, [1, RUN]), [1, RUN])


@triton.jit
def quantized_matvec_kernel(
    x_ptr,  # [tokens, INPUTS]
    data_ptr,
    scales_ptr,
    zeros_ptr,
    bias_ptr,  # One number for each weight vector, or None.
    out_ptr,  # [tokens, OUTPUTS]
    norm_weight_ptr,  # [INPUTS], or None for no norm.
    residual_ptr,  # [tokens, INPUTS], or None for no residual add.
    residual_out_ptr,  # [tokens, INPUTS]. It receives x + residual.
    eps,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    GEMMA: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,  # A vector's strips, padded to a power of 2.
    BLOCK_N: tl.constexpr,  # Weight vectors.
    USE_PDL: tl.constexpr,
):
    """Grid: (blocks of outputs * tokens)."""
    BLOCK_OUT: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    STRIP: tl.constexpr = PLANES * WIDTH
    ONE_GROUP: tl.constexpr = GROUP_SIZE >= INPUTS
    ONE_GROUP_A_STRIP: tl.constexpr = ONE_GROUP or GROUP_SIZE % STRIP == 0
    # Tokens go to neighbouring programs, so all but one find the weights in the L2 cache.
    num_tokens = tl.num_programs(0) // tl.cdiv(OUTPUTS, BLOCK_OUT)
    token = tl.program_id(0) % num_tokens
    block = tl.program_id(0) // num_tokens
    vectors = vectors_of(block, OUTPUTS, GATE, BLOCK_N)[:, None]
    places = plane_indices(0, 1, WIDTH, BLOCK_STRIPS * WIDTH)  # Simply 0, 1, 2 and so on.
    strip_starts = (tl.arange(0, BLOCK_STRIPS) * STRIP)[None, :, None]

    # Weights never change, so they can load while the previous kernel is still running.
    # Each word is used once, and so should not push x out of the cache.
    words = load_words(data_ptr, vectors, places, INPUTS, PLANES, WIDTH, EVICTION="evict_first")
    words = words.reshape(BLOCK_N, BLOCK_STRIPS, WIDTH)
    vectors = vectors[:, :, None]
    scales, zeros = load_group(
        scales_ptr, zeros_ptr, vectors, strip_starts, INPUTS, GROUP_SIZE, PLANES
    )
    wait_for_inputs(USE_PDL=USE_PDL)

    squares = tl.zeros([1, BLOCK_STRIPS * WIDTH], tl.float32)
    acc = tl.zeros([BLOCK_N, BLOCK_STRIPS, WIDTH // RUN], tl.float32)
    for plane in tl.static_range(PLANES):
        inputs = plane_indices(plane, PLANES, WIDTH, BLOCK_STRIPS * WIDTH)
        x = load_inputs(x_ptr, residual_ptr, token, inputs, INPUTS).to(tl.float32)
        if norm_weight_ptr is not None:
            squares += x * x
            norm_weight = tl.load(norm_weight_ptr + inputs, mask=inputs < INPUTS, other=0.0)
            norm_weight = norm_weight.to(tl.float32)
            if GEMMA:
                norm_weight = 1 + norm_weight
            x *= norm_weight
        if plane > 0 and not ONE_GROUP_A_STRIP:
            first_inputs = strip_starts + plane * WIDTH
            scales, zeros = load_group(
                scales_ptr, zeros_ptr, vectors, first_inputs, INPUTS, GROUP_SIZE, PLANES
            )
        weights = unpack_plane(words, zeros, plane, PLANES)
        products = weights * x.reshape(1, BLOCK_STRIPS, WIDTH)
        # A run has one scale, and lies in one thread, so it is summed first and scaled once.
        runs = products.reshape(BLOCK_N, BLOCK_STRIPS, WIDTH // RUN, RUN)
        acc += tl.sum(runs, axis=3) * (1.0 if ONE_GROUP else scales)

    y = tl.sum(acc.reshape(1, BLOCK_N, BLOCK_STRIPS * WIDTH // RUN), axis=2)
    if ONE_GROUP:
        y *= scales.reshape(1, BLOCK_N)
    if norm_weight_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    tokens = tl.full([1, 1], token, tl.int32)
    store_outputs(y, bias_ptr, out_ptr, tokens, num_tokens, block, OUTPUTS, GATE)

    if residual_ptr is not None and block == 0:  # One program is enough to store the sum.
        every = tl.arange(0, BLOCK_STRIPS * STRIP)
        summed = load_inputs(x_ptr, residual_ptr, token, every, INPUTS)
        tl.store(residual_out_ptr + token * INPUTS + every, summed, mask=every < INPUTS)


def matvec(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    residual: Tensor | None = None,  # Only with a norm.
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gemma: bool = False,
    gate: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns gate(norm(x + residual) @ weight.T + bias), and x + residual."""
    num_tokens = len(x)
    vectors_per_output = 1 if gate is None else 2
    num_outputs = weight.shape[0] // vectors_per_output
    out = x.new_empty(num_tokens, num_outputs)
    residual_out = None if residual is None else x.new_empty(x.shape)

    # A program's threads together span a weight vector, each with at least 16 bytes of it.
    block_strips = next_power_of_2(count_strips(weight))
    num_planes, width = strip_shape(weight)
    vector_bytes = block_strips * width * weight.data.element_size()
    num_warps = min(max(vector_bytes // (32 * 16), 1), MAX_WARPS)
    program_bytes = num_warps * 32 * BYTES_PER_THREAD
    if weight.group_size < min(num_planes * width, weight.num_inputs):
        program_bytes //= 2  # Small groups need the other registers for their scales.
    block_n = max(program_bytes // vector_bytes, vectors_per_output)
    # With at most 80 registers for a thread, three programs of 8 warps fit on a multiprocessor.
    # Left alone, the assembler takes a few more. Weights with fewer bits or more inputs need more
    # than 80, and would spill to memory.
    max_registers = 80 if weight.bits == 8 and weight.num_inputs <= 4096 else 128
    use_pdl = has_pdl(x.device)
    quantized_matvec_kernel[(num_tokens * cdiv(num_outputs, block_n // vectors_per_output),)](
        x_ptr=x,
        data_ptr=weight.data,
        bias_ptr=bias,
        out_ptr=out,
        norm_weight_ptr=norm_weight,
        residual_ptr=residual,
        residual_out_ptr=residual_out,
        eps=eps,
        OUTPUTS=num_outputs,
        GATE=gate,
        GEMMA=gemma,
        BLOCK_STRIPS=block_strips,
        BLOCK_N=block_n,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        num_warps=num_warps,
        maxnreg=max_registers,
        enable_fp_fusion=FP_FUSION,
        **weight_arguments(weight),
    )
    return out, x if residual_out is None else residual_out
