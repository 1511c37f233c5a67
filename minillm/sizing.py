"""Sharing out the free memory between a step's working memory and the pool.

The larger the batch, the more a step needs, and the less is left for the KV cache. On a large card
that hardly matters. On a small one the default batch would leave no room for the requests that fill
it, so the defaults are halved until the pool gets half of the engine's memory.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from minillm.engine import Limits
from minillm.options import Options

logger = logging.getLogger("minillm")
MIB = 2**20
CPU_POOL_BYTES = 1024 * MIB  # modest, so that a laptop with 8 GB copes
SMALLEST_DEFAULT_SEQS = 8
SMALLEST_DEFAULT_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Memory:
    on_gpu: bool
    free_bytes: int  # once the weights are loaded
    block_bytes: int  # one block, in every layer of every model
    # What an engine of these sizes takes beside its weights and its pool. None if it did not fit.
    working_bytes: Callable[[Limits], int | None]


def settle_limits(options: Options, memory: Memory, max_positions: int) -> tuple[Limits, str]:
    """The engine's sizes, and an account of its memory in words."""
    share = 1 if options.num_gpu_blocks_override else options.gpu_memory_utilization
    allowed = int(memory.free_bytes * share)
    context = options.max_model_len or max_positions
    most_blocks = options.num_gpu_blocks_override or allowed // memory.block_bytes
    limits = Limits(
        num_blocks=1,
        block_size=options.block_size,
        max_model_len=min(context, most_blocks * options.block_size),
        max_num_seqs=options.max_num_seqs or (256 if memory.on_gpu else 64),
        max_num_batched_tokens=options.max_num_batched_tokens or (8192 if memory.on_gpu else 1024),
        enable_prefix_caching=options.enable_prefix_caching,
    )
    largest = limits
    account = f"{memory.free_bytes // MIB:,} MiB is free after loading, and the engine may take "
    account += f"{allowed // MIB:,}"
    room = allowed  # for the pool
    if 1 <= most_blocks <= allowed // memory.block_bytes:  # or else measuring is no use
        limits, working = shrink_to_fit(options, memory, limits, allowed)
        room = 0 if working is None else allowed - working
        account += f"; {describe_steps(limits)} need {describe_need(working, allowed)}"

    num_blocks = options.num_gpu_blocks_override or default_blocks(options, memory, limits, room)
    if not 1 <= num_blocks <= room // memory.block_bytes:
        raise ValueError(
            f"no room for a KV cache of {max(num_blocks, 1):,} blocks of {memory.block_bytes:,} "
            f"bytes: {account}. Close other engines, raise gpu_memory_utilization, or lower "
            "max_num_seqs, max_num_batched_tokens or num_gpu_blocks_override"
        )
    capacity = num_blocks * options.block_size
    holds = f"the pool holds {capacity} tokens ({num_blocks} blocks of {options.block_size})"
    if context > capacity and options.max_model_len:
        raise ValueError(f"max_model_len={context}, but {holds}: {account}")
    if limits != largest:
        logger.warning(f"To leave room for the KV cache, the engine takes {describe_steps(limits)}")
    if context > capacity:
        logger.warning(f"max_model_len is {capacity}, not {context}: {holds}")
    return replace(limits, num_blocks=num_blocks, max_model_len=min(context, capacity)), account


def shrink_to_fit(
    options: Options, memory: Memory, limits: Limits, allowed: int
) -> tuple[Limits, int | None]:
    """Halve the sizes that the user left open, until the pool has its share."""
    while True:
        working = memory.working_bytes(limits)
        wanted = wanted_blocks(options, memory, limits, allowed) * memory.block_bytes
        if working is not None and working + wanted <= allowed:
            return limits, working
        smaller = halved(options, limits)
        if smaller == limits:
            return limits, working
        limits = smaller


def halved(options: Options, limits: Limits) -> Limits:
    num_seqs = options.max_num_seqs or max(limits.max_num_seqs // 2, SMALLEST_DEFAULT_SEQS)
    # With fewer tokens than this, a full batch of decodes would leave prompts too little.
    fewest_tokens = max(SMALLEST_DEFAULT_TOKENS, 4 * num_seqs)
    num_tokens = limits.max_num_batched_tokens
    if options.max_num_batched_tokens is None and num_tokens // 2 >= fewest_tokens:
        num_tokens //= 2
    return replace(limits, max_num_seqs=num_seqs, max_num_batched_tokens=num_tokens)


def wanted_blocks(options: Options, memory: Memory, limits: Limits, allowed: int) -> int:
    if options.num_gpu_blocks_override:
        return options.num_gpu_blocks_override
    one_context = blocks_per_context(limits) if options.max_model_len else 1
    return max(one_context, default_blocks(options, memory, limits, allowed // 2))


def default_blocks(options: Options, memory: Memory, limits: Limits, room: int) -> int:
    """All that fit in `room` bytes and could ever be used."""
    num_blocks = min(room // memory.block_bytes, limits.max_num_seqs * blocks_per_context(limits))
    if memory.on_gpu:
        return num_blocks
    one_context = blocks_per_context(limits) if options.max_model_len else 0
    return min(num_blocks, max(CPU_POOL_BYTES // memory.block_bytes, one_context))


def blocks_per_context(limits: Limits) -> int:
    return math.ceil(limits.max_model_len / limits.block_size)


def describe_steps(limits: Limits) -> str:
    return f"steps of {limits.max_num_seqs} sequences and {limits.max_num_batched_tokens} tokens"


def describe_need(working: int | None, allowed: int) -> str:
    """In whole MiB, so that the figures add up as they are printed."""
    if working is None:
        return "more than is free"
    working_mib = math.ceil(working / MIB)
    left_mib = allowed // MIB - working_mib
    return f"{working_mib:,}, which leaves {left_mib:,}" if left_mib >= 0 else f"{working_mib:,}"
