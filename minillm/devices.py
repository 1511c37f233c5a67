"""Which device an engine runs on, and in which dtype."""

import logging
from functools import cache

import torch

from minillm.options import DTYPES
from minillm.validation import refuse

logger = logging.getLogger("minillm")
CPU = torch.device("cpu")


def pick_device(asked: str | torch.device = "auto") -> torch.device:
    name = str(asked)
    if name == "auto":
        return auto_device(current_gpu()) if torch.cuda.is_available() else CPU
    if name == "cpu":
        return CPU
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", asked)
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={name!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(index)) if index else current_gpu()
    if why_unusable(device):
        raise ValueError(f"device={name!r}, but {why_unusable(device)}")
    return device


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@cache  # so that it warns once
def auto_device(gpu: torch.device) -> torch.device:
    if why_unusable(gpu) is None:
        return gpu
    logger.warning(f"Using the CPU: {why_unusable(gpu)}")
    return CPU


@cache
def why_unusable(gpu: torch.device) -> str | None:
    """PyTorch sees a card even if its build has no kernels for it, as for a V100 or a GTX 1080."""
    try:
        torch.ones(1, device=gpu).add_(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise  # a card that is merely full is no reason to run on a CPU
        name = torch.cuda.get_device_name(gpu)
        said = str(error).partition("\n")[0]
        return (
            f"this build of PyTorch cannot run on the {name} ({said}). "
            "pytorch.org has builds for other cards"
        )
    return None


def pick_dtype(
    asked: str | torch.dtype, device: torch.device, overflows_float16: bool = False
) -> torch.dtype:
    if asked != "auto":
        dtype = DTYPES[asked] if isinstance(asked, str) else asked
        if dtype == torch.float16 and overflows_float16:
            raise ValueError("this model's activations overflow float16: use bfloat16 or float32")
        return dtype
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32 if overflows_float16 else torch.float16
