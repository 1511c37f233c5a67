"""The machine, the model, and engines as far as a lesson has built them."""

import importlib.util
import os
import sys
import warnings
from typing import Any

import torch

from minillm.course.tiny import tiny_model
from minillm.devices import pick_device
from minillm.flags import DEFAULT_MODEL
from minillm.llm import LLM

DEVICE = torch.device(pick_device().type)
HAS_GPU = DEVICE.type == "cuda"
HAS_TRITON = importlib.util.find_spec("triton") is not None

# The options that turn a lesson's step off, by the lesson that turns it on.
SWITCHES: dict[int, dict[str, Any]] = {
    2: {"enable_prefix_caching": False},
    4: {"gather_before_matmul": False},
    6: {"kernels": "torch"},
    7: {"cache_outputs": False},
    8: {"attention_backend": "loop"},
    9: {"enforce_eager": True, "async_scheduling": False},
}
LESSON_CONTEXT = 1024  # a small pool, so that a lesson can hold several engines


def prepare_process() -> None:
    # With no notebook widgets, a download's progress bar is plain text, which is fine.
    warnings.filterwarnings("ignore", message="IProgress not found")
    if not HAS_GPU and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")


def model_name() -> str:
    """What MINILLM_MODEL names, by default SmolLM2-135M-Instruct. "tiny" needs no network."""
    name = os.environ.get("MINILLM_MODEL") or DEFAULT_MODEL
    return str(tiny_model()) if name == "tiny" else name


def load(lesson: int, model: str | os.PathLike[str] | None = None, **options: Any) -> LLM:
    """An engine in float32 with the steps of later lessons off. `options` override anything."""
    chosen: dict[str, Any] = {"dtype": "float32", "max_num_seqs": 32}
    for later, switches in SWITCHES.items():
        if later > lesson:
            chosen |= switches
    if "attention" in (options.get("ops") or {}):
        chosen.pop("attention_backend", None)
    capacity = options.get("num_gpu_blocks_override", LESSON_CONTEXT) * options.get(
        "block_size", 16
    )
    chosen["max_model_len"] = min(LESSON_CONTEXT, capacity)
    return LLM(model or model_name(), **chosen | options)
