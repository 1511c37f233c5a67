"""Products on Hopper's tensor cores, with the gate after them folded in.

This multiplies no faster than cuBLAS. The gain is around the product: the gate's input, a layer's
widest tensor, is never written, and a short product starts while the kernel before it ends.
Tiles move by tensor descriptor, so the hardware works out their addresses and clips their edges.
"""

from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minillm_kernels.activations import open_gate
from minillm_kernels.card import card_of
from minillm_kernels.overlap import overlap_options, wait_for_inputs


class Tiles(NamedTuple):
    rows: int
    columns: int  # rows of the weight: under a gate, half for the gate and half for what it opens
    inputs: int
    warps: int
    stages: int


SHORT, TALL = Tiles(16, 64, 256, 4, 5), Tiles(128, 256, 64, 8, 3)
MOST_X_FOR_SHORT = 2**17  # numbers; every program reads them all
FEWEST_ROWS_FOR_TALL = 1024  # an engine's start has such a step, which compiles the kernel
BAND = tl.constexpr(16)  # tiles of rows that are in use at once, and so stay in the L2 cache


@triton.jit(do_not_specialize=["num_rows"])
def matmul_kernel(
    x_tiles, weight_tiles, out_tiles, bias_ptr, num_rows, inputs, outputs,
    GATE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program goes from tile to tile of the output, loading for one while it finishes another."""
    ROWS: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_IN: tl.constexpr = x_tiles.block_shape[1]
    BLOCK_OUT: tl.constexpr = out_tiles.block_shape[1]
    COLUMNS: tl.constexpr = weight_tiles.block_shape[0] * BLOCK_OUT
    FLIPPED: tl.constexpr = ROWS < 64  # Hopper's fast instruction needs 64 rows on its left
    down, across = tl.cdiv(num_rows, ROWS), tl.cdiv(outputs, BLOCK_OUT)
    wait_for_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
        row, column = row * ROWS, column * BLOCK_OUT
        total = tl.zeros([COLUMNS, ROWS] if FLIPPED else [ROWS, COLUMNS], tl.float32)
        for step in range(tl.cdiv(inputs, BLOCK_IN)):
            weights = weight_tiles.load([0, column, step * BLOCK_IN]).reshape(COLUMNS, BLOCK_IN)
            x = x_tiles.load([row, step * BLOCK_IN])
            total = tl.dot(weights, x.T, total) if FLIPPED else tl.dot(x, weights.T, total)
        y = total.T if FLIPPED else total
        if bias_ptr is not None:
            each = tl.arange(0, COLUMNS)
            part, own = each // BLOCK_OUT, column + each % BLOCK_OUT
            y += tl.load(bias_ptr + part * outputs + own, mask=own < outputs, other=0.0)[None, :]
        result = y.to(out_tiles.dtype)
        if GATE is not None:
            gate, up = result.reshape(ROWS, 2, BLOCK_OUT).permute(0, 2, 1).split()
            result = open_gate(gate, up, GATE == "gelu_and_mul")
        out_tiles.store([row, column], result)


def choose_tiles(x: Tensor, weight: Tensor, gate: str | None) -> Tiles | None:
    """None where the kernel cannot run, or would not beat cuBLAS and a separate gate."""
    card = card_of(x.device)
    if card.capability[0] != 9 or x.element_size() != 2 or x.ndim != 2 or x.numel() == 0:
        return None
    # Only one short program fits on a multiprocessor, so a second wave would mostly idle.
    one_wave = weight.shape[0] <= SHORT.columns * card.multiprocessors
    if x.shape[0] <= SHORT.rows and x.numel() <= MOST_X_FOR_SHORT and one_wave:
        tiles = SHORT
    elif x.shape[0] >= FEWEST_ROWS_FOR_TALL and gate is not None:
        tiles = TALL
    else:
        return None
    # A descriptor needs each row to begin on a 16-byte line, which holds 8 numbers.
    outputs = weight.shape[0] // (2 if gate else 1)
    aligned = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight))
    return tiles if aligned and x.shape[1] % 8 == outputs % 8 == 0 else None


def matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: str | None, tiles: Tiles
) -> Tensor:
    """gate(x @ weight.T + bias), for what `choose_tiles` has accepted."""
    parts = 2 if gate else 1
    (num_rows, inputs), outputs = x.shape, weight.shape[0] // parts
    out, block_out = x.new_empty(num_rows, outputs), tiles.columns // parts
    count = triton.cdiv(num_rows, tiles.rows) * triton.cdiv(outputs, block_out)
    describe = TensorDescriptor.from_tensor
    matmul_kernel[(min(count, card_of(x.device).multiprocessors),)](
        describe(x, [tiles.rows, tiles.inputs]),
        describe(weight.view(parts, outputs, inputs), [parts, block_out, tiles.inputs]),
        describe(out, [tiles.rows, block_out]),
        bias, num_rows, inputs, outputs, gate,
        num_warps=tiles.warps, num_stages=tiles.stages, **overlap_options(x),
    )  # fmt: skip
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tiles = choose_tiles(x, weight, None)
    return matmul(x, weight, bias, None, tiles) if tiles else F.linear(x, weight, bias)
