"""Arguments for an attention backend, made without an engine, and their exact answer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.course.setup import DEVICE
from minillm.ops.attention import AttentionSpec, Batch, KVCache
from minillm.ops.kv_cache import write_kv


class Case(NamedTuple):
    """In a backend's order, so `backend(*case)` runs it."""

    query: Tensor
    key: Tensor
    value: Tensor
    cache: KVCache
    batch: Batch
    spec: AttentionSpec


def random_case(
    query_lens: list[int],
    seq_lens: list[int],
    *,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 16,
    block_size: int = 16,
    unwritten: float = torch.nan,  # what the slots hold that no token has
    **spec: Any,
) -> tuple[Case, Tensor]:
    """A step over shuffled blocks, and its output, computed in float64 with no pages."""
    generator = torch.Generator().manual_seed(0)
    needed = [-(-length // block_size) for length in seq_lens]
    order = torch.randperm(sum(needed) + 2, generator=generator)
    tables = torch.nn.utils.rnn.pad_sequence(list(order[2:].split(needed)), True, int(order[0]))
    tables = tables.to(DEVICE)
    cache = KVCache(
        *torch.full((2, len(order), kv_heads, block_size, dim), unwritten, device=DEVICE)
    )
    query, keys, values = (
        torch.randn(sum(lens), count, dim, generator=generator).to(DEVICE)
        for lens, count in ((query_lens, heads), (seq_lens, kv_heads), (seq_lens, kv_heads))
    )
    write_kv(keys, values, cache, Batch.build(seq_lens, seq_lens, tables, block_size).slots)

    batch = Batch.build(query_lens, seq_lens, tables, block_size)
    blocks, places = batch.slots
    new = cache.keys[blocks, :, places], cache.values[blocks, :, places]
    case = Case(query, *new, cache, batch, AttentionSpec(dim**-0.5, **spec))
    each = zip(query.split(query_lens), keys.split(seq_lens), values.split(seq_lens), strict=True)
    return case, torch.cat([exact(*one, case.spec) for one in each]).float()


def exact(query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """One causal sequence, with everything [tokens, heads, dim]."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, dim=1) for x in (keys, values))
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(query) :, None] - positions
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * spec.scale
    if spec.alibi_slopes is not None:
        scores -= spec.alibi_slopes[:, None, None] * distance
    hidden = (distance < 0) | (distance >= (spec.window or len(keys)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values)


def each_query(batch: Batch) -> tuple[Tensor, Tensor]:
    """For each new token: its sequence's block table, and how many keys it sees."""
    owners: list[int] = []
    lengths: list[int] = []
    for seq, (new, total) in enumerate(zip(batch.query_lens, batch.seq_lens, strict=True)):
        owners += [seq] * new
        lengths += range(total - new + 1, total + 1)
    return batch.tables[owners], batch.tables.new_tensor(lengths)
