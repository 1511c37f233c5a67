"""The options of `LLM(...)`, checked before anything is loaded."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import torch

from minillm.engine.block_pool import BlockPool
from minillm.engine.scheduler import Scheduler
from minillm.inert import INERT_OPTIONS, without_inert
from minillm.ops import OP_NAMES
from minillm.ops.attention.dispatch import BACKENDS
from minillm.ops.table import FUSIONS, PARALLEL_OPS
from minillm.validation import (
    check_bool,
    check_choice,
    check_int,
    check_number,
    refuse,
    use_plain_numbers,
)

if TYPE_CHECKING:  # a feature is imported only when it is used
    from minillm.speculation.config import SpeculativeConfig
    from minillm.speculation.proposer import Proposer

DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
# The first three quantise a checkpoint as it loads. The others name what it is stored in already.
QUANTIZATIONS = (
    "fp8", "int8", "int4",
    "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin", "auto-round",
)  # fmt: skip
LONGEST_TIMEOUT = 24 * 60 * 60  # seconds


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md explains each. None means that it is chosen for the device or the model."""

    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    quantization: str | None = None
    seed: int | None = 0
    load_format: str = "auto"
    revision: str | None = None
    download_dir: str | os.PathLike[str] | None = None
    tokenizer: str | os.PathLike[str] | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    trust_special_tokens: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
    enforce_eager: bool | None = None
    async_scheduling: bool | None = None
    batch_invariant: bool = False
    speculative_config: Mapping[str, Any] | None = None
    tensor_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    distributed_timeout_seconds: float | None = None
    attention_backend: str = "auto"
    kernels: str = "auto"
    gather_before_matmul: bool = True
    cache_outputs: bool = True
    ops: Mapping[str, Callable[..., Any]] | None = None
    scheduler_cls: type[Scheduler] = Scheduler
    block_pool_cls: type[BlockPool] = BlockPool
    proposer: Proposer | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        given = without_inert(given, INERT_OPTIONS)
        known = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - known):
            close = get_close_matches(name, [*known, *INERT_OPTIONS], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(known)}"
            raise TypeError(f"minillm has no option {name!r}. {hint}")
        # These are vLLM's other ways to ask for the default.
        if given.get("max_model_len") in (-1, "auto"):
            del given["max_model_len"]
        for name in ("enable_prefix_caching", "block_size"):
            if name in given and given[name] is None:
                del given[name]
        return cls(**given)

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"):
            check_int(name, getattr(self, name), 1, optional=True)
        check_int("num_gpu_blocks_override", self.num_gpu_blocks_override, 1, optional=True)
        check_int("seed", self.seed, optional=True)
        check_int("block_size", self.block_size, 1)
        if self.block_size & (self.block_size - 1):
            refuse("block_size", "a power of two", self.block_size)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, open_low=True)
        for name in ("skip_tokenizer_init", "trust_special_tokens", "enable_prefix_caching"):
            check_bool(name, getattr(self, name))
        for name in ("gather_before_matmul", "cache_outputs", "batch_invariant"):
            check_bool(name, getattr(self, name))
        for name in ("enforce_eager", "async_scheduling"):
            check_bool(name, getattr(self, name), optional=True)
        if self.dtype not in DTYPES.values():
            check_choice("dtype", self.dtype, ["auto", *DTYPES])
        if self.quantization is not None:
            check_choice("quantization", self.quantization, QUANTIZATIONS)
        check_choice("load_format", self.load_format, ["auto", "safetensors", "dummy"])
        check_choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "fp8", "fp8_e4m3"])
        able = [name for name, backend in BACKENDS.items() if "prefix" in backend.features]
        check_choice("attention_backend", self.attention_backend, ["auto", *able])
        check_choice("kernels", self.kernels, ["auto", "torch", "triton"])
        self._check_sources()
        self._check_ranks()
        self._check_swapped_parts()
        self.speculation()  # which raises if its options are wrong

    def _check_sources(self) -> None:
        for name in ("revision", "tokenizer_revision"):
            value = getattr(self, name)
            if not isinstance(value, str | None) or value == "":
                refuse(name, "a branch, a tag or a commit's hash", value)
        if not isinstance(self.download_dir, str | os.PathLike | None):
            refuse("download_dir", "a folder", self.download_dir)
        if self.skip_tokenizer_init and self.names_a_tokenizer:
            raise ValueError("skip_tokenizer_init=True loads no tokenizer, so do not name one")

    def _check_ranks(self) -> None:
        check_int("tensor_parallel_size", self.tensor_parallel_size, 1)
        backends = ["mp", "external_launcher"]
        if self.tensor_parallel_size == 1:
            backends.append("uni")
        backend = self.distributed_executor_backend
        if backend is not None:
            check_choice("distributed_executor_backend", backend, backends)
        timeout = self.distributed_timeout_seconds
        if timeout is not None:
            check_number("distributed_timeout_seconds", timeout, 1, LONGEST_TIMEOUT)

    def _check_swapped_parts(self) -> None:
        if not isinstance(self.ops, Mapping | None):
            refuse("ops", "a dict from an operation's name to a function", self.ops)
        for name, function in (self.ops or {}).items():
            check_choice("each name in ops", name, OP_NAMES + PARALLEL_OPS)
            if name in PARALLEL_OPS and self.tensor_parallel_size == 1:
                raise ValueError(f"ops[{name!r}] needs a tensor_parallel_size of 2 or more")
            if not callable(function):
                refuse(f"ops[{name!r}]", "a function", function)
            # The LM head and its norm call these two, whatever a layer does.
            parts = set(FUSIONS.get(name, {}).values()) - {"rms_norm", "linear"}
            hidden = parts & (self.ops or {}).keys()
            if hidden:
                raise ValueError(
                    f"ops[{name!r}] contains {min(hidden)!r}, so replace only one of them"
                )
        if "attention" in (self.ops or {}) and self.attention_backend != "auto":
            raise ValueError("give either ops['attention'] or attention_backend, not both")
        for name, base in (("scheduler_cls", Scheduler), ("block_pool_cls", BlockPool)):
            value = getattr(self, name)
            if not (isinstance(value, type) and issubclass(value, base)):
                refuse(name, f"a subclass of minillm.engine.{base.__name__}", value)

    @property
    def names_a_tokenizer(self) -> bool:
        return self.tokenizer is not None or self.tokenizer_revision is not None

    @property
    def has_own_product(self) -> bool:
        """Whether one of the user's ops multiplies by a weight matrix."""
        return bool({"linear", "norm_linear", "experts"} & set(self.ops or {}))

    def speculation(self) -> SpeculativeConfig | None:
        """`speculative_config` and `proposer`, checked. None if nothing drafts."""
        if self.speculative_config is None and self.proposer is None:
            return None
        from minillm.speculation.config import SpeculativeConfig

        return SpeculativeConfig.parse(self.speculative_config, self.proposer)
