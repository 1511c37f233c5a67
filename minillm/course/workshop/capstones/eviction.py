"""The eviction project: how many prompt tokens a block pool makes the engine compute.

It counts and does not time, so the tiny model serves, and every machine gets the same figure.
"""

import random
from pathlib import Path

from minillm.course.setup import load as load_engine
from minillm.course.tiny import tiny_model
from minillm.course.workshop.capstones.project import judge, keeping_tracebacks, load
from minillm.engine import BlockPool
from minillm.sampling_params import SamplingParams

TARGET = 0.12
NUM_BLOCKS = 96
BLOCK_SIZE = 16
NUM_DOCUMENTS = 24
NUM_PHASES = 3
PHASE_LENGTH = 200
ONE_OFF_SHARE = 0.25


def workload(seed: int) -> list[list[int]]:
    """Questions about documents whose popularity changes twice, among prompts that come once."""
    rng = random.Random(seed)

    def text(length: int) -> list[int]:
        return rng.choices(range(10, 250), k=length)

    documents = [text(128) for _ in range(NUM_DOCUMENTS)]
    popularity = [1 / rank for rank in range(1, NUM_DOCUMENTS + 1)]  # Zipf's law
    prompts = []
    for _ in range(NUM_PHASES):
        rng.shuffle(documents)
        for _ in range(PHASE_LENGTH):
            if rng.random() < ONE_OFF_SHARE:
                prompts.append(text(rng.randint(96, 160)))
            else:
                [document] = rng.choices(documents, popularity)
                prompts.append(document + text(rng.randint(4, 24)))
    return prompts


def serve(pool: type[BlockPool], prompts: list[list[int]]) -> tuple[int, list[list[int]]]:
    """The prompt tokens computed, and the answers. One at a time, so that no pool sees ahead."""
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    with load_engine(
        tiny_model(),
        device="cpu",
        kernels="torch",
        block_size=BLOCK_SIZE,
        num_gpu_blocks_override=NUM_BLOCKS,
        max_model_len=256,
        block_pool_cls=pool,
    ) as llm:
        results = [llm.generate([prompt], params, use_tqdm=False)[0] for prompt in prompts]
        computed = sum(map(len, prompts)) - llm.stats.prefix_hit_tokens
    return computed, [list(result.outputs[0].token_ids) for result in results]


def measure(file: Path | None, seed: int) -> bool:
    pool = load(file, "Pool") if file else None
    if file and not (isinstance(pool, type) and issubclass(pool, BlockPool)):
        raise ValueError(f"`Pool` in {file} is not a subclass of minillm.engine.BlockPool")
    prompts = workload(seed)
    baseline, expected = serve(BlockPool, prompts)
    print(f"The baseline computes {baseline:,} of {sum(map(len, prompts)):,} prompt tokens.")
    if pool is None:
        return True
    with keeping_tracebacks():
        computed, answers = serve(pool, prompts)
    print(f"{file} computes {computed:,}.")
    if answers != expected:
        print("Its answers differ from the baseline's, so it does not count.")
        return False
    return judge(1 - computed / baseline, TARGET, "prompt tokens")
