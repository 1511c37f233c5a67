"""What the host and the GPU do during a few decode steps, on the Qwen3-0.6B shape."""

import statistics
import time
from typing import Any
from unittest.mock import patch

import torch

from minillm import LLM, SamplingParams
from minillm.bench.record import Record
from minillm.bench.shapes import load_shape, random_prompt
from minillm.course.timeline import event, record_timeline

BATCH, PROMPT, STEPS = 16, 128, 6
MODES: dict[str, dict[str, Any]] = {
    "eager": {"enforce_eager": True, "async_scheduling": False},
    "graphs": {"async_scheduling": False},
    "graphs, running ahead": {"async_scheduling": True},
}


def step_ms(llm: LLM) -> float:
    """With no recorder in the way."""
    times = []
    for _ in range(25):
        start = time.perf_counter()
        llm.engine.step()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def device_ms(llm: LLM) -> float:
    """A step's kernels with no gaps between: the GPU is held up until all have been queued."""
    real_launch, pairs = llm.engine.runner.launch, []

    def launch(*args: Any, **kwargs: Any) -> Any:
        torch.cuda._sleep(100_000_000)  # clock cycles: 50 ms or more
        before, launched = event(), real_launch(*args, **kwargs)
        pairs.append((before, event()))
        return launched

    with patch.object(llm.engine.runner, "launch", launch):
        for _ in range(3):
            llm.engine.step()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs)


def measure(record: Record, mode: str, llm: LLM) -> None:
    params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True, detokenize=False)
    for index in range(BATCH):
        llm.engine.add_request(str(index), random_prompt(PROMPT), params)
    for _ in range(5):
        llm.engine.step()
    for interval in record_timeline(llm.engine, STEPS):
        record.add(mode=mode, **interval._asdict())
    times = {"step_ms": step_ms(llm), "device_ms": device_ms(llm)}
    record.add(mode=mode, lane="summary", model="Qwen3-0.6B shape", batch=BATCH, **times)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("benchmarks.timeline needs a GPU")
    record = Record("timeline")
    for mode, options in MODES.items():
        with load_shape("qwen3-0.6b", max_num_seqs=BATCH, max_model_len=512, **options) as llm:
            measure(record, mode, llm)


if __name__ == "__main__":
    main()
