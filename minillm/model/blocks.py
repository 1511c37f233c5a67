"""The two blocks of a layer, attention and the MLP, and the pieces that they are made of.

A layer computes `x = x + attention(norm(x))` and then `x = x + mlp(norm(x))`. In a decode step the
adds and the norms are so small that launching them costs more than computing them. So both are put
off: `ResidualStream.add` only notes what is to be added, and `ResidualStream.normed` only notes
which norm is wanted. The block's first product then does all three, in `ops.norm_linear`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.model.config import ModelConfig
from minillm.model.loader import Loader
from minillm.model.rope import feature_order
from minillm.ops import Ops
from minillm.ops.attention import AttentionSpec, Batch, KVCache


class Norm:
    def __init__(self, loader: Loader, name: str, size: int, eps: float) -> None:
        self.weight = loader.vector({f"{name}.weight": size})
        self.eps = eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class ResidualStream:
    """The hidden states on their way through the layers, kept as `residual + update`."""

    def __init__(self, embeddings: Tensor) -> None:
        self.residual: Tensor | None = None  # [tokens, hidden]
        self.update: Tensor | None = embeddings  # [tokens, hidden]; None once it has been added

    def normed(self, norm: Norm) -> Normed:
        return Normed(self, norm)

    def add(self, update: Tensor) -> None:
        if self.update is not None:  # no product has taken care of the last one
            self.residual = self.hidden_states()
        self.update = update

    def hidden_states(self) -> Tensor:
        assert self.update is not None, "a block's output has not been added"
        return self.update if self.residual is None else self.update + self.residual


class Normed(NamedTuple):
    """The norm of a residual stream, not yet computed."""

    stream: ResidualStream
    norm: Norm

    def compute(self, ops: Ops) -> Tensor:
        """For a block that needs the norm itself, and not just one product of it."""
        stream, norm = self
        assert stream.update is not None, "this norm has been used already"
        if stream.residual is None:
            x = norm(ops, stream.update)
            stream.residual = stream.update
        else:
            x, stream.residual = ops.add_rms_norm(
                stream.update, stream.residual, norm.weight, norm.eps
            )
        stream.update = None
        return x


class Linear:
    """One or more of the checkpoint's projections, stacked so that one product does them all."""

    def __init__(
        self,
        loader: Loader,
        num_inputs: int,
        num_outputs: dict[str, int],
        has_bias: bool,
        order: Tensor | None = None,  # of the outputs, if not the checkpoint's
    ) -> None:
        weights = {f"{name}.weight": size for name, size in num_outputs.items()}
        biases = {f"{name}.bias": size for name, size in num_outputs.items()}
        is_single = len(weights) == 1 and not has_bias
        assert order is None or is_single, "only a single matrix can be reordered"
        self.weight = loader.matrix(weights, num_inputs, order)
        self.bias = loader.vector(biases) if has_bias else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def of_normed(self, ops: Ops, normed: Normed, gate: str | None = None) -> Tensor:
        """The pending add, the norm, this product and any gate, as one operation."""
        stream, norm = normed
        assert stream.update is not None, "this norm has been used already"
        product, stream.residual = ops.norm_linear(
            stream.update, stream.residual, norm.weight, norm.eps, self.weight, self.bias, gate
        )
        stream.update = None
        return product


