"""SiLU-and-multiply and GELU-and-multiply."""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.launch import FP_FUSION
from minillm_kernels.norms import as_rows
from minillm_kernels.shapes import check_gate

BLOCK = 1024


@triton.jit
def apply_gate(gate, up, GELU: tl.constexpr):
    gate = gate.to(tl.float32)
    slope = gate
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi)
        slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    opened = (gate * tl.sigmoid(slope)).to(up.dtype).to(tl.float32)  # PyTorch rounds here too
    return (opened * up.to(tl.float32)).to(up.dtype)


@triton.jit
def gate_kernel(
    x_ptr, out_ptr, x_stride, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    gate = tl.load(x_ptr + row * x_stride + columns, mask=live, other=0.0)
    up = tl.load(x_ptr + row * x_stride + WIDTH + columns, mask=live, other=0.0)
    tl.store(out_ptr + row * WIDTH + columns, apply_gate(gate, up, GELU), mask=live)


def launch(x: Tensor, out: Tensor | None, gelu: bool) -> Tensor:
    shape = check_gate(x, out)
    out = x.new_empty(shape) if out is None else out
    x, width = as_rows(x), shape[-1]
    gate_kernel[(x.shape[0], -(-width // BLOCK))](
        x, out, x.stride(0), width, gelu, BLOCK, enable_fp_fusion=FP_FUSION
    )
    return out


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return launch(x, out, gelu=False)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return launch(x, out, gelu=True)
