"""FP8 tokens times FP8 weights, on tensor cores that do twice as much a second as in 16 bits.

A scale is the same all along a sum, so it comes out of the sum:

    y[token, output] = (x[token] . weights[output]) * x_scales[token] * scales[output]

A weight with a scale for each group of inputs has one such sum for each group. Hopper's tensor
cores add FP8 products in fewer than 32 bits, which costs less accuracy than rounding the tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.card import card_of
from minillm_kernels.launch import FP_FUSION, cdiv
from minillm_kernels.matmul import GROUP_M, MatmulTiles
from minillm_kernels.pdl import has_pdl, wait_for_inputs
from minillm_kernels.quantized.edges import store_outputs, vectors_of
from minillm_kernels.quantized.fp8_tokens import Fp8Tokens
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.reading import weight_arguments
from minillm_kernels.quantized.tile_loads import load_token_tile, load_word_tile, tile_arguments
from minillm_kernels.quantized.tiles import fp8_tiles


@triton.jit(do_not_specialize=["num_tokens"])
def fp8_matmul_kernel(
    x_source,  # [tokens, INPUTS]
    data_source,  # [weight vectors, INPUTS]
    x_scales_ptr,  # [tokens]
    scales_ptr,  # [weight vectors, groups]
    zeros_ptr,  # None, since FP8 has no zeros.
    bias_ptr,  # One number for each weight vector, or None.
    out_ptr,  # [tokens, OUTPUTS]
    num_tokens,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (at most one program for each multiprocessor), as in `minillm_kernels.matmul`."""
    BLOCK_OUT: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    NUM_GROUPS: tl.constexpr = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    tiles_m = tl.cdiv(num_tokens, BLOCK_M)
    tiles_n = tl.cdiv(OUTPUTS, BLOCK_OUT)
    wait_for_inputs(USE_PDL=USE_PDL)

    num_tiles = tiles_m * tiles_n
    # `flatten` loads for the next tile during this one's end. Groups leave no registers for that.
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=NUM_GROUPS == 1):
        tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, GROUP_M)
        scale_ptrs = scales_ptr + vectors_of(tile_n, OUTPUTS, GATE, BLOCK_N) * NUM_GROUPS
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for block in range(tl.cdiv(INPUTS, BLOCK_K)):
            x = load_token_tile(
                x_source, tile_m, block, num_tokens, INPUTS, BLOCK_M, BLOCK_K, USE_TMA
            )
            weights = load_word_tile(
                data_source,
                tile_n,
                block,
                INPUTS,
                OUTPUTS,
                PLANES,
                WIDTH,
                GATE,
                BLOCK_N,
                BLOCK_K,
                USE_TMA,
            )
            if NUM_GROUPS == 1:
                acc = tl.dot(x, weights.T, acc)
            else:
                scales = tl.load(scale_ptrs + block * BLOCK_K // GROUP_SIZE)
                acc += tl.dot(x, weights.T) * scales[None, :]
        if NUM_GROUPS == 1:
            acc *= tl.load(scale_ptrs)[None, :]

        tokens = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        acc *= tl.load(x_scales_ptr + tokens, mask=tokens < num_tokens, other=0.0)
        store_outputs(acc, bias_ptr, out_ptr, tokens, num_tokens, tile_n, OUTPUTS, GATE)


def fp8_matmul(
    x: Fp8Tokens,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gate: str | None = None,
    tiles: MatmulTiles | None = None,
) -> Tensor:
    """gate(x @ weight.T + bias)."""
    num_tokens = len(x.scales)
    card = card_of(x.values.device)
    tiles = tiles or fp8_tiles(num_tokens, weight, card)
    vectors_per_output = 1 if gate is None else 2
    num_outputs = weight.shape[0] // vectors_per_output
    out = x.values.new_empty(num_tokens, num_outputs, dtype=x.dtype)

    block_out = tiles.block_n // vectors_per_output
    num_tiles = cdiv(num_tokens, tiles.block_m) * cdiv(num_outputs, block_out)
    use_pdl = has_pdl(out.device)
    fp8_matmul_kernel[(min(num_tiles, card.multiprocessors),)](
        x_scales_ptr=x.scales,
        bias_ptr=bias,
        out_ptr=out,
        num_tokens=num_tokens,
        OUTPUTS=num_outputs,
        GATE=gate,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        enable_fp_fusion=FP_FUSION,
        **weight_arguments(weight),
        **tile_arguments(x.values, weight, gate, tiles, card),
    )
    return out
