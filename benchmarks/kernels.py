"""The penalty, sampling and RMSNorm kernels on a GPU, beside their alternatives.

`bytes` is the least that the operation has to move, so every contender has the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.gpu_timing import add_ceilings, microseconds, randn
from minillm.bench.record import Record
from minillm.ops.table import TORCH_OPS
from minillm.ops.triton_table import triton_ops

VOCAB, PROMPT, OUTPUT = 151_936, 128, 256
TWINS = {"triton": triton_ops(products=False, cache_write=True), "torch": TORCH_OPS}


def add(record: Record, contenders: dict[str, Callable[[], Any]], moved: int, **row: Any) -> None:
    for name, run in contenders.items():
        time = microseconds(run)
        record.add(**row, impl=name, microseconds=time, bytes=moved, gb_per_s=moved / time / 1e3)


def sampler(record: Record, num_rows: int) -> None:
    def each(*values: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.tensor([values] * num_rows, device="cuda", dtype=dtype).squeeze(1)

    def twins(name: str, *arguments: torch.Tensor) -> dict[str, Callable[[], Any]]:
        return {impl: partial(getattr(ops, name), *arguments) for impl, ops in TWINS.items()}

    rows = torch.arange(num_rows, device="cuda", dtype=torch.int32)
    tokens = torch.randint(VOCAB, (num_rows, PROMPT + OUTPUT), device="cuda", dtype=torch.int32)
    lengths = each(PROMPT + OUTPUT, dtype=torch.int32)
    mask, counts = rows.new_empty(num_rows, VOCAB // 32), rows.new_empty(num_rows, VOCAB)
    TWINS["triton"].bincount(rows, tokens, lengths - OUTPUT, lengths, mask, counts)
    scores, shape = randn(num_rows, VOCAB, dtype=torch.float32), {"rows": num_rows, "width": VOCAB}

    state = scores.clone(), rows, lengths - 1, each(1.1, 0.3, 0.3), mask, counts, tokens, lengths
    moved = (
        scores.nbytes + counts.nbytes + mask.nbytes + tokens.nbytes
    )  # only seen tokens are written
    add(record, twins("apply_penalties", *state), moved, op="penalties", **shape)
    filters = twins("find_cutoffs", scores, rows, each(0.8), each(0, 50, 0.9))
    add(record, filters, scores.nbytes, op="top_k_top_p", **shape)
    state = scores, each(-torch.inf), rows, lengths, each(0.8), rows.long()  # type: ignore[assignment]
    add(record, twins("sample", *state), scores.nbytes, op="sample", **shape)


def add_then_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> Any:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def norms(record: Record, num_rows: int, width: int) -> None:
    x, residual, weight = randn(num_rows, width), randn(num_rows, width), randn(width)
    for name, inputs, builtin in (
        ("rms_norm", [x], partial(F.rms_norm, x, weight.shape, weight, 1e-6)),
        ("add_rms_norm", [x, residual], partial(add_then_norm, x, residual, weight, 1e-6)),
    ):
        functions = {impl: getattr(ops, name) for impl, ops in TWINS.items()}
        functions["torch.compile"] = torch.compile(getattr(TORCH_OPS, name), dynamic=False)
        contenders: dict[str, Callable[[], Any]] = {
            impl: partial(function, *inputs, weight, 1e-6) for impl, function in functions.items()
        }
        contenders["F.rms_norm"] = builtin
        add(record, contenders, 2 * len(inputs) * x.nbytes, op=name, rows=num_rows, width=width)


def main() -> None:
    record = Record("kernels")
    add_ceilings(record)
    for num_rows in (1, 4, 16, 64, 256):
        sampler(record, num_rows)
    for num_rows in (16, 256, 4096, 65_536):
        norms(record, num_rows, 4096)


if __name__ == "__main__":
    main()
