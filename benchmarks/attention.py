"""One layer's attention on a GPU, by backend: 16 query heads on 8 KV heads of 128, in bfloat16.

`bytes` and `flop` are the least that the result needs, so every backend has the same.
"""

from functools import partial
from typing import Any

import torch

from benchmarks.gpu_timing import add_ceilings, microseconds, randn
from minillm.bench.record import Record
from minillm.ops.attention import Attention, AttentionSpec, Batch, KVCache
from minillm.ops.kv_cache import FP8

HEADS, KV_HEADS, DIM, BLOCK_SIZE = 16, 8, 128, 16


def make_arguments(seqs: int, length: int, new: int, cache_dtype: torch.dtype) -> tuple[Any, ...]:
    tables = torch.randperm(seqs * length // BLOCK_SIZE, device="cuda").view(seqs, -1)
    cache = KVCache(*randn(2, tables.numel(), KV_HEADS, BLOCK_SIZE, DIM).to(cache_dtype))
    batch = Batch.build([new] * seqs, [length] * seqs, tables, BLOCK_SIZE)
    query, (key, value) = randn(seqs * new, HEADS, DIM), randn(2, seqs * new, KV_HEADS, DIM)
    return query, key, value, cache, batch, AttentionSpec(scale=DIM**-0.5)


def measure(record: Record, phase: str, seqs: int, length: int, backends: list[str]) -> None:
    new = 1 if phase == "decode" else length
    for backend, cache_dtype in [(name, torch.bfloat16) for name in backends] + [("triton", FP8)]:
        arguments = make_arguments(seqs, length, new, cache_dtype)
        time = microseconds(partial(Attention(backend), *arguments))
        moved = 2 * arguments[3].keys.nbytes + 2 * arguments[0].nbytes
        flop = 4 * HEADS * DIM * seqs * new * (2 * length - new + 1) // 2
        record.add(
            op="attention",
            phase=phase,
            backend=backend,
            cache="fp8" if cache_dtype == FP8 else "bfloat16",
            sequences=seqs,
            length=length,
            microseconds=time,
            bytes=moved,
            flop=flop,
            gb_per_s=moved / time / 1e3,
            tflop_per_s=flop / time / 1e6,
        )


def main() -> None:
    record = Record("attention")
    add_ceilings(record)
    for seqs in (1, 4, 16, 64, 256):
        measure(record, "decode", seqs, 2048, ["loop", "padded", "batched", "triton"])
    for seqs, length in ((32, 256), (8, 1024), (2, 4096)):
        measure(record, "prefill", seqs, length, ["loop", "padded", "fused", "triton"])


if __name__ == "__main__":
    main()
