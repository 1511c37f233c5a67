"""Speculation against the same engine without it: greedy, one request at a time.

On a CPU this downloads SmolLM2-1.7B-Instruct (3.4 GB). On a GPU it also times a round of drafts
on random weights, which gives costs but says nothing about acceptance.
"""

from functools import partial
from typing import Any

import torch

from minillm import LLM, SamplingParams
from minillm.bench.record import Record, median_seconds
from minillm.bench.shapes import load_shape, random_prompt

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MISSPELT = [
    "The harbour was quiet in the erly morning. A few fishermen were mending their nets, and the "
    "baker had just opend her shop. By nine o'clock the first ferry arrived, and the streets "
    "filled with visitors who wanted to see the old lighthouse and the musuem beside it. Most of "
    "them left again before the evening, when the town became quiet once more.",
    "Our team met on Tuesday to discus the budget for next year. We agreed that the library needs "
    "new computers and that the roof of the gym must be repared before winter. The cost of both "
    "projects is higher than we expected, so we will ask the council for more money at its next "
    "meeting in Febuary.",
]
TASKS = {
    "spelling": [
        f"Correct the spelling in this text, and change nothing else:\n\n{t}" for t in MISSPELT
    ],
    "chat": [
        "Why is the sky blue?",
        "Give me some tips for a job interview.",
        "How does a hash table work?",
    ],
}
NEW_TOKENS = {"spelling": 96, "chat": 48}


def run_task(llm: LLM, task: str, tokens: dict[LLM, int]) -> None:
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS[task])
    chats = [[{"role": "user", "content": prompt}] for prompt in TASKS[task]]
    results = [llm.chat(chat, params, use_tqdm=False)[0] for chat in chats]
    tokens[llm] = sum(len(result.outputs[0].token_ids) for result in results)


def compare(record: Record, model: str, variants: list[tuple[str, str, int]], repeats: int) -> None:
    """Each variant is a task, a proposer and its number of drafts. Times include the prefill."""
    options: dict[str, Any] = {
        "max_model_len": 512,
        "max_num_seqs": 1,
        "enable_prefix_caching": False,
    }
    plain, tokens = LLM(model, **options), {}  # type: ignore[var-annotated]
    for task, proposer, k in variants:
        method = {"method": "ngram"} if proposer == "lookup" else {"model": SMALL}
        with LLM(
            model, speculative_config={**method, "num_speculative_tokens": k}, **options
        ) as llm:
            runs: dict[str, Any] = {
                "plain": partial(run_task, plain, task, tokens),
                "drafting": partial(run_task, llm, task, tokens),
            }
            seconds, stats = median_seconds(runs, repeats), llm.stats
            rates = tokens[plain] / seconds["plain"], tokens[llm] / seconds["drafting"]
            record.add(
                target=model.partition("/")[2],
                task=task,
                proposer=proposer,
                k=k,
                plain_tokens_per_s=rates[0],
                tokens_per_s=rates[1],
                speed_up=rates[1] / rates[0],
                acceptance=stats.accepted_tokens / max(stats.draft_tokens, 1),
                tokens_per_step=repeats * tokens[llm] / stats.steps,
            )


def step_milliseconds(draft: str | None) -> float:
    with load_shape("llama-3.1-8b", draft, max_num_seqs=1, max_model_len=2048) as llm:
        llm.engine.add_request(
            "0", random_prompt(128), SamplingParams(temperature=0, max_tokens=None)
        )
        for _ in range(4):
            llm.engine.step()
        steps: dict[str, Any] = {"steps": lambda: [llm.engine.step() for _ in range(20)]}
        return 1e3 * median_seconds(steps, repeats=7)["steps"] / 20


def main() -> None:
    on_gpu = torch.cuda.is_available()
    record = Record("speculation_gpu" if on_gpu else "speculation_cpu")
    variants = [("spelling", "lookup", k) for k in (1, 2, 4, 8)]
    variants += [("chat", "lookup", 4), ("chat", "draft", 4)]  # the draft is the target itself
    compare(record, SMALL, variants, repeats=7 if on_gpu else 1)
    if on_gpu:
        plain, round_ = step_milliseconds(None), step_milliseconds("llama-3.2-1b")
        record.add(
            target="llama-3.1-8b shape",
            task="cost of a round",
            proposer="llama-3.2-1b shape",
            k=4,
            plain_step_ms=plain,
            round_ms=round_,
            plain_steps_per_round=round_ / plain,
        )
    else:
        compare(record, LARGE, [("chat", "draft", k) for k in (2, 3, 5)], repeats=1)


if __name__ == "__main__":
    main()
