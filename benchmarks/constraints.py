"""What a JSON schema costs, with and without running ahead.

    python -m benchmarks.constraints TOKENIZER

TOKENIZER is a hub name or a folder with Llama 3's tokenizer, which both shapes use. The weights are
random, so each request wanders through its schema, and fills its strings with any tokens at all.
"""

import argparse
import tempfile
import time
from dataclasses import replace

from benchmarks.schemas import between, list_of, record, text
from minillm import LLM, SamplingParams
from minillm.bench.record import Record
from minillm.bench.shapes import random_prompt, write_shape
from minillm.sampling_params import StructuredOutputsParams

SHAPES = ("llama-3.1-8b", "llama-3.2-1b")
NUM_REQUESTS = 64
PROMPT_LEN = 32  # short, so that a prefill, which no mask slows, hides little of the cost
REPEATS = 7  # the times of masks follow the host, and vary much more than the plain ones

PERSON = record(
    name=text(30),
    age=between("integer", 0, 120),
    role={"enum": ["student", "teacher", "researcher"]},
    is_active={"type": "boolean"},
    tags=list_of(text(12), 1, 3),
)
PEOPLE = list_of(PERSON, 50, 50)  # too long to finish, so that every request has the same length
NOTE = record(title={"type": "string"}, body={"type": "string"})
PLAIN = SamplingParams(max_tokens=256, ignore_eos=True)
SCHEMA = replace(PLAIN, structured_outputs=StructuredOutputsParams(json=PEOPLE))
FREE_STRINGS = replace(
    PLAIN, structured_outputs=StructuredOutputsParams(json=list_of(NOTE, 50, 50))
)
CASES = {  # the parameters, and whether the engine runs ahead
    "plain": (PLAIN, True),
    "schema": (SCHEMA, True),
    "schema, free strings": (FREE_STRINGS, True),
    "min_tokens": (replace(PLAIN, min_tokens=256), True),
    "plain, not ahead": (PLAIN, False),
    "schema, not ahead": (SCHEMA, False),
}


def load(shape: str, tokenizer: str) -> LLM:
    with tempfile.TemporaryDirectory() as scratch:
        return LLM(
            write_shape(shape, scratch),
            load_format="dummy",
            tokenizer=tokenizer,
            max_model_len=512,
            max_num_seqs=NUM_REQUESTS,
        )


def tokens_per_second(llm: LLM, params: SamplingParams, runs_ahead: bool) -> float:
    llm.engine.reset()
    llm.engine.runs_ahead = runs_ahead
    prompts = [random_prompt(PROMPT_LEN) for _ in range(NUM_REQUESTS)]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


def measure(llm: LLM) -> dict[str, list[float]]:
    tokens_per_second(llm, SCHEMA, runs_ahead=True)  # builds the trie, and compiles the kernels
    speeds: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(REPEATS):
        for name, (params, runs_ahead) in CASES.items():
            speeds[name].append(tokens_per_second(llm, params, runs_ahead))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    tokenizer = parser.parse_args().tokenizer
    results = Record("constraints")
    for shape in SHAPES:
        with load(shape, tokenizer) as llm:
            for name, speeds in measure(llm).items():
                results.add(shape=shape, name=name, tokens_per_second=speeds)


if __name__ == "__main__":
    main()
