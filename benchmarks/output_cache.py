"""What output caching buys on a GPU: a decode step of 8 requests on the Qwen3-0.6B shape.

Each mode runs in a process of its own, since the caching allocator is chosen at start-up.
"""

import multiprocessing
import os
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minillm import LLM, SamplingParams
from minillm.bench.record import Record, median_seconds
from minillm.bench.shapes import load_shape, random_prompt

STEPS, CALLS = 8, 500


class CountAllocations(TorchDispatchMode):
    """Counts results that are no view of an argument. It works with either allocator."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cuda:
            given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, torch.Tensor)]
            self.count += all(
                x.untyped_storage().data_ptr() != result.untyped_storage().data_ptr() for x in given
            )
        return result


def decode(llm: LLM) -> None:
    for _ in range(STEPS):
        llm.engine.step()


@torch.inference_mode()
def normalise(llm: LLM, x: torch.Tensor) -> None:
    step = llm.engine.runner.step
    for _ in range(CALLS):
        step.model.final_norm(step.ops, x)
    torch.cuda.synchronize()


def measure(mode: str) -> list[dict[str, Any]]:
    options: dict[str, Any] = {"max_num_seqs": 8, "max_model_len": 512, "async_scheduling": False}
    options["enforce_eager"] = mode != "graphs"
    engines = {
        name: load_shape("qwen3-0.6b", cache_outputs=name == "on", **options)
        for name in ("off", "on")
    }
    for llm in engines.values():
        for index in range(8):
            llm.engine.add_request(str(index), random_prompt(128), SamplingParams(max_tokens=None))
        decode(llm)
    steps = median_seconds({name: partial(decode, llm) for name, llm in engines.items()}, 7)
    x = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)
    calls = median_seconds({name: partial(normalise, llm, x) for name, llm in engines.items()}, 7)
    rows = []
    for name, llm in engines.items():
        with CountAllocations() as counter:
            llm.engine.step()
        row = {"mode": mode, "cache_outputs": name == "on", "allocations_per_step": counter.count}
        row["ms_per_step"] = 1e3 * steps[name] / STEPS
        if mode != "graphs":
            row["microseconds_per_norm"] = 1e6 * calls[name] / CALLS
        rows.append(row)
    return rows


def main() -> None:
    processes = {}
    for mode in ("eager", "graphs", "no caching allocator"):  # they start together, and take turns
        if mode == "no caching allocator":
            os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        processes[mode] = multiprocessing.get_context("spawn").Pool(1)
    record = Record("output_cache")
    for mode, process in processes.items():
        with process:
            for row in process.apply(measure, [mode]):
                record.add(**row)


if __name__ == "__main__":
    main()
