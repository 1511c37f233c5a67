"""What every attention backend is given.

A backend is `attend(query, key, value, cache, batch, spec)`. The query is [tokens, heads, dim] and
the key and value are [tokens, kv_heads, dim], for the step's new tokens, sequence after sequence.
It returns [tokens, heads, value_dim] and never writes to the cache.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minillm.ops.kv_cache import FP8, to_fp8


class AttentionSpec(NamedTuple):
    scale: float  # multiplies the scores: dim ** -0.5, times any extra factor
    causal: bool = True
    window: int | None = None  # a query sees keys less than this far away, its own included
    alibi_slopes: Tensor | None = None  # [heads]: a score loses slope * distance
    new_keys_cached: bool = True  # if not, the cache has only the prefix, and stays so
    output_scale: float | None = None  # if given, the output is FP8, divided by this


@dataclass(kw_only=True)
class Batch:
    """Where a step's sequences are. The lists are on the host and the tensors on the device."""

    query_lens: list[int]  # new tokens of each sequence
    seq_lens: list[int]  # its cached prefix and its new tokens together
    query_starts: Tensor  # [sequences + 1]: each sequence's first token in the step
    device_seq_lens: Tensor  # [sequences]
    rows: Tensor  # [sequences]: each sequence's row of block_tables
    block_tables: Tensor  # [request rows, most blocks]
    slots: Tensor  # [2, tokens]: each new token's block, and its place in that block
    num_decodes: int = 0  # so many leading sequences have at most `decode_width` new tokens
    decode_width: int = 1
    shared_len: Tensor | None = None  # [1]: a hint that all sequences begin with the same slots
    memo: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once per step

    @classmethod
    def build(
        cls, query_lens: list[int], seq_lens: list[int], block_tables: Tensor, block_size: int
    ) -> Batch:
        """A batch for use outside an engine. Sequence i has row i of `block_tables`."""

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=block_tables.device)

        spans = list(enumerate(zip(query_lens, seq_lens, strict=True)))
        rows = tensor([row for row, (new, _) in spans for _ in range(new)])
        positions = tensor([p for _, (new, total) in spans for p in range(total - new, total)])
        blocks = block_tables[rows, positions // block_size]
        return cls(
            query_lens=query_lens,
            seq_lens=seq_lens,
            query_starts=tensor([0, *accumulate(query_lens)]),
            device_seq_lens=tensor(seq_lens),
            rows=tensor(range(len(seq_lens))),
            block_tables=block_tables.int().contiguous(),
            slots=torch.stack([blocks, positions % block_size]).long(),
            num_decodes=next((row for row, (new, _) in spans if new > 1), len(spans)),
        )

    @cached_property
    def tables(self) -> Tensor:
        """The block tables of this step's sequences, in order."""
        return self.block_tables[self.rows]

    @cached_property
    def has_prefix(self) -> bool:
        return self.query_lens != self.seq_lens


def score_bias(query_positions: Tensor, key_positions: Tensor, spec: AttentionSpec) -> Tensor:
    """What to add to the scores: [..., heads or 1, queries, keys], -inf where a key is hidden."""
    distance = (query_positions[..., :, None] - key_positions).unsqueeze(-3)
    bias = torch.zeros(distance.shape, device=distance.device)
    if spec.causal:
        bias.masked_fill_(distance < 0, -torch.inf)
    if spec.window is not None:
        bias.masked_fill_(distance.abs() >= spec.window, -torch.inf)
    if spec.alibi_slopes is not None:
        bias = bias - spec.alibi_slopes[:, None, None] * distance.abs()
    return bias


def from_cache(stored: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (stored.float() * scale).to(dtype) if stored.dtype == FP8 else stored


def finish(output: Tensor, spec: AttentionSpec) -> Tensor:
    return output if spec.output_scale is None else to_fp8(output, spec.output_scale)


def without_cudnn(device: torch.device) -> AbstractContextManager[Any]:
    """SDPA's default on an H100 is cuDNN, which spends some 50 ms planning for each new length."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
