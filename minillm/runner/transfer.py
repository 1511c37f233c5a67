"""Addressing the device, and copies to and from it that never make the host wait."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the thread's current GPU, whichever one the tensors are on."""
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield


def upload(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.int32) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    if device.type == "cpu":
        return tensor
    # PyTorch keeps pinned memory from reuse until the copy that reads it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It holds the values only after the stream has reached it."""
    return tensor.to("cpu", non_blocking=True)
