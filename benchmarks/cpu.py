"""SmolLM2-135M-Instruct in float32 on a CPU, beside transformers' `generate`."""

import random
import sys
from functools import partial
from typing import Any

import psutil
import torch

from minillm import LLM, SamplingParams
from minillm.bench.record import Record, median_seconds
from minillm.flags import DEFAULT_MODEL

Requests = list[tuple[list[int], int]]  # each prompt, and how many tokens to add


def make_requests(lengths: list[tuple[int, int]]) -> Requests:
    rng = random.Random(0)
    return [(rng.choices(range(100, 10_000), k=prompt), new) for prompt, new in lengths]


def run_minillm(llm: LLM, requests: Requests) -> None:
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests]
    results = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
    assert [len(r.outputs[0].token_ids) for r in results] == [n for _, n in requests]


def run_transformers(model: Any, requests: Requests) -> None:
    """One left-padded batch, which runs until its longest request is done."""
    width, new = max(len(prompt) for prompt, _ in requests), max(n for _, n in requests)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests])
    output = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        do_sample=False,
        max_new_tokens=new,
        min_new_tokens=new,
    )
    assert output.shape[1] == width + new


def peak_bytes() -> int:
    """The most memory that this process has held. Each system reports it in its own way."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    rng, record = random.Random(0), Record("cpu")
    workloads = {
        "1 request": make_requests([(32, 96)]),
        "16 requests": make_requests(
            [(rng.randint(16, 256), rng.randint(8, 96)) for _ in range(16)]
        ),
    }
    llm = LLM(DEFAULT_MODEL, device="cpu", enable_prefix_caching=False)  # repeats get no head start
    for requests in workloads.values():
        run_minillm(llm, requests)
    record.add(minillm_peak_gb=peak_bytes() / 1e9)  # before the other model is loaded

    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    run_transformers(model, make_requests([(8, 8)]))
    for name, requests in workloads.items():
        contenders: dict[str, Any] = {
            "minillm": partial(run_minillm, llm, requests),
            "transformers": partial(run_transformers, model, requests),
        }
        seconds = median_seconds(contenders, repeats=7 if len(requests) == 1 else 3)
        record.add(
            workload=name,
            new_tokens=sum(n for _, n in requests),
            minillm_seconds=seconds["minillm"],
            transformers_seconds=seconds["transformers"],
            speed_up=seconds["transformers"] / seconds["minillm"],
        )


if __name__ == "__main__":
    main()