class SelfAttention:
    def __init__(self, loader: Loader, config: ModelConfig, layer: str, layer_type: str) -> None:
        name = f"{layer}.self_attn"
        hidden = config.hidden_size
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        qkv_sizes = {f"{name}.q_proj": q_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        if config.family.stacked_on_disk:
            qkv_sizes = {f"{name}.qkv_proj": q_size + 2 * kv_size}

        self.head_dim = config.head_dim
        self.head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self.eps = config.norm_eps
        self.queries_may_grow = config.family.query_growth is not None  # see rope_table
        self.spec = AttentionSpec(scale=config.attention_scale, window=config.window_of(layer_type))
        self.key_scale = loader.weights.take_scale(f"{name}.k_scale")
        self.value_scale = loader.weights.take_scale(f"{name}.v_scale")
        self.qkv_proj = Linear(loader, hidden, qkv_sizes, config.qkv_bias, qkv_order(config))
        self.qk_norm_weights = None
        if config.family.qk_norm:
            q_norm = loader.vector({f"{name}.q_norm.weight": config.head_dim})
            k_norm = loader.vector({f"{name}.k_norm.weight": config.head_dim})
            self.qk_norm_weights = (q_norm, k_norm)
        self.o_proj = Linear(loader, q_size, {f"{name}.o_proj": hidden}, config.output_bias)
        self.output_norm = None
        if config.family.output_norms:
            self.output_norm = Norm(loader, f"{layer}.post_attention_layernorm", hidden, self.eps)

    def __call__(
        self, ops: Ops, normed: Normed, rotation: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        qkv = self.qkv_proj.of_normed(ops, normed)
        heads = qkv.view(qkv.shape[0], -1, self.head_dim)
        query, key, value = heads.split_with_sizes(self.head_counts, dim=1)  # [tokens, heads, dim]
        # `rotation` is cosines and sines. In one family a third plane lengthens the late queries.
        if self.queries_may_grow and len(rotation) == 3:
            query.mul_(rotation[2])
            rotation = rotation[:2]
        query, key = ops.rope_and_cache(
            query, key, value, rotation, cache, batch.slots, self.qk_norm_weights, self.eps
        )
        attended = ops.attention(query, key, value, cache, batch, self.spec)
        output = self.o_proj(ops, attended.flatten(1))  # [tokens, hidden]
        output = ops.all_reduce(output)  # which does nothing without tensor parallelism
        return self.output_norm(ops, output) if self.output_norm else output


def qkv_order(config: ModelConfig) -> Tensor | None:
    """The order that `ops.rope` needs of QKV's outputs, if only part of each head turns."""
    num_turned = 2 * max(len(rope.frequencies) for rope in config.ropes.values())
    if num_turned in (0, config.head_dim):
        return None
    num_heads = config.num_heads + 2 * config.num_kv_heads
    order = torch.arange(num_heads * config.head_dim).view(num_heads, config.head_dim)
    queries_and_keys = order[: -config.num_kv_heads]
    queries_and_keys[:] = queries_and_keys[:, feature_order(config.head_dim, num_turned)]
    return order.flatten()


class Mlp:
    def __init__(self, loader: Loader, config: ModelConfig, layer: str) -> None:
        name = f"{layer}.mlp"
        hidden = config.hidden_size
        inner = config.intermediate_size
        gate_up_sizes = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        if config.family.stacked_on_disk:
            gate_up_sizes = {f"{name}.gate_up_proj": 2 * inner}

        self.gate = config.gate
        self.gate_up_proj = Linear(loader, hidden, gate_up_sizes, config.mlp_bias)
        self.down_proj = Linear(loader, inner, {f"{name}.down_proj": hidden}, config.mlp_bias)
        self.output_norm = None
        if config.family.output_norms:
            norm_name = f"{layer}.post_feedforward_layernorm"
            self.output_norm = Norm(loader, norm_name, hidden, config.norm_eps)

    def __call__(self, ops: Ops, normed: Normed, batch: Batch) -> Tensor:
        gated = self.gate_up_proj.of_normed(ops, normed, self.gate)  # [tokens, intermediate]
        output = self.down_proj(ops, gated)  # [tokens, hidden]
        output = ops.all_reduce(output)  # which does nothing without tensor parallelism
        return self.output_norm(ops, output) if self.output_norm else output


# A plain MLP ignores the batch. A mixture of experts reads from it which tokens are padding.
MlpBlock = Callable[[Ops, Normed, Batch], Tensor]
MakeMlp = Callable[[Loader, ModelConfig, int], MlpBlock]  # for the layer with this index


def plain_mlp(loader: Loader, config: ModelConfig, index: int) -> MlpBlock:
    return Mlp(loader, config, f"model.layers.{index}")
