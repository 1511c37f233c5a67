"""Timing single operations on a GPU, and the card's own ceilings."""

from collections.abc import Callable
from typing import Any

import torch
from triton.testing import do_bench

from minillm.bench.record import Record


def microseconds(run: Callable[[], Any]) -> float:
    """The median, by device events, with the L2 cache flushed before each run."""
    return 1e3 * do_bench(run, warmup=10, rep=50, return_mode="median")


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def add_ceilings(record: Record) -> None:
    source, target, square = randn(2**29), randn(2**29), randn(8192, 8192)
    time = microseconds(lambda: target.copy_(source))
    record.add(op="copy", microseconds=time, gb_per_s=2 * source.nbytes / time / 1e3)
    time = microseconds(lambda: square @ square)
    record.add(op="matmul", microseconds=time, tflop_per_s=2 * 8192**3 / time / 1e6)
