"""How the host's time grows with the queue and the batch. The model is tiny, to keep out of it."""

import time

from minillm import LLM, SamplingParams
from minillm.bench.record import Record
from minillm.course import tiny_model


def run(llm: LLM, num_requests: int, max_tokens: int) -> tuple[float, int]:
    prompts = [[3 + (index + i) % 300 for i in range(8)] for index in range(num_requests)]
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    steps, start = llm.stats.steps, time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start, llm.stats.steps - steps


def main() -> None:
    record, llm = Record("host"), LLM(tiny_model(), max_num_seqs=256, max_model_len=128)
    run(llm, 256, 8)
    for queued in (1000, 10_000):
        seconds, steps = sorted(run(llm, queued, 8) for _ in range(3))[1]
        record.add(queued=queued, steps=steps, seconds=seconds)
    for batch in (1, 16, 64, 256):
        seconds, steps = sorted(run(llm, batch, 64) for _ in range(3))[1]
        record.add(batch=batch, ms_per_step=1e3 * seconds / steps)


if __name__ == "__main__":
    main()
