"""Whether the Triton kernels can run here. The sure way to know is to run some."""

import importlib.util
import os
from collections.abc import Callable
from functools import cache, partial

import torch


@cache
def why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """None if they can; otherwise the reason."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "without a GPU, Triton needs TRITON_INTERPRET=1, set before anything imports it"
    if device.type == "cuda" and torch.version.hip:
        return "the kernels are written for NVIDIA's GPUs, and this PyTorch is a ROCm build"
    if dtype == torch.bfloat16 and interpreted:
        return "Triton's interpreter computes wrongly in bfloat16"
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        return "bfloat16 kernels need compute capability 8.0"
    return why_it_fails(partial(try_kernels, device, dtype), device)


def try_kernels(device: torch.device, dtype: torch.dtype) -> None:
    from minillm_kernels.activations import silu_and_mul
    from minillm_kernels.linear import linear

    x = torch.ones(16, 32, device=device, dtype=dtype)
    silu_and_mul(x)
    if device.type == "cuda":  # the products use what is newest in a card and in Triton
        linear(x[:1], x, None)
        linear(x, x, None)


def why_it_fails(trial: Callable[[], None], device: torch.device) -> str | None:
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            trial()
    except Exception as error:  # such as a card that is too old, or no C compiler
        return f"a trial kernel failed with {type(error).__name__}: {error}"
    return None
