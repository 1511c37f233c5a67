"""What the kernels fold in around a product: the residual add before, the bias and gate after.

With a gate, the first half of a tile's weight vectors are gate vectors, and the second half are
the matching "up" vectors, as in `minillm_kernels.matmul`.
"""

import triton
import triton.language as tl

from minillm_kernels.activations import apply_gate


@triton.jit
def load_inputs(x_ptr, residual_ptr, token, inputs, INPUTS: tl.constexpr):
    """One token's x, plus its residual if there is one."""
    offsets = token * INPUTS + inputs
    x = tl.load(x_ptr + offsets, mask=inputs < INPUTS, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask=inputs < INPUTS, other=0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def vectors_of(tile_n, OUTPUTS: tl.constexpr, GATE: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's weight vectors, [BLOCK_N]. The last is repeated, so that loads need no mask."""
    BLOCK_OUT: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    places = tl.arange(0, BLOCK_N)
    outputs = tl.minimum(tile_n * BLOCK_OUT + places % BLOCK_OUT, OUTPUTS - 1)
    return places // BLOCK_OUT * OUTPUTS + outputs


@triton.jit
def store_outputs(
    y,  # [BLOCK_M, BLOCK_N], float32
    bias_ptr,
    out_ptr,  # [tokens, OUTPUTS]
    tokens,  # [BLOCK_M, 1]
    num_tokens,
    tile_n,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
):
    BLOCK_M: tl.constexpr = y.shape[0]
    BLOCK_N: tl.constexpr = y.shape[1]
    BLOCK_OUT: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    if bias_ptr is not None:
        y += tl.load(bias_ptr + vectors_of(tile_n, OUTPUTS, GATE, BLOCK_N))[None, :]
    result = y.to(out_ptr.dtype.element_ty)
    if GATE is not None:
        gate, up = result.reshape(BLOCK_M, 2, BLOCK_OUT).permute(0, 2, 1).split()
        result = apply_gate(gate, up, GELU=GATE == "gelu_and_mul")
    outputs = tile_n * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    mask = (tokens < num_tokens) & (outputs < OUTPUTS)
    tl.store(out_ptr + tokens.to(tl.int64) * OUTPUTS + outputs, result, mask=mask)
