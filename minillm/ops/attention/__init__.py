"""Attention: one interface, several backends, and a dispatcher that picks among them."""

from minillm.ops.attention.dispatch import Attention
from minillm.ops.attention.interface import AttentionSpec, Batch
from minillm.ops.kv_cache import KVCache

__all__ = ["Attention", "AttentionSpec", "Batch", "KVCache"]
