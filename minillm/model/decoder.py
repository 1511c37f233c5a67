"""One decoder for every family. It holds weights, and is told which operations to call.

It works on the tokens of many sequences laid end to end, with no batch dimension and no padding.
Only attention needs to know where one sequence ends.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from minillm.model.blocks import MakeMlp, Norm, ResidualStream, SelfAttention, plain_mlp
from minillm.model.config import ModelConfig
from minillm.model.loader import Loader
from minillm.model.rope import rope_table
from minillm.ops import Ops
from minillm.ops.attention import Batch, KVCache


class Layer:
    def __init__(self, loader: Loader, config: ModelConfig, index: int, make_mlp: MakeMlp) -> None:
        name = f"model.layers.{index}"
        hidden = config.hidden_size
        mlp_norm = "post_attention_layernorm"
        if config.family.output_norms:
            # Gemma uses the usual name for the norm of attention's output.
            mlp_norm = "pre_feedforward_layernorm"

        self.rope_name = config.layer_ropes[index]
        self.attention_norm = Norm(loader, f"{name}.input_layernorm", hidden, config.norm_eps)
        self.attention = SelfAttention(loader, config, name, config.layer_types[index])
        self.mlp_norm = Norm(loader, f"{name}.{mlp_norm}", hidden, config.norm_eps)
        self.mlp = make_mlp(loader, config, index)

    def __call__(
        self, ops: Ops, stream: ResidualStream, rotation: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        normed = stream.normed(self.attention_norm)
        stream.add(self.attention(ops, normed, rotation, cache, batch))
        normed = stream.normed(self.mlp_norm)
        stream.add(self.mlp(ops, normed, batch))


class Decoder:
    def __init__(self, loader: Loader, config: ModelConfig, make_mlp: MakeMlp = plain_mlp) -> None:
        hidden = config.hidden_size
        self.config = config
        # A wrapper's config ties them by default, even where the text model has a head of its own.
        self.embeddings, self.lm_head = loader.embeddings_and_head(
            config.vocab_size, hidden, config.tied, may_differ=config.is_wrapped
        )
        self.layers = [Layer(loader, config, index, make_mlp) for index in range(config.num_layers)]
        self.final_norm = Norm(loader, "model.norm", hidden, config.norm_eps)
        loader.weights.finish()
        self.named_weights = loader.slices
        self.is_quantized = loader.take_quantized is not None
        self.device = self.embeddings.device
        self.dtype = self.embeddings.dtype
        self.embedding_scale = config.embedding_scale
        if config.family.scaled_embeddings:
            # Gemma was trained with this factor rounded to the model's dtype.
            self.embedding_scale = torch.tensor(self.embedding_scale).to(self.dtype).item()
        self.rope_tables: dict[str, Tensor] = {}

    def set_context(self, num_positions: int) -> None:
        """Make RoPE's tables. Do so before capturing any graph, which holds their addresses."""
        self.rope_tables.clear()
        for name, rope in self.config.ropes.items():
            table = rope_table(rope, self.config.head_dim, num_positions)
            self.rope_tables[name] = table.to(self.device)

    def __call__(self, ops: Ops, token_ids: Tensor, caches: list[KVCache], batch: Batch) -> Tensor:
        """From token_ids [tokens] to hidden states [tokens, hidden]."""
        embeddings = self.embeddings.index_select(0, token_ids)
        if self.embedding_scale != 1:
            embeddings = embeddings * self.embedding_scale
        rotations = {
            name: table.index_select(1, batch.positions) for name, table in self.rope_tables.items()
        }
        stream = ResidualStream(embeddings)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer(ops, stream, rotations[layer.rope_name], cache, batch)
        return stream.hidden_states()

    def logits(self, ops: Ops, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, hidden] to [tokens, vocabulary]: the widest product, so pass few tokens."""
        normed = self.final_norm(ops, hidden)
        if self.config.logits_scale != 1:
            normed = normed * self.config.logits_scale  # far fewer numbers than the logits have
        if out is None:
            return ops.linear(normed, self.lm_head, None)
        return ops.linear_into(normed, self.lm_head, out)

    def copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        """In place, so that CUDA graphs, which hold the weights' addresses, stay valid."""
        for name, tensor in weights.items():
            for place in self.named_weights[name]:
                place.copy_(tensor)

    def close(self) -> None:
        """Let go of the weights, even if a traceback still refers to the decoder."""
        self.layers.clear()
        self.named_weights.clear()
        self.rope_tables.clear()
        del self.embeddings
        del self.lm_head
