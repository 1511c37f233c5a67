"""The exercises of lesson 02, and the parts that put their answers into an engine."""

import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.course.dry_run import dry_engine
from minillm.course.exercises import Mistake
from minillm.course.jobs import Job
from minillm.course.trace import record
from minillm.engine import BlockPool, Limits, Request
from minillm.ops.attention import AttentionSpec, Batch, KVCache
from minillm.ops.attention.interface import without_cudnn
from minillm.ops.attention.loop import attend_one, read_sequence

Reader = Callable[[Tensor, Tensor, int], Tensor]


class FreeBlock(NamedTuple):
    number: int
    is_cached: bool  # if not, there is nothing in it to keep
    hits: int  # how many requests have found its present contents in the cache


def read_slots(answer: Reader) -> None:
    pages = torch.randn(7, 2, 4, 3, generator=torch.Generator().manual_seed(0))
    cases = [
        ([0, 1], 8, "Position p is in slot p % block_size, and block_size is pages.shape[2]."),
        (
            [5, 2],
            8,
            "p // block_size is an index into the table. The table has the block's number.",
        ),
        ([5, 2, 6], 9, "The last block is partly filled. Read only positions below length."),
        ([3, 0, 0], 2, "A table may have more entries than its sequence uses."),
    ]
    for blocks, length, hint in cases:
        table = torch.tensor(blocks, dtype=torch.int32)
        got, wanted = answer(pages.clone(), table, length), read_sequence(pages, table, length)
        case = f"With the table {blocks} and length {length}"
        if got.shape != wanted.shape:
            if got.shape == wanted.transpose(0, 1).shape:
                hint = "Indexing with two tensors puts their dimension first. Transpose the result."
            raise Mistake(f"{case}, the shape is {[*got.shape]}, not {[*wanted.shape]}.", hint)
        if not torch.equal(got, wanted):
            raise Mistake(f"{case}, these are not the sequence's keys.", hint)


def attention_with(read: Reader) -> Callable[..., Tensor]:
    """The engine's attention loop, which reads the cache with `read`."""

    def attention(
        query: Tensor, key: Tensor, value: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec
    ) -> Tensor:
        outputs, queries = [], query.transpose(0, 1).split(batch.query_lens, dim=1)
        with without_cudnn(query.device):
            for own, table, length in zip(queries, batch.tables, batch.seq_lens, strict=True):
                keys, values = read(cache.keys, table, length), read(cache.values, table, length)
                outputs.append(attend_one(own, keys, values, spec).transpose(0, 1))
        return torch.cat(outputs)

    return attention


def blocks_held(prompts: list[list[int]], block_size: int) -> int:
    """By the engine's pool, once all the prompts are computed."""
    jobs = [Job(str(index), prompt, 2) for index, prompt in enumerate(prompts)]
    trace = record(dry_engine(block_size=block_size), jobs)
    return trace.memory(trace.steps[0])[0] // block_size


def blocks_needed(answer: Callable[[list[list[int]], int], int]) -> None:
    cases = [
        ([[1, 2, 3], [4]], "A partly filled block is still a whole block: round up."),
        ([[1, 2, 3], [1, 2, 4]], "Prompts that begin with the same full block share it."),
        ([[1, 2, 3], [1, 2, 3]], "Only full blocks are shared. Each request fills its own last."),
        ([[1, 2, 5, 6, 7], [3, 4, 5, 6, 7]], "A block is a hit only if its whole prefix is."),
        ([[1, 2, 3, 4], [1, 2, 3, 4]], "The block with a prompt's last token is never a hit."),
        ([[1, 2], [1, 2, 3]], "A prompt's last block, if it is full, can be a hit for later ones."),
    ]
    trials = [(prompts, 2, hint) for prompts, hint in cases]
    rng = random.Random(0)
    for size in (1, 2, 4) * 5:
        prompts = [rng.choices([1, 2], [4, 1], k=rng.randint(1, 9)) for _ in range(4)]
        trials.append((prompts, size, "Take the prompts in order, and keep a set of prefixes."))
    for prompts, size, hint in trials:
        got, wanted = answer([list(p) for p in prompts], size), blocks_held(prompts, size)
        if got != wanted:
            raise Mistake(f"For {prompts} in blocks of {size}, it says {got}, not {wanted}.", hint)


def choose_victim(answer: Callable[[list[FreeBlock]], int]) -> None:
    cases = [
        ([(7, True, 3), (4, True, 0), (9, True, 1)], 4, "Prefer the block with the fewest hits."),
        ([(7, True, 0), (4, False, 0)], 4, "Evict nothing while an empty block is free."),
        (
            [(8, True, 2), (6, True, 1), (3, True, 1)],
            6,
            "Among equals, take the first in the list.",
        ),
    ]
    for fields, wanted, hint in cases:
        free = [FreeBlock(*each) for each in fields]
        got = answer(list(free))
        if got not in [block.number for block in free]:
            hint = "Return the block's number, not the block or its place in the list."
        if got != wanted:
            raise Mistake(f"From {free} it chose {got}, not {wanted}.", hint)


def pool_with(choose: Callable[[list[FreeBlock]], int]) -> type[BlockPool]:
    """The engine's pool, which counts hits and asks `choose` for each block that it hands out."""

    class ChoosingPool(BlockPool):
        def __init__(self, limits: Limits) -> None:
            super().__init__(limits)
            self.hits: Counter[int] = Counter()

        def admit(self, request: Request) -> bool:
            admitted = super().admit(request)
            self.hits.update(request.blocks[: request.num_computed // self.block_size])
            return admitted

        def evict(self) -> int:
            block = choose([FreeBlock(b, b in self.hash_of_block, self.hits[b]) for b in self.free])
            del self.hits[block]
            self.free.move_to_end(block, last=False)
            return super().evict()

    return ChoosingPool
