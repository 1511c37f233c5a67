"""Timing a call honestly, on a CPU or a GPU."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from minillm.course.setup import HAS_GPU, model_name


def now() -> float:
    """The clock, once the GPU has finished: a call to it returns when the work is only queued."""
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 3) -> float:
    """The best of a few calls, after one to warm up. Other programs can only ever add time."""
    function(*arguments)
    times = []
    for _ in range(repeats):
        start = now()
        function(*arguments)
        times.append(now() - start)
    return min(times)


def this_machine() -> str:
    """For the footnote of a figure of times."""
    if HAS_GPU:
        return torch.cuda.get_device_name()
    threads = torch.get_num_threads()
    return f"a CPU with {threads} thread{'s' * (threads > 1)}"


def model_label() -> str:
    name = Path(model_name()).name
    return "The tiny random model" if name.startswith("tiny-") else name


def measured_here() -> str:
    return f"{model_label()} in float32, measured on {this_machine()}."
