"""Whether the Triton kernels can run here."""

import importlib.util
import os
from functools import cache

import torch


@cache
def why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """None if they can; otherwise the reason."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "without a GPU, Triton needs TRITON_INTERPRET=1, set before anything imports it"
    if dtype == torch.bfloat16 and interpreted:
        return "Triton's interpreter computes wrongly in bfloat16"
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        return "bfloat16 kernels need compute capability 8.0"
    try:
        from minillm_kernels.activations import silu_and_mul

        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            silu_and_mul(torch.ones(1, 32, device=device, dtype=dtype))
    except Exception as error:  # such as a card that is too old, or no C compiler
        return f"a trial kernel failed with {type(error).__name__}: {error}"
    return None
