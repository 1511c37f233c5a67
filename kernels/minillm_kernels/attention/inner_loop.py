"""The loop that every attention kernel runs: tiles of keys under an online softmax.

Attention is softmax(q @ k.T) @ v. The scores of all keys would not fit on the chip, so
FlashAttention (Dao et al., 2022) takes keys a tile at a time. Each query keeps its
largest score so far, the sum of its weights, and `acc`, its weighted sum of values.
A weight is 2 ** (score - largest), so a new largest score rescales what came before:

    score 1, value a    max 1    sum 1              acc = a
    score 3, value b    max 3    sum 1 / 4 + 1      acc = a / 4 + b

At the end, acc / sum is (2 * a + 8 * b) / 10, which is the softmax in base 2.

A "query" here is one head of one token. A program serves one KV head, together with
the GROUP query heads that share it (grouped-query attention), and so reads a key once
for all of them. Axis 0 of every grid is the KV head.
"""

import triton
import triton.language as tl

# With -inf here, a query that has seen no key would compute inf - inf, which is NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
# A query that has seen no key has a sum of 0, and we divide by the sum.
SMALLEST_SUM = tl.constexpr(1e-30)


@triton.jit
def attend_keys(
    query,  # [BLOCK_M, BLOCK_D]
    query_positions,  # [BLOCK_M]
    acc,  # [BLOCK_M, BLOCK_D]
    running_max,  # [BLOCK_M]
    running_sum,  # [BLOCK_M]
    key_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    value_cache_ptr,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    block_table_ptr,  # [most blocks], of this sequence
    key_start,
    key_end,
    qk_scale,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # It is 0 if there is no window.
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,  # If not, the tiles are whole and every query sees every key.
):
    """Folds the keys from `key_start` up to `key_end` into acc, the max and the sum."""
    dims = tl.arange(0, query.shape[1])[None, :]
    for tile_start in range(key_start, key_end, BLOCK_N):
        key_positions = tile_start + tl.arange(0, BLOCK_N)
        is_key = key_positions < key_end if MASKED else tl.full([BLOCK_N], True, tl.int1)

        # The block table turns positions into slots of the cache.
        unsigned = key_positions.to(tl.uint32)  # Its division is a shift and no more.
        block_ptrs = block_table_ptr + unsigned // BLOCK_SIZE
        blocks = tl.load(block_ptrs, mask=is_key, other=0).to(tl.int64)
        kv_head = tl.program_id(0)
        slots = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + unsigned % BLOCK_SIZE
        offsets = slots[:, None] * HEAD_DIM + dims  # [BLOCK_N, BLOCK_D]
        # Slots past the end may hold NaN, which even a weight of 0 would let through.
        mask = is_key[:, None] & (dims < HEAD_DIM)
        keys = tl.load(key_cache_ptr + offsets, mask=mask, other=0.0).to(query.dtype)
        values = tl.load(value_cache_ptr + offsets, mask=mask, other=0.0).to(query.dtype)

        # The scores are [BLOCK_M, BLOCK_N]. "ieee" keeps float32 from becoming TF32.
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if MASKED:
            distance = query_positions[:, None] - key_positions[None, :]
            visible = is_key[None, :] & (distance >= 0)
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        # This is the online softmax.
        new_max = tl.maximum(running_max, tl.max(scores, axis=1) * qk_scale)
        weights = tl.exp2(scores * qk_scale - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, axis=1)
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(query.dtype), values, acc, input_precision="ieee")
        running_max = new_max
    return acc, running_max, running_sum


@triton.jit
def locate_queries(
    first_token,
    num_tokens,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Finds a program's queries in a tensor of [tokens, KV_HEADS * GROUP, HEAD_DIM].

    They go token by token, and within a token head by head. So with a GROUP of 2, their
    tokens are 0, 0, 1, 1, ..., counted from `first_token`. Returns those [BLOCK_M], and
    offsets and a mask, both [BLOCK_M, BLOCK_D].
    """
    queries = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    tokens = queries // GROUP
    groups = (first_token + tokens).to(tl.int64) * KV_HEADS + tl.program_id(0)
    heads = groups * GROUP + queries % GROUP
    offsets = heads[:, None] * HEAD_DIM + dims
    mask = (tokens < num_tokens)[:, None] & (dims < HEAD_DIM)
    return tokens, offsets, mask


@triton.jit
def load_queries(query_ptr, offsets, mask, key_cache_ptr):
    """Loads [BLOCK_M, BLOCK_D], in the dtype in which they will meet the keys."""
    query = tl.load(query_ptr + offsets, mask=mask, other=0.0)
    if key_cache_ptr.dtype.element_ty.is_fp8() and query.dtype == tl.bfloat16:
        # FP8 keys widen to float16 in one instruction, but not to bfloat16.
        query = query.to(tl.float16)
    return query


@triton.jit
def start_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr):
    """Returns acc, the running max and the running sum, as they are before any key."""
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    running_max = tl.full([BLOCK_M], LOWEST_SCORE, tl.float32)
    return acc, running_max, running_sum


@triton.jit
def finish_softmax(acc, running_sum, value_scale):
    """Divides by the sum of the weights, and undoes an FP8 cache's scale."""
    return acc * (value_scale / tl.maximum(running_sum, SMALLEST_SUM))[:, None]
