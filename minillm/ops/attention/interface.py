"""What every attention backend is given.

A backend is `attend(query, key, value, cache, batch, spec)`. The query is [tokens, heads, dim] and
the key and value are [tokens, kv_heads, dim], for the step's new tokens, sequence after sequence.
It returns [tokens, heads, value_dim] and never writes to the cache. `batch` says where the
sequences are: see `minillm.ops.batch`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minillm.ops.batch import Batch as Batch
from minillm.ops.kv_cache import FP8, to_fp8


class AttentionSpec(NamedTuple):
    scale: float  # multiplies the scores: dim ** -0.5, times any extra factor
    causal: bool = True
    window: int | None = None  # a query sees keys less than this far away, its own included
    alibi_slopes: Tensor | None = None  # [heads]: a score loses slope * distance
    new_keys_cached: bool = True  # if not, the cache has only the prefix, and stays so
    output_scale: float | None = None  # if given, the output is FP8, divided by this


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
