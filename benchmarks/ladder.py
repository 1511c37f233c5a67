"""One workload from the naive loop to the whole engine, with one more switch on at each rung.

A GPU runs the Qwen3-0.6B shape in bfloat16, and a CPU runs SmolLM2-135M-Instruct in float32.
Every rung has the same pool, which holds four whole contexts. The workload is small, so that the
lowest rungs end soon. It gives each idea something to do: a shared opening, uneven outputs, and
penalties. Another workload would share out the gains differently.
"""

import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from minillm import LLM
from minillm.bench.contenders import Minillm
from minillm.bench.record import Record
from minillm.bench.shapes import load_shape
from minillm.bench.workloads import PENALISED, Ask, Workload
from minillm.course.baselines import ReservingPool, StaticScheduler
from minillm.course.setup import SWITCHES
from minillm.engine import BlockPool, Scheduler
from minillm.flags import DEFAULT_MODEL

REQUESTS, SEATS, CONTEXT, SHARED = 24, 12, 1024, 96
MOST_RUNS, ENOUGH_SECONDS = 7, 1.0  # a quick rung is run again, and its median is taken
CPU_CLIMBS = 5  # a shared CPU's speed drifts, so its rungs take turns


class Rung(NamedTuple):
    lesson: int
    name: str
    options: dict[str, Any]  # on top of those of the rungs below
    skipped: str | None = None


def workload() -> Workload:
    rng = random.Random(0)
    outputs = [3, 4, 5, 7, 11, 36] * (REQUESTS // 6)
    rng.shuffle(outputs)
    return Workload([Ask(rng.randint(8, 48), n, PENALISED, SHARED) for n in outputs])


def sampling_kernels() -> dict[str, Any]:
    from minillm_kernels import penalties, sampling

    return {
        "bincount": penalties.bincount,
        "apply_penalties": penalties.apply_penalties,
        "find_cutoffs": sampling.find_cutoffs,
        "sample": sampling.sample,
    }


def rungs(on_gpu: bool) -> list[Rung]:
    naive = {name: value for switches in SWITCHES.values() for name, value in switches.items()}
    naive |= {"max_num_seqs": 1, "max_model_len": CONTEXT}
    naive |= {"num_gpu_blocks_override": 4 * CONTEXT // 16}
    naive |= {"scheduler_cls": StaticScheduler, "block_pool_cls": ReservingPool}
    gpu_only = None if on_gpu else "needs a GPU"
    return [
        Rung(1, "one request at a time", naive),
        Rung(1, "static batches", {"max_num_seqs": SEATS}),
        Rung(2, "paged cache", {"block_pool_cls": BlockPool}),
        Rung(2, "prefix caching", {"enable_prefix_caching": True}),
        Rung(3, "continuous batching", {"scheduler_cls": Scheduler}),
        Rung(4, "gather before matmul", {"gather_before_matmul": True}),
        Rung(5, "speculation", {}, "random prompts say nothing about guessing"),
        Rung(6, "Triton sampling", {"ops": sampling_kernels() if on_gpu else None}, gpu_only),
        Rung(7, "Triton layers", {"ops": None, "kernels": "auto"}, gpu_only),
        Rung(7, "cached outputs", {"cache_outputs": True}),
        Rung(8, "attention backends", {"attention_backend": "auto"}),
        Rung(9, "CUDA graphs", {"enforce_eager": None}, gpu_only),
        Rung(9, "running ahead", {"async_scheduling": True}, gpu_only),
    ]


def measure(llm: LLM, work: Workload) -> tuple[list[float], int]:
    """The seconds of each run, and the steps of one."""
    engine, runs = Minillm(llm), list[float]()
    # One request ends at each step of the warm-up, so that it meets every batch size.
    asks = work.asks[: llm.engine.limits.max_num_seqs + 1]
    engine.seconds(Workload([a._replace(output=n) for n, a in enumerate(asks, 1)]), seed=0)
    before = llm.stats.steps
    while len(runs) < MOST_RUNS and sum(runs) < ENOUGH_SECONDS:
        runs.append(engine.seconds(work, seed=1 + len(runs)))
    return runs, (llm.stats.steps - before) // len(runs)


def climb(load: Callable[..., LLM], ladder: list[Rung]) -> dict[str, tuple[list[float], int]]:
    options, measured = dict[str, Any](), {}
    for rung in ladder:
        if not rung.skipped:
            options |= rung.options
            with load(**options) as llm:
                measured[rung.name] = measure(llm, workload())
    return measured


def report(name: str, model: str, load: Callable[..., LLM], on_gpu: bool) -> None:
    record, ladder, times = Record(name), rungs(on_gpu), list[float]()
    climbs = [climb(load, ladder) for _ in range(1 if on_gpu else CPU_CLIMBS)]
    tokens = workload().output_tokens
    for rung in ladder:
        if rung.skipped:
            record.add(lesson=rung.lesson, rung=rung.name, skipped=rung.skipped)
            continue
        runs = [seconds for each in climbs for seconds in each[rung.name][0]]
        times.append(statistics.median(runs))
        record.add(
            lesson=rung.lesson,
            rung=rung.name,
            model=model,
            requests=REQUESTS,
            output_tokens=tokens,
            seconds=times[-1],
            runs=runs,
            steps=climbs[0][rung.name][1],
            output_tokens_per_s=tokens / times[-1],
            gain=times[-2:][0] / times[-1],
            speed_up=times[0] / times[-1],
        )


def main() -> None:
    if torch.cuda.is_available():
        load = partial(load_shape, "qwen3-0.6b")
        report("ladder_gpu", "Qwen3-0.6B shape", load, on_gpu=True)
    else:
        load = partial(LLM, DEFAULT_MODEL, skip_tokenizer_init=True)
        report("ladder_cpu", "SmolLM2-135M-Instruct", load, on_gpu=False)


if __name__ == "__main__":
    main()
