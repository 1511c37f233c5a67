"""Addressing the device, and copies to and from it that never make the host wait."""

from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def running_on(device: torch.device, stream: torch.cuda.Stream | None = None) -> ExitStack:
    """Triton launches on the thread's current GPU, whichever one the tensors are on."""
    with ExitStack() as contexts:
        contexts.enter_context(torch.inference_mode())
        if device.type == "cuda":
            contexts.enter_context(torch.cuda.device(device))
            contexts.enter_context(torch.cuda.stream(stream))
        return contexts.pop_all()


def upload(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.int32) -> Tensor:
    return pinned(np.asarray(values, dtype=dtype), device).to(device, non_blocking=True)


def upload_into(buffer: Tensor, values: NDArray[np.int32]) -> None:
    buffer.copy_(pinned(values, buffer.device), non_blocking=True)


def pinned(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """A GPU fetches pinned memory while the host moves on. PyTorch reuses it only afterwards."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It holds the values only after the stream has reached it."""
    if tensor.is_cpu:
        return tensor.clone()  # the next step may overwrite it before it is read
    return tensor.to("cpu", non_blocking=True)
