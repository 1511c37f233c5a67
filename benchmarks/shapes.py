"""The shapes of real models, to be filled with random weights. They say nothing about text."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from minillm import LLM

FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "qwen3-0.6b": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128, True),
    "llama-3.2-1b": ("llama", 128_256, 2048, 8192, 16, 32, 8, 64, True),
    "llama-3.1-8b": ("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False),
}


def load_shape(name: str, draft: str | None = None, **options: Any) -> LLM:
    with tempfile.TemporaryDirectory() as scratch:
        for shape, values in SHAPES.items():
            config = dict(zip(FIELDS, values, strict=True), max_position_embeddings=16_384)
            Path(scratch, shape).mkdir()
            Path(scratch, shape, "config.json").write_text(json.dumps(config))
        if draft:
            options["speculative_config"] = {
                "model": Path(scratch, draft),
                "num_speculative_tokens": 4,
            }
        return LLM(Path(scratch, name), load_format="dummy", skip_tokenizer_init=True, **options)


def random_prompt(length: int) -> list[int]:
    """New ids on each call, so that no run finds another's in the prefix cache."""
    return random.choices(range(10_000), k=length)
