"""The course's engine beside minillm, on the same requests.

A GPU runs the Qwen3-0.6B shape in bfloat16, with the course's own kernels and graphs. A CPU runs
SmolLM2-135M-Instruct in float32, as the engine stands before the lessons on kernels.
"""

import statistics
import tempfile

import torch

from minillm import LLM
from minillm.bench.contenders import Contender, Minillm
from minillm.bench.record import Record
from minillm.bench.shapes import load_shape, write_shape
from minillm.bench.workloads import WORKLOADS
from minillm.course.given import load_weights
from minillm.course.stages import Sizes, Stage, StageContender
from minillm.flags import DEFAULT_MODEL

GPU_SIZES = Sizes(num_blocks=17_000, max_num_seqs=256, max_num_batched_tokens=8192)
CPU_SIZES = Sizes(num_blocks=512, max_num_seqs=64)


def compare(model: str, contenders: dict[str, Contender], names: list[str], repeats: int) -> None:
    record = Record("my_engine_gpu" if torch.cuda.is_available() else "my_engine_cpu")
    for index, name in enumerate(names):
        work = WORKLOADS[name]
        runs: dict[str, list[float]] = {engine: [] for engine in contenders}
        for contender in contenders.values():
            contender.seconds(work.cut(8), seed=100 * index)
        for repeat in range(1, repeats + 1):  # in turns, so that a slow spell falls on both
            for engine, contender in contenders.items():
                runs[engine].append(contender.seconds(work, seed=100 * index + repeat))
        for engine, own in runs.items():
            seconds = statistics.median(own)
            record.add(model=model, workload=name, engine=engine, seconds=seconds, runs=own)


def main() -> None:
    if not torch.cuda.is_available():
        stage = Stage(5, load_weights(DEFAULT_MODEL), CPU_SIZES)
        llm = LLM(DEFAULT_MODEL, skip_tokenizer_init=True)
        contenders = {"my_engine": StageContender(stage), "minillm": Minillm(llm)}
        compare("SmolLM2-135M-Instruct", contenders, ["cpu-single", "cpu-batch"], repeats=7)
        return
    with tempfile.TemporaryDirectory() as scratch:
        weights = load_weights(
            write_shape("qwen3-0.6b", scratch), dtype=torch.bfloat16, random=True
        )
    stage = Stage(10, weights, GPU_SIZES)
    contenders = {"my_engine": StageContender(stage), "minillm": Minillm(load_shape("qwen3-0.6b"))}
    compare("Qwen3-0.6B shape", contenders, ["single", "small", "offline"], repeats=3)


if __name__ == "__main__":
    main()
