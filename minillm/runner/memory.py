"""How large the pool of blocks may be, and making it."""

import logging

import psutil
import torch

from minillm.engine import Limits
from minillm.model.config import ModelConfig
from minillm.model.decoder import Decoder
from minillm.ops.attention import KVCache
from minillm.options import Options
from minillm.runner.graphs import batch_sizes
from minillm.runner.logprobs import ROWS_AT_ONCE
from minillm.runner.stepper import PREFILL_TOKENS, prefill_shapes

GIB = 2**30
CPU_POOL_BYTES = GIB  # modest, so that a laptop with 8 GB copes


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_layers * config.num_kv_heads * config.head_dim * dtype.itemsize


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def working_bytes(
    options: Options, config: ModelConfig, dtype: torch.dtype, seqs: int, tokens: int, length: int
) -> int:
    """An upper estimate of what one model needs on a GPU beside its weights and the pool."""
    heads = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    tokens = max(tokens, *PREFILL_TOKENS)  # those graphs are captured whatever the budget
    activations = 2 * tokens * (3 * config.intermediate_size + 2 * heads + 6 * config.hidden_size)
    logits_rows = 2 * (seqs + sum(batch_sizes(seqs)))  # an eager step's, and those that graphs keep
    logits_rows += sum(shape.num_seqs for shape in prefill_shapes(seqs))
    if speculation := options.speculation():
        drafting = batch_sizes(min(seqs, speculation.disable_by_batch_size))
        logits_rows += 4 * sum(drafting) * (speculation.num_speculative_tokens + 1)
    if not options.gather_before_matmul:
        logits_rows += logits_rows + tokens + sum(s.num_tokens for s in prefill_shapes(seqs))
    wide_rows = 3 * seqs + 3 * ROWS_AT_ONCE  # in 32 bits: scores, counts and logprobs
    vocab_bytes = config.vocab_size * (logits_rows * dtype.itemsize + wide_rows * 4)
    return activations * dtype.itemsize + vocab_bytes + 8 * seqs * length + GIB // 4


def settle_limits(options: Options, models: list[Decoder], cache_dtype: torch.dtype) -> Limits:
    """Size the pool from the memory that is free now. `models` is the target, then any draft."""
    device, dtype = models[0].embeddings.device, models[0].embeddings.dtype
    on_gpu, block_size = device.type == "cuda", options.block_size
    seqs = options.max_num_seqs or (256 if on_gpu else 64)
    tokens = options.max_num_batched_tokens or (8192 if on_gpu else 1024)
    length = options.max_model_len or models[0].config.max_positions
    blocks_per_seq = -(-length // block_size)
    block_bytes = block_size * sum(bytes_per_token(m.config, cache_dtype) for m in models)

    free = free_bytes(device)
    room = int(free * options.gpu_memory_utilization)
    if on_gpu:
        room -= sum(working_bytes(options, m.config, dtype, seqs, tokens, length) for m in models)
    else:
        rows_bytes = 4 * seqs * (models[0].config.vocab_size + length + blocks_per_seq)
        free, room = free - rows_bytes, room - rows_bytes
        asked = blocks_per_seq * block_bytes if options.max_model_len else 0
        room = min(room, max(CPU_POOL_BYTES, asked))
    num_blocks = options.num_gpu_blocks_override or min(room // block_bytes, seqs * blocks_per_seq)
    if num_blocks < 1 or num_blocks * block_bytes > free:
        raise ValueError(
            f"no room for a KV cache of {max(num_blocks, 1)} blocks of {block_bytes:,} bytes: "
            f"{max(free, 0) / GIB:.2f} GiB is left for it on {device}. Close other "
            "engines, raise gpu_memory_utilization, or lower max_num_seqs, "
            "max_num_batched_tokens or num_gpu_blocks_override"
        )

    capacity = num_blocks * block_size
    holds = f"the pool holds {capacity} tokens ({num_blocks} blocks of {block_size})"
    if length > capacity and options.max_model_len:
        raise ValueError(f"max_model_len={length}, but {holds}")
    if length > capacity:
        logging.getLogger("minillm").warning(f"max_model_len is {capacity}, not {length}: {holds}")
    return Limits(
        num_blocks=num_blocks,
        block_size=block_size,
        max_model_len=min(length, capacity),
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        enable_prefix_caching=options.enable_prefix_caching,
    )


def make_caches(model: Decoder, limits: Limits, dtype: torch.dtype) -> list[KVCache]:
    """Left unwritten, so that on a CPU only the blocks that are used take up memory."""
    config, spare = model.config, 1  # the block that a graph's padding writes to
    shape = (limits.num_blocks + spare, config.num_kv_heads, limits.block_size, config.head_dim)
    pairs = [model.embeddings.new_empty((2, *shape), dtype=dtype) for _ in model.layers]
    return [
        KVCache(*kv, layer.attention.key_scale, layer.attention.value_scale)
        for kv, layer in zip(pairs, model.layers, strict=True)
    ]
