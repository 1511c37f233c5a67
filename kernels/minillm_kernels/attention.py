"""What the attention kernels share: a program's rows, and the loop over tiles of keys.

Keys are taken a tile at a time under an online softmax (FlashAttention: Dao et al., 2022). A
program serves one KV head, with the query heads that share it as extra rows, so each key is read
once.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # not -inf, or a row that has seen no key would compute inf - inf


@triton.jit
def attend_keys(
    query, positions, output, top, total, keys_ptr, values_ptr, table_ptr, first, last, scale,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys `first` to `last - 1` into each row's running output, top score and total weight.

    query: [rows, dim], at `positions` [rows]. Unless MASKED, every row sees all of these keys.
    """
    dims = tl.arange(0, query.shape[1])[None, :]
    for start in range(first, last, TILE):
        key_positions = start + tl.arange(0, TILE)
        live = key_positions < last if MASKED else tl.full([TILE], True, tl.int1)
        unsigned = key_positions.to(tl.uint32)  # which divides by a shift alone
        blocks = tl.load(table_ptr + unsigned // BLOCK_SIZE, mask=live, other=0).to(tl.int64)
        slots = (blocks * KV_HEADS + tl.program_id(0)) * BLOCK_SIZE + unsigned % BLOCK_SIZE
        # Slots past the end may hold NaN, which even a weight of 0 would let through.
        offsets, readable = slots[:, None] * DIM + dims, live[:, None] & (dims < DIM)
        keys = tl.load(keys_ptr + offsets, mask=readable, other=0.0).to(query.dtype)
        values = tl.load(values_ptr + offsets, mask=readable, other=0.0).to(query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if MASKED:
            distance = positions[:, None] - key_positions[None, :]
            visible = live[None, :] & (distance >= 0)
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, axis=1)
        output *= shrink[:, None]
        output = tl.dot(weights.to(query.dtype), values, output, input_precision="ieee")
        top = new_top
    return output, top, total


@triton.jit
def query_rows(
    first_token, num_tokens, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, DIM_PAD: tl.constexpr,
):  # fmt: skip
    """A program's rows go token by token, and within a token through this KV head's query heads.

    Returns each row's token, counted from `first_token`, then offsets and a mask, [ROWS, DIM_PAD].
    """
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    tokens = rows // GROUP
    heads = (
        (first_token + tokens).to(tl.int64) * KV_HEADS + tl.program_id(0)
    ) * GROUP + rows % GROUP
    return tokens, heads[:, None] * DIM + dims, (tokens < num_tokens)[:, None] & (dims < DIM)


@triton.jit
def start_rows(query_ptr, offsets, live, keys_ptr):
    """The queries, and their output, top score and total weight before any key."""
    query = tl.load(query_ptr + offsets, mask=live, other=0.0)
    if keys_ptr.dtype.element_ty.is_fp8() and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)  # FP8 widens to this in one instruction, and not to bfloat16
    total = tl.zeros([query.shape[0]], tl.float32)
    return query, tl.zeros(query.shape, tl.float32), total + LOWEST, total
