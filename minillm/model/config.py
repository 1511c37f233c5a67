"""A checkpoint's config.json, reduced to what the decoder needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minillm.model.files import read_json
from minillm.model.rope import check_rope
from minillm.validation import check_choice, check_int, check_number

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
GATES = {"silu": "silu_and_mul", "gelu_pytorch_tanh": "gelu_and_mul"}
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    attention_scale: float
    gate: str  # the name of the gated activation's op
    layer_types: list[str]  # "full_attention" or "sliding_attention", for each layer
    window: int | None  # of the sliding layers
    rope: dict[str, dict[str, Any]]  # by layer type
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    gemma: bool  # scaled embeddings, Gemma's form of RMSNorm, and norms after each sub-layer too
    tied: bool  # the LM head is the embedding matrix
    eos_token_ids: list[int]

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    generation = folder / "generation_config.json"
    eos = read_json(generation).get("eos_token_id") if generation.exists() else None
    eos, eos_file = (raw.get("eos_token_id"), path) if eos is None else (eos, generation)
    eos_ids = eos if isinstance(eos, list) else [] if eos is None else [eos]
    for token_id in eos_ids:
        check_int(f"{eos_file}: eos_token_id", token_id)
    try:
        check_supported(raw)
        return from_transformers(with_defaults(raw), eos_ids)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def check_supported(raw: dict[str, Any]) -> None:
    family = str(raw.get("model_type"))
    named = raw.get("architectures") or [ARCHITECTURES.get(family)]
    if family not in ARCHITECTURES or ARCHITECTURES[family] not in named:
        raise ValueError(
            f"unsupported architecture {named[0]} (model_type {family!r}). "
            f"minillm runs {', '.join(ARCHITECTURES.values())}"
        )
    for name in ("quantization_config", "quantization"):  # the second is MLX's
        if raw.get(name):
            raise ValueError(f"it sets {name}, but minillm does not run quantised weights")
    for name in UNSUPPORTED:
        if raw.get(name):
            raise ValueError(f"it sets {name}, which minillm does not support")
    for name in SIZES:
        check_int(name, raw.get(name), 1, optional=name not in raw)


def with_defaults(raw: dict[str, Any]) -> Any:
    """transformers knows each family's defaults, and updates the layout that version 4 saved."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise many types
        raise ValueError(f"transformers refuses it: {error}") from error


def from_transformers(hf: Any, eos_ids: list[int]) -> ModelConfig:
    family, gemma = hf.model_type, hf.model_type == "gemma3_text"
    activation = hf.hidden_activation if gemma else hf.hidden_act
    check_choice("the activation", activation, GATES)
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    check_int("num_key_value_heads", hf.num_key_value_heads, 1)
    check_number("rms_norm_eps", hf.rms_norm_eps, 0, 1)
    if hf.num_attention_heads % hf.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    window = None if family == "llama" else hf.sliding_window
    if family == "llama" or not getattr(hf, "layer_types", None):  # Mistral's may have none
        layer_types = ["sliding_attention" if window else "full_attention"] * hf.num_hidden_layers
    else:
        layer_types = list(hf.layer_types)
    if "sliding_attention" in layer_types or family == "mistral":
        check_int("sliding_window", window, 1, optional="sliding_attention" not in layer_types)
    rope = {kind: hf.rope_parameters[kind] if gemma else hf.rope_parameters for kind in layer_types}
    for kind, parameters in rope.items():
        check_choice("each of layer_types", kind, ["full_attention", "sliding_attention"])
        check_rope(parameters)
    attention_bias = family not in ("mistral", "qwen2") and hf.attention_bias
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        max_positions=hf.max_position_embeddings,
        norm_eps=hf.rms_norm_eps,
        attention_scale=(hf.query_pre_attn_scalar if gemma else head_dim) ** -0.5,
        gate=GATES[activation],
        layer_types=layer_types,
        window=window,
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and hf.mlp_bias,
        qk_norm=gemma or family == "qwen3",
        gemma=gemma,
        tied=hf.tie_word_embeddings,
        eos_token_ids=eos_ids,
    )
