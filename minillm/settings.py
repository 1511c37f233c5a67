"""What will compute an engine's steps, and why. It is all decided before any weight is read.

An option that names something gets it, or an error. "auto" takes the fastest thing that works, and
on a GPU warns if that is not the usual one.
"""

import logging
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from minillm.devices import pick_dtype
from minillm.engine.audit import is_swapped
from minillm.model.config import ModelConfig
from minillm.ops import packing
from minillm.ops.attention import Attention
from minillm.ops.attention.dispatch import why_unable
from minillm.ops.attention.paged import why_attention_fails
from minillm.ops.kv_cache import FP8
from minillm.ops.output_cache import OutputCache
from minillm.ops.table import TORCH_OPS, Ops, make_ops
from minillm.ops.triton_support import why_no_triton
from minillm.options import Options
from minillm.runner.shapes import PREFILL_TOKENS, prefill_sizes
from minillm.runner.transfer import running_on
from minillm_kernels.card import card_of

logger = logging.getLogger("minillm")
CACHED_OUTPUT_TOKENS = 512  # enough for any decode step of the default sizes


class Choice(NamedTuple):
    is_on: bool
    why: str

    def __bool__(self) -> bool:
        return self.is_on


@dataclass(frozen=True, kw_only=True)
class Settings:
    options: Options
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    is_quantized: bool  # some weights of the model or of its draft are
    triton_kernels: Choice
    triton_attention: Choice
    graphs: Choice
    prefill_sizes: tuple[int, ...]  # the numbers of tokens that get a graph
    packing: Choice
    running_ahead: Choice
    drafting_ahead: Choice
    ranks: str = ""  # with tensor parallelism, which of them this is, in words

    @property
    def finds_cohorts(self) -> bool:
        """Attention sums a cohort's shared prefix in another order, which changes the last bits."""
        return not self.options.batch_invariant

    def kernels(self) -> Ops:
        """The fastest of minillm's own operations."""
        ops = TORCH_OPS
        if self.triton_kernels:
            from minillm.ops.triton_table import triton_ops  # which needs Triton installed

            ops = triton_ops(
                products=self.device.type == "cuda",  # a CPU has products of its own
                cache_write=self.cache_dtype != FP8 or card_of(self.device).has_fp8,
            )
        if self.options.batch_invariant:
            from minillm.invariance import with_fixed_order

            ops = with_fixed_order(ops)
        else:
            backend = self.options.attention_backend
            attention = Attention(backend, allow_triton=self.triton_attention.is_on)
            ops = replace(ops, attention=attention)
        if self.is_quantized and self.triton_kernels and self.device.type == "cuda":
            from minillm.quantization.products import with_quantized_products

            ops = with_quantized_products(ops, fixed_order=self.options.batch_invariant)
        return ops

    def ops_for(self, config: ModelConfig) -> Ops:
        caches_outputs = self.options.cache_outputs
        return make_ops(
            self.kernels(),
            output_cache=OutputCache(CACHED_OUTPUT_TOKENS) if caches_outputs else None,
            replaced=self.options.ops or {},
            gemma=config.family.gemma_norms,
        )


def choose_settings(options: Options, device: torch.device, configs: list[ModelConfig]) -> Settings:
    """`configs` are of the model and of any draft model."""
    dtype = pick_dtype(options.dtype, device, configs[0].family.overflows_float16)
    cache_dtype = dtype if options.kv_cache_dtype == "auto" else FP8
    if options.batch_invariant:
        from minillm.invariance import why_not_invariant

        obstacle = why_not_invariant(options, device, dtype, configs)
        if obstacle:
            raise ValueError(f"batch_invariant=True cannot be honoured: {obstacle}")
    kernels = choose_kernels(options, device, dtype)
    is_quantized = bool(options.quantization or any(config.quantization for config in configs))
    if is_quantized and kernels and device.type == "cuda":
        from minillm.quantization.checks import check_card

        check_card(options.quantization, configs, device)
    attention = choose_attention(options, kernels, device, dtype, cache_dtype, configs)
    graphs = choose_graphs(options, device, kernels, attention)
    if graphs and any(config.experts for config in configs):
        from minillm.experts.checks import check_graphs_can_hold

        check_graphs_can_hold(options.ops or {})
    running_ahead = choose_running_ahead(options, device)
    return Settings(
        options=options,
        device=device,
        dtype=dtype,
        cache_dtype=cache_dtype,
        is_quantized=is_quantized,
        triton_kernels=kernels,
        triton_attention=attention,
        graphs=graphs,
        # Without the gather, each graph would keep logits for all of its tokens.
        prefill_sizes=prefill_sizes(configs[0]) if options.gather_before_matmul else PREFILL_TOKENS,
        packing=choose_packing(options, device, dtype),
        running_ahead=running_ahead,
        drafting_ahead=choose_drafting_ahead(options, graphs, running_ahead),
    )


