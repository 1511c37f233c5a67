"""What each backend supports, and the choice among them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.ops.attention.fused import fused_attention
from minillm.ops.attention.interface import AttentionSpec, Batch
from minillm.ops.attention.loop import loop_attention
from minillm.ops.attention.padded import one_call, padded_attention
from minillm.ops.attention.paged import triton_attention
from minillm.ops.kv_cache import FP8, KVCache
from minillm.ops.triton_support import why_no_triton
from minillm.validation import check_choice
from minillm_kernels.card import card_of


class Backend(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, KVCache, Batch, AttentionSpec], Tensor]
    features: frozenset[str]


# Every backend takes grouped heads, any scale and an FP8 output, so those are not listed.
PAGED = frozenset({"prefix", "window", "fp8_cache"})
UNPAGED = frozenset({"non_causal", "value_dim", "uncached_keys"})
EVERYTHING = PAGED | UNPAGED | {"alibi"}
BACKENDS = {
    "triton": Backend(triton_attention, PAGED),
    "fused": Backend(fused_attention, UNPAGED),
    "batched": Backend(partial(padded_attention, attend=one_call), EVERYTHING),
    "loop": Backend(loop_attention, EVERYTHING),
    "padded": Backend(padded_attention, EVERYTHING),
}
BACKEND_NAMES = tuple(BACKENDS)
MOST_PADDING = 4  # times the real scores; beyond it, a call per sequence is cheaper
MOST_PADDED_KEYS = 2**16  # bounds the copy that padding makes


def features_of(cache: KVCache, has_prefix: bool, spec: AttentionSpec) -> frozenset[str]:
    used = {
        "prefix": has_prefix,
        "window": spec.window is not None,
        "fp8_cache": cache.keys.dtype == FP8,
        "non_causal": not spec.causal,
        "value_dim": cache.values.shape[-1] != cache.keys.shape[-1],
        "uncached_keys": not spec.new_keys_cached,
        "alibi": spec.alibi_slopes is not None,
    }
    return frozenset(name for name, is_used in used.items() if is_used)


class Attention:
    """Calls the backend that was named or, for "auto", the first in BACKENDS that fits."""

    def __init__(self, backend: str = "auto", *, allow_triton: bool = True) -> None:
        check_choice("backend", backend, ["auto", *BACKENDS])
        self.backend = backend
        self.allow_triton = allow_triton

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        batch: Batch,
        spec: AttentionSpec,
    ) -> Tensor:
        call = (self, spec, cache.keys.dtype, cache.values.shape)
        if call not in batch.memo:  # the layers of a step share the answer
            features = features_of(cache, batch.has_prefix, spec)
            name, _ = self.choose(features, query.device, query.dtype, batch)
            batch.memo[call] = BACKENDS[name]
        return batch.memo[call].attend(query, key, value, cache, batch, spec)

    def explain(self, query: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec) -> str:
        """Which backend these arguments get, and why not those ahead of it."""
        features = features_of(cache, batch.has_prefix, spec)
        name, declined = self.choose(features, query.device, query.dtype, batch)
        return "; ".join([name, *(f"not {other}: {why}" for other, why in declined.items())])

    def choose(
        self,
        features: frozenset[str],
        device: torch.device,
        dtype: torch.dtype,
        batch: Batch | None = None,
    ) -> tuple[str, dict[str, str]]:
        """A backend's name, and the reason for passing over each one ahead of it."""
        if self.backend != "auto":
            why = why_unable(self.backend, features, device, dtype)
            if why:
                raise ValueError(f"the {self.backend!r} attention backend cannot run this: {why}")
            return self.backend, {}
        declined = {}
        for name in BACKENDS:
            why = self._why_unwise(name, device, batch) or why_unable(name, features, device, dtype)
            if why is None:
                break
            declined[name] = why
        return name, declined

    def _why_unwise(self, name: str, device: torch.device, batch: Batch | None) -> str | None:
        if name == "triton" and not self.allow_triton:
            return "the engine runs PyTorch's kernels"
        if name == "triton" and device.type != "cuda":
            return "there is no GPU"
        if name == "batched" and batch is not None:
            keys = len(batch.seq_lens) * max(batch.seq_lens)
            real = sum(q * k for q, k in zip(batch.query_lens, batch.seq_lens, strict=True))
            if max(batch.query_lens) > max(batch.decode_width, 8):
                return "long queries would need a large mask"
            if keys > MOST_PADDED_KEYS or keys * max(batch.query_lens) > MOST_PADDING * real:
                return "padding would cost more than it saves"
        return None


def why_unable(
    name: str, features: frozenset[str], device: torch.device, dtype: torch.dtype
) -> str | None:
    missing = features - BACKENDS[name].features
    if missing:
        return f"it lacks {', '.join(sorted(missing))}"
    if name != "triton":
        return None
    if "fp8_cache" in features and not card_of(device).has_fp8:
        return "Triton's FP8 needs a GPU of compute capability 8.9"
    return why_no_triton(device, dtype)
