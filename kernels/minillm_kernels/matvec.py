"""Products for one or two rows, with the norm before them and the gate after them folded in.

With so few rows a product only streams its weights, and needs no tensor cores. Every program
repeats the norm, which is cheaper than a kernel of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels import matmul
from minillm_kernels.activations import open_gate
from minillm_kernels.norms import scale_by_weight
from minillm_kernels.overlap import overlap_options, wait_for_inputs

MAX_INPUTS = 16_384
MOST_WEIGHTS_FOR_TWO_ROWS = 2**23  # beyond this, reading them twice costs more than a launch saves


@triton.jit
def dot_rows(weights, x, bias_ptr, outputs, live):
    y = tl.sum(weights.to(tl.float32) * x.to(tl.float32), axis=1)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + outputs, mask=live, other=0.0).to(tl.float32)
    return y.to(weights.dtype)


@triton.jit
def matvec_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, norm_ptr, residual_ptr, total_ptr, eps,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATE: tl.constexpr, GEMMA: tl.constexpr,
    BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds BLOCK_OUT whole rows of the weights. Its neighbour serves the other row of x,
    and so finds the same weights in the L2 cache."""
    num_rows = tl.num_programs(0) // tl.cdiv(OUTPUTS, BLOCK_OUT)
    row, block = tl.program_id(0) % num_rows, tl.program_id(0) // num_rows
    outputs, inputs = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT), tl.arange(0, BLOCK_IN)[None, :]
    is_output, is_input = outputs < OUTPUTS, inputs < INPUTS
    live = is_output[:, None] & is_input
    weight_ptrs = weight_ptr + outputs[:, None].to(tl.int64) * INPUTS + inputs
    weights = tl.load(weight_ptrs, mask=live, other=0.0)
    if GATE is not None:
        up_weights = tl.load(weight_ptrs + OUTPUTS * INPUTS, mask=live, other=0.0)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + inputs, mask=is_input, other=0.0)
    wait_for_inputs(OVERLAP)  # the weights arrive while the kernel before is still running

    x = tl.load(x_ptr + row * INPUTS + inputs, mask=is_input, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * INPUTS + inputs, mask=is_input, other=0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
        if block == 0:
            tl.store(total_ptr + row * INPUTS + inputs, x, mask=is_input)
    if norm_ptr is not None:
        wide = x.to(tl.float32)
        x = scale_by_weight(wide * tl.rsqrt(tl.sum(wide * wide) / INPUTS + eps), norm, GEMMA)
    y = dot_rows(weights, x, bias_ptr, outputs, is_output)
    if GATE is not None:
        up = dot_rows(up_weights, x, bias_ptr, OUTPUTS + outputs, is_output)
        y = open_gate(y, up, GATE == "gelu_and_mul")
    tl.store(out_ptr + row * OUTPUTS + outputs, y, mask=is_output)


def suits(x: Tensor, weight: Tensor) -> bool:
    most_rows = 2 if weight.numel() <= MOST_WEIGHTS_FOR_TWO_ROWS else 1
    return x.shape[0] <= most_rows and x.shape[1] <= MAX_INPUTS


def tile(block_in: int, gated: bool) -> tuple[int, int]:
    """Outputs per program, and warps: 64 weights for each thread."""
    weights, warps = (4096, 2) if block_in <= 2048 else (16_384, 8)
    return max(1, weights // block_in // (1 + gated)), warps


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    gate: str | None,
    *,
    gemma: bool = False,
) -> tuple[Tensor, Tensor]:
    """For an x and a weight that it `suits`."""
    (num_rows, inputs), outputs = x.shape, weight.shape[0] // (2 if gate else 1)
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    out, total = x.new_empty(num_rows, outputs), None if residual is None else x.new_empty(x.shape)
    block_in = triton.next_power_of_2(inputs)
    block_out, warps = tile(block_in, gate is not None)
    matvec_kernel[(num_rows * triton.cdiv(outputs, block_out),)](
        x, weight.contiguous(), bias, out, norm_weight, residual, total, eps,
        inputs, outputs, gate, gemma, block_in, block_out,
        num_warps=warps, **overlap_options(x),
    )  # fmt: skip
    return out, x if total is None else total


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With more rows, tensor cores are faster."""
    if not suits(x, weight):
        return matmul.linear(x, weight, bias)
    return norm_linear(x, None, None, 0.0, weight, bias, None)[0]
