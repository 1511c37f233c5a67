"""Causal attention over a paged KV cache: hands a step's sequences to the kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from minillm_kernels.attention_decode import decode_kernel, merge_kernel, shared_prefix_kernel
from minillm_kernels.attention_prefill import prefill_kernel
from minillm_kernels.attention_tiles import Tiles, decode_tiles, num_splits, prefill_tiles
from minillm_kernels.card import card_of
from minillm_kernels.overlap import overlap_options


class Sequences(NamedTuple):
    query_starts: Tensor  # [sequences + 1]
    seq_lens: Tensor  # [sequences]
    rows: Tensor  # [sequences]: each one's row of block_tables
    block_tables: Tensor
    num_decodes: int  # so many leading sequences have at most `decode_width` new tokens
    decode_width: int
    shared_len: Tensor | None = None  # [1]: leading keys that are the same slots for all decodes


def paged_attention(
    query: Tensor,  # [tokens, heads, dim]
    cache: tuple[Tensor, Tensor, float, float],  # keys, values, and their scales if they are FP8
    sequences: Sequences,
    out: Tensor,  # contiguous, of the query's shape
    scale: float,
    window: int | None,
    output_scale: float | None,  # if `out` is FP8
) -> None:
    keys, values, key_scale, value_scale = cache
    if keys.element_size() > 1:
        key_scale = value_scale = 1.0
    if not scale * key_scale > 0:  # the top score is found before it is scaled
        raise ValueError(f"the Triton attention kernels need a positive scale, got {scale}")
    starts, seq_lens, rows, tables, num_decodes, width, shared_len = sequences
    (num_tokens, heads, dim), (_, kv_heads, block_size, _) = query.shape, keys.shape
    group, dim_pad = heads // kv_heads, max(16, 1 << (dim - 1).bit_length())
    query, card = query.contiguous(), card_of(query.device)
    scales = scale * key_scale * math.log2(math.e), float(value_scale), float(output_scale or 1)
    arguments = query, keys, values, out, starts, seq_lens, rows, tables, tables.stride(0), *scales
    shape = kv_heads, group, block_size, dim, window or 0, dim_pad
    wide = prefill_tiles(card, group, dim_pad, query.element_size())
    narrow = decode_tiles(card, width * group, dim_pad, query.element_size(), keys.element_size())

    def decode(tiles: Tiles, shared_len: Tensor | None) -> None:
        splits, shared_splits = num_splits(card, num_decodes * kv_heads), 0
        if shared_len is not None:
            seq_tiles = -(-num_decodes // (wide.rows // group))
            shared_splits = num_splits(card, seq_tiles * kv_heads, per_multiprocessor=1)
        num_parts, parts, log_totals = splits + shared_splits, None, None
        if num_parts > 1:
            count = num_decodes * heads * width * num_parts
            parts = query.new_empty((count, dim_pad), dtype=torch.float32)
            log_totals = parts.new_empty(count)
        if shared_len is not None:
            shared_prefix_kernel[(kv_heads, shared_splits, seq_tiles)](
                query, keys, values, rows, tables, tables.stride(0), *scales[:2],
                parts, log_totals, num_parts, num_decodes, shared_len,
                kv_heads, group, block_size, dim, dim_pad, wide.rows, wide.keys, tiles.keys,
                **wide.launch_options,
            )  # fmt: skip
        decode_kernel[(kv_heads, splits, num_decodes)](
            *arguments, parts, log_totals, num_parts, width * group, shared_len,
            *shape, tiles.rows, tiles.keys, **tiles.launch_options, **overlap_options(query),
        )  # fmt: skip
        if num_parts > 1:
            parts_pad, warps = (
                (8, 1) if num_parts <= 8 else (max(32, 1 << (num_parts - 1).bit_length()), 4)
            )
            merge_kernel[(kv_heads, width * group, num_decodes)](
                parts, log_totals, out, starts, num_parts, scales[2],
                kv_heads, group, dim, dim_pad, parts_pad, num_warps=warps, **overlap_options(query),
            )  # fmt: skip

    if narrow is None:  # too many rows for one program, so the prefill kernel takes them all
        num_decodes = 0
    elif num_decodes:
        decode(narrow, shared_len if width == 1 and window is None else None)
    num_seqs = seq_lens.shape[0]
    if num_decodes < num_seqs:
        num_tiles = num_tokens // (wide.rows // group) + num_seqs - num_decodes
        prefill_kernel[(kv_heads, num_tiles)](
            *arguments, num_decodes, num_seqs, *shape, wide.rows, wide.keys, **wide.launch_options
        )
