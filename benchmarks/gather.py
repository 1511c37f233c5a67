"""A 4,096-token prefill on a GPU and the Qwen3-0.6B shape, with and without the gather."""

import torch

from minillm import SamplingParams
from minillm.bench.record import Record, median_seconds
from minillm.bench.shapes import load_shape, random_prompt

TOKENS = 4096


def measure(record: Record, gather: bool) -> None:
    llm = load_shape("qwen3-0.6b", gather_before_matmul=gather, max_num_seqs=1)

    def prefill() -> None:
        llm.generate(random_prompt(TOKENS), SamplingParams(max_tokens=1), use_tqdm=False)

    prefill()
    rows = llm.stats.lm_head_rows
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    seconds = median_seconds({"prefill": prefill}, repeats=15)["prefill"]
    record.add(
        gather_before_matmul=gather,
        shape="qwen3-0.6b",
        tokens=TOKENS,
        lm_head_rows=rows,
        milliseconds=1e3 * seconds,
        peak_mb=(torch.cuda.max_memory_allocated() - resting) / 1e6,  # beyond weights and pool
    )


def main() -> None:
    record = Record("gather")
    for gather in (False, True):
        measure(record, gather)


if __name__ == "__main__":
    main()
