"""A weight-only product in the activations' type, with the gate after it folded in.

A program computes a tile of the transposed output, BLOCK_K inputs at a time:

    acc [BLOCK_N, BLOCK_M] += weights [BLOCK_N, BLOCK_K] @ x [BLOCK_M, BLOCK_K].T

The weights are on the left, because Hopper's tensor cores can take that side from registers, which
is where they are unpacked. Marlin and Machete do the same in CUDA.

With few tokens there are too few tiles to keep the memory busy. So the inputs are split among
programs too (split-K), and a second kernel adds up the parts, always in the same order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.card import card_of
from minillm_kernels.launch import FP_FUSION, cdiv
from minillm_kernels.matmul import MatmulTiles
from minillm_kernels.pdl import has_pdl, wait_for_inputs
from minillm_kernels.quantized.edges import store_outputs, vectors_of
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.reading import (
    IS_INTERPRETED,
    load_group,
    unpack_strips,
    weight_arguments,
)
from minillm_kernels.quantized.tile_loads import load_token_tile, load_word_tile, tile_arguments
from minillm_kernels.quantized.tiles import MAX_SPLITS, choose_splits, weight_only_tiles

MERGE_BLOCK_N = 512


@triton.jit
def wait_for_product(acc):
    """An empty instruction that reads `acc`, so that the product is complete before it.

    Otherwise Triton 3.6 unpacks the next weights into registers that the tensor cores are still
    reading: https://github.com/triton-lang/triton/issues/9433
    """
    if not IS_INTERPRETED:
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_split"])
def quantized_matmul_kernel(
    x_source,  # [tokens, INPUTS]
    data_source,  # [weight vectors, words]
    scales_ptr,
    zeros_ptr,
    bias_ptr,  # One number for each weight vector, or None.
    out_ptr,  # [tokens, OUTPUTS]. With several splits, float32 [splits, tokens, OUTPUTS].
    num_tokens,
    blocks_per_split,  # A block is BLOCK_K inputs.
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,  # So many neighbouring inputs of a block always have the same scale.
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (tile of tokens, tile of weight vectors, split)."""
    ONE_GROUP: tl.constexpr = GROUP_SIZE >= INPUTS
    tile_m = tl.program_id(0)
    tile_n = tl.program_id(1)
    split = tl.program_id(2)
    vectors = vectors_of(tile_n, OUTPUTS, GATE, BLOCK_N)[:, None]
    span_starts = tl.arange(0, BLOCK_K // SPAN)[None, :] * SPAN
    first_block = split * blocks_per_split
    end_block = tl.minimum(first_block + blocks_per_split, tl.cdiv(INPUTS, BLOCK_K))
    # Around a loop that might not run, the assembler makes each product wait for the one before.
    tl.assume(first_block < end_block)
    if ONE_GROUP:
        scale, zero = load_group(scales_ptr, zeros_ptr, vectors, 0, INPUTS, GROUP_SIZE, PLANES)
    wait_for_inputs(USE_PDL=USE_PDL)

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for block in range(first_block, end_block):
        words = load_word_tile(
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
        x = load_token_tile(x_source, tile_m, block, num_tokens, INPUTS, BLOCK_M, BLOCK_K, USE_TMA)
        if ONE_GROUP:
            weights = unpack_strips(words, zero, PLANES, WIDTH, x.dtype)
        else:
            first_inputs = block * BLOCK_K + span_starts
            scales, zeros = load_group(
                scales_ptr, zeros_ptr, vectors, first_inputs, INPUTS, GROUP_SIZE, PLANES
            )
            weights = unpack_strips(words, zeros, PLANES, WIDTH, x.dtype)
            weights *= scales.to(weights.dtype)[:, :, None]
        weights = weights.to(x.dtype).reshape(BLOCK_N, BLOCK_K)
        acc = wait_for_product(tl.dot(weights, x.T, acc, input_precision="ieee"))
    if ONE_GROUP:
        acc *= scale  # A vector's only scale can wait until its sum is complete.

    tokens = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    out_ptr += split * num_tokens * OUTPUTS
    store_outputs(acc.T, bias_ptr, out_ptr, tokens, num_tokens, tile_n, OUTPUTS, GATE)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits_kernel(
    parts_ptr,  # [splits, tokens, weight vectors], float32
    bias_ptr,
    out_ptr,  # [tokens, OUTPUTS]
    num_splits,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (token, tile of weight vectors)."""
    NUM_VECTORS: tl.constexpr = OUTPUTS if GATE is None else 2 * OUTPUTS
    token = tl.program_id(0)
    num_tokens = tl.num_programs(0)
    tile_n = tl.program_id(1)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    vectors = vectors_of(tile_n, OUTPUTS, GATE, BLOCK_N)[None, :]
    wait_for_inputs(USE_PDL=USE_PDL)

    part_ptrs = parts_ptr + (splits * num_tokens + token) * NUM_VECTORS + vectors
    parts = tl.load(part_ptrs, mask=splits < num_splits, other=0.0)
    y = tl.sum(parts, axis=0, keep_dims=True)
    tokens = tl.full([1, 1], token, tl.int32)
    store_outputs(y, bias_ptr, out_ptr, tokens, num_tokens, tile_n, OUTPUTS, GATE)


def matmul(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gate: str | None = None,
    fixed_order: bool = False,  # Whether a token's sum must not depend on the number of tokens.
) -> Tensor:
    """gate(x @ weight.T + bias)."""
    card = card_of(x.device)
    tiles = weight_only_tiles(len(x), weight, card, x.dtype, fixed_order)
    num_splits = 1 if fixed_order else choose_splits(len(x), weight, tiles, card)
    return matmul_in_splits(x, weight, bias, gate, tiles, num_splits)


def matmul_in_splits(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gate: str | None,
    tiles: MatmulTiles,
    most_splits: int,
) -> Tensor:
    num_tokens = len(x)
    num_vectors, num_inputs = weight.shape
    num_outputs = num_vectors if gate is None else num_vectors // 2
    out = x.new_empty(num_tokens, num_outputs)
    num_blocks = cdiv(num_inputs, tiles.block_k)
    blocks_per_split = cdiv(num_blocks, min(most_splits, MAX_SPLITS))
    num_splits = cdiv(num_blocks, blocks_per_split)  # None of them may be empty.

    use_pdl = has_pdl(x.device)
    options = {"USE_PDL": use_pdl, "launch_pdl": use_pdl, "enable_fp_fusion": FP_FUSION}
    # The bias and the gate need the whole sum, so they go to the kernel that comes last.
    last = {"bias_ptr": bias, "out_ptr": out, "OUTPUTS": num_outputs, "GATE": gate}
    first = last
    if num_splits > 1:
        parts = x.new_empty(num_splits, num_tokens, num_vectors, dtype=torch.float32)
        first = {"bias_ptr": None, "out_ptr": parts, "OUTPUTS": num_vectors, "GATE": None}

    has_one_group = weight.group_size >= num_inputs
    grid = (cdiv(num_tokens, tiles.block_m), cdiv(num_vectors, tiles.block_n), num_splits)
    quantized_matmul_kernel[grid](
        num_tokens=num_tokens,
        blocks_per_split=blocks_per_split,
        SPAN=tiles.block_k if has_one_group else math.gcd(weight.group_size, tiles.block_k),
        **tile_arguments(x, weight, gate if num_splits == 1 else None, tiles, card_of(x.device)),
        **weight_arguments(weight),
        **first,
        **options,
    )
    if num_splits > 1:
        merge_splits_kernel[(num_tokens, cdiv(num_vectors, MERGE_BLOCK_N))](
            parts_ptr=parts,
            num_splits=num_splits,
            BLOCK_SPLITS=MAX_SPLITS,
            BLOCK_N=MERGE_BLOCK_N,
            **last,
            **options,
        )
    return out
