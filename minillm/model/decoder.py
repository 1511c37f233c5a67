"""One decoder for Llama, Mistral, Qwen and Gemma.

It works on the tokens of many sequences laid end to end, with no batch dimension and no padding.
Only attention needs to know where one sequence ends.
"""

import torch
from torch import Tensor

from minillm.model.config import ModelConfig
from minillm.model.rope import rope_table
from minillm.model.weights import Weights
from minillm.ops import Ops
from minillm.ops.attention import AttentionSpec, Batch, KVCache


class Linear:
    """One or more of the checkpoint's matrices, stacked so that a single product does them all."""

    def __init__(
        self, ops: Ops, weights: Weights, inputs: int, outputs: dict[str, int], bias: bool
    ) -> None:
        def stack(suffix: str, *shape: int) -> Tensor:
            parts = [weights.take(name + suffix, size, *shape) for name, size in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        self.ops = ops
        self.weight = ops.lay_out(stack(".weight", inputs))
        self.bias = stack(".bias") if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class Norm:
    def __init__(
        self, ops: Ops, weights: Weights, config: ModelConfig, name: str, width: int
    ) -> None:
        self.ops, self.eps = ops, config.norm_eps
        self.weight = weights.take(f"{name}.weight", width)
        self.form = {"gemma": True} if config.gemma else {}

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, **self.form)

    def into(
        self, linear: Linear, x: Tensor, residual: Tensor | None, gate: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """gate(linear(norm(x + residual))), and that sum."""
        matrix = linear.weight, linear.bias
        return self.ops.norm_linear(x, residual, self.weight, self.eps, *matrix, gate, **self.form)


class Layer:
    def __init__(self, ops: Ops, weights: Weights, config: ModelConfig, index: int) -> None:
        prefix = f"model.layers.{index}."
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        q, kv = config.num_heads * dim, config.num_kv_heads * dim

        def linear(part: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            named = {f"{prefix}{part}.{name}": size for name, size in outputs.items()}
            return Linear(ops, weights, inputs, named, bias)

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm(ops, weights, config, prefix + name, width)

        self.ops, self.form = ops, {"gemma": True} if config.gemma else {}
        self.gate, self.eps, self.head_dim = config.gate, config.norm_eps, dim
        self.head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self.layer_type = config.layer_types[index]
        window = config.window if self.layer_type == "sliding_attention" else None
        self.spec = AttentionSpec(scale=config.attention_scale, window=window)
        self.kv_scales = [weights.take_scale(f"{prefix}self_attn.{x}_scale") for x in "kv"]

        self.attention_norm = norm("input_layernorm")
        self.qkv = linear("self_attn", hidden, config.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv)
        self.qk_weights = None
        if config.qk_norm:
            self.qk_weights = (
                norm("self_attn.q_norm", dim).weight,
                norm("self_attn.k_norm", dim).weight,
            )
        self.project = linear("self_attn", q, config.output_bias, o_proj=hidden)
        self.gate_up = linear("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = linear("mlp", inner, config.mlp_bias, down_proj=hidden)
        self.mlp_norm = norm("post_attention_layernorm")
        self.after_attention = self.after_mlp = None
        if config.gemma:  # whose post_attention_layernorm really does follow attention
            self.after_attention, self.mlp_norm = self.mlp_norm, norm("pre_feedforward_layernorm")
            self.after_mlp = norm("post_feedforward_layernorm")

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor, cache: KVCache, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """x and residual: [tokens, hidden]. Each add is left to the next norm, which fuses it."""
        x, residual = self.attention_norm.into(self.qkv, x, residual)
        heads = x.view(x.shape[0], -1, self.head_dim)
        query, key, value = heads.split_with_sizes(self.head_counts, dim=1)  # [tokens, heads, dim]
        query, key = self.ops.rope_and_cache(
            query, key, value, rotation, cache, batch.slots, self.qk_weights, self.eps, **self.form
        )
        x = self.project(self.ops.attention(query, key, value, cache, batch, self.spec).flatten(1))
        if self.after_attention:
            x = self.after_attention(x)

        x, residual = self.mlp_norm.into(self.gate_up, x, residual, self.gate)
        x = self.down(x)
        if self.after_mlp:
            x = self.after_mlp(x)
        return x, residual


class Decoder:
    def __init__(self, ops: Ops, weights: Weights, config: ModelConfig, num_positions: int) -> None:
        self.ops, self.config = ops, config
        shape = config.vocab_size, config.hidden_size
        self.embeddings = weights.take("model.embed_tokens.weight", *shape)
        if config.tied:
            weights.check_tied("lm_head.weight", self.embeddings)
        self.lm_head = ops.lay_out(
            self.embeddings if config.tied else weights.take("lm_head.weight", *shape)
        )
        self.layers = [Layer(ops, weights, config, index) for index in range(config.num_layers)]
        self.final_norm = Norm(ops, weights, config, "model.norm", config.hidden_size)
        weights.finish()
        # Gemma was trained with this factor rounded to the model's dtype.
        self.embedding_scale = torch.tensor(config.hidden_size**0.5).to(weights.dtype).item()
        self.rope_tables = {
            layer_type: rope_table(parameters, config.head_dim, num_positions).to(weights.device)
            for layer_type, parameters in config.rope.items()
        }

    def __call__(
        self, token_ids: Tensor, positions: Tensor, caches: list[KVCache], batch: Batch
    ) -> Tensor:
        """From token_ids and positions, both [tokens], to hidden states [tokens, hidden]."""
        x, residual = self.embeddings.index_select(0, token_ids), None
        if self.config.gemma:
            x = x * self.embedding_scale
        rotations = {k: table.index_select(1, positions) for k, table in self.rope_tables.items()}
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, rotations[layer.layer_type], cache, batch)
        assert residual is not None
        return x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary]: the widest product of all, so pass few rows."""
        return self.ops.linear(self.final_norm(hidden), self.lm_head, None)