def choose_kernels(options: Options, device: torch.device, dtype: torch.dtype) -> Choice:
    if options.kernels == "torch":
        return Choice(False, "kernels='torch'")
    if options.kernels == "auto" and device.type != "cuda":
        return Choice(False, "there is no GPU")
    obstacle = why_no_triton(device, dtype)
    if obstacle is None:
        return Choice(True, "trial kernels ran")
    if options.kernels == "triton":
        raise ValueError(f"kernels='triton' cannot run here: {obstacle}")
    if options.batch_invariant:
        raise ValueError(f"batch_invariant=True needs Triton's kernels: {obstacle}")
    logger.warning(f"Using PyTorch's operations, which are slower: {obstacle}")
    return Choice(False, obstacle)


def choose_attention(
    options: Options,
    kernels: Choice,
    device: torch.device,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    configs: list[ModelConfig],
) -> Choice:
    backend = options.attention_backend
    if backend not in ("auto", "triton"):
        return Choice(False, f"attention_backend={backend!r}")
    if "attention" in (options.ops or {}):
        return Choice(False, "ops['attention'] is given")
    if backend == "auto" and device.type != "cuda":
        return Choice(False, "there is no GPU")
    if backend == "auto" and not kernels:
        return kernels

    obstacle = why_no_triton_attention(options, device, dtype, cache_dtype, configs)
    if obstacle is None:
        return Choice(True, "it ran a trial of this model's shape")
    if backend == "triton":
        raise ValueError(f"the 'triton' attention backend cannot run this: {obstacle}")
    if options.batch_invariant:
        raise ValueError(f"batch_invariant=True needs Triton's attention: {obstacle}")
    logger.warning(f"Using PyTorch's attention, which is slower: {obstacle}")
    return Choice(False, obstacle)


def why_no_triton_attention(
    options: Options,
    device: torch.device,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    configs: list[ModelConfig],
) -> str | None:
    """Try the kernels on each kind of layer in these models. None if every trial passes."""
    features = frozenset({"prefix", "fp8_cache"} if cache_dtype == FP8 else {"prefix"})
    obstacle = why_unable("triton", features, device, dtype)
    for config in configs:
        for layer_type in set(config.layer_types):
            obstacle = obstacle or why_attention_fails(
                device,
                dtype,
                cache_dtype,
                num_heads=config.num_heads,
                num_kv_heads=config.num_kv_heads,
                head_dim=config.head_dim,
                block_size=options.block_size,
                window=config.window_of(layer_type),
            )
    if options.batch_invariant and obstacle is None:
        from minillm.invariance import why_attention_varies

        with running_on(device):
            obstacle = why_attention_varies(
                configs[0], device, dtype, cache_dtype, options.block_size
            )
    return obstacle


def choose_graphs(
    options: Options, device: torch.device, kernels: Choice, attention: Choice
) -> Choice:
    """A graph cannot read values on the host. PyTorch's definitions do, and a user's op may."""
    is_asked_for = options.enforce_eager is False
    if options.enforce_eager:
        return Choice(False, "enforce_eager=True")
    if device.type != "cuda":
        return Choice(False, "there is no GPU")
    if options.ops and not is_asked_for:
        return Choice(False, "an op is your own, and enforce_eager is not False")
    if not kernels or not (attention or "attention" in (options.ops or {})):
        why = "graphs need Triton's kernels and its attention"
        if is_asked_for:
            logger.warning(f"Running eagerly: {why}")
        return Choice(False, why)
    return Choice(True, "a replay costs the host one launch")


def choose_packing(options: Options, device: torch.device, dtype: torch.dtype) -> Choice:
    if device.type != "cpu" or dtype != torch.float32:
        return Choice(False, "it is for float32 on a CPU")
    if options.has_own_product:
        return Choice(False, "your own product gets plain matrices")
    lacking = [
        layout for layout in (packing.HALVES, packing.FLOATS) if packing.why_unusable(layout)
    ]
    if not lacking:
        return Choice(True, "a decode is bound by reading the weights")
    why = "; ".join(f"not {layout.name}: {packing.why_unusable(layout)}" for layout in lacking)
    warn_once(f"Products are slower with this build of PyTorch. Weights are {why}")
    has_the_other_layout = len(lacking) == 1
    return Choice(has_the_other_layout, why)


def choose_running_ahead(options: Options, device: torch.device) -> Choice:
    if options.async_scheduling is not None:
        return Choice(options.async_scheduling, f"async_scheduling={options.async_scheduling}")
    if device.type == "cuda":
        return Choice(True, "the host schedules while the GPU computes")
    return Choice(False, "there is no GPU to work beside the host")


def choose_drafting_ahead(options: Options, graphs: Choice, running_ahead: Choice) -> Choice:
    """It leaves the host without the newest tokens and exact positions, which some parts need."""
    if options.speculation() is None:
        return Choice(False, "nothing drafts")
    if options.proposer is not None:
        return Choice(False, "your own proposer needs the newest token")
    if is_swapped(options.scheduler_cls, options.block_pool_cls):
        return Choice(False, "your own scheduler or pool gets exact positions")
    if not (graphs and running_ahead):
        return Choice(False, "it needs graphs and running ahead")
    return Choice(True, "the GPU makes the drafts")


@cache
def warn_once(message: str) -> None:
    logger.warning(message)
