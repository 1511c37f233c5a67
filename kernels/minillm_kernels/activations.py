"""Gated activations: SiLU-and-multiply and GELU-and-multiply, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION, as_matrix, cdiv
from minillm_kernels.shapes import check_gate

BLOCK_N = 1024  # One program computes this many outputs.


@triton.jit
def apply_gate(gate, up, GELU: tl.constexpr):
    """activation(gate) * up. Both activations are the gate times a sigmoid."""
    gate = gate.to(tl.float32)
    sigmoid_input = gate
    if GELU:
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), so the factor is 2 * sqrt(2 / pi).
        sigmoid_input = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    activated = gate * tl.sigmoid(sigmoid_input)
    activated = activated.to(up.dtype).to(tl.float32)  # PyTorch rounds here too.
    return (activated * up.to(tl.float32)).to(up.dtype)


@triton.jit
def gate_kernel(
    x_ptr,  # [tokens, 2 * OUTPUTS]: the gate half, then the "up" half.
    out_ptr,  # [tokens, OUTPUTS]
    x_stride,
    OUTPUTS: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid: (token, block of outputs)."""
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = outputs < OUTPUTS
    gate = tl.load(x_ptr + token * x_stride + outputs, mask=mask, other=0.0)
    up = tl.load(x_ptr + token * x_stride + OUTPUTS + outputs, mask=mask, other=0.0)
    out_ptrs = out_ptr + token * OUTPUTS + outputs
    tl.store(out_ptrs, apply_gate(gate, up, GELU=GELU), mask=mask)


def launch_gate(x: Tensor, out: Tensor | None, *, gelu: bool) -> Tensor:
    out_shape = check_gate(x, out)
    if out is None:
        out = x.new_empty(out_shape)
    x = as_matrix(x)
    num_outputs = out_shape[-1]
    gate_kernel[(x.shape[0], cdiv(num_outputs, BLOCK_N))](
        x_ptr=x,
        out_ptr=out,
        x_stride=x.stride(0),
        OUTPUTS=num_outputs,
        GELU=gelu,
        BLOCK_N=BLOCK_N,
        enable_fp_fusion=FP_FUSION,
    )
    return out


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return launch_gate(x, out, gelu=False)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return launch_gate(x, out, gelu=True)
