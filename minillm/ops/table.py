"""The table of operations that an engine calls, and how it is filled in.

It starts as PyTorch's definitions or their Triton twins. Then the norms and gates get cached
outputs, and the user's own functions take their places. One rule covers fusions: if a part of one
has been replaced, the fusion becomes its definition, which calls the parts one by one. So with
`ops={"rms_norm": mine}`, `norm_linear` is no longer one kernel, but `mine`, a product and a gate.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from minillm.ops import (
    activations,
    drafts,
    experts,
    kv_cache,
    linear,
    logprobs,
    masks,
    norms,
    penalties,
    sampling,
    tokens,
)
from minillm.ops.attention.interface import AttentionSpec
from minillm.ops.attention.loop import loop_attention
from minillm.ops.batch import Batch
from minillm.ops.kv_cache import KVCache
from minillm.ops.matrix import Matrix, MatrixStack
from minillm.ops.norm_linear import norm_linear
from minillm.ops.output_cache import OutputCache

Pair = tuple[Tensor, Tensor]
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True, slots=True)
class Ops:
    """The definitions in TORCH_OPS name the arguments and give their shapes."""

    read_tokens: Callable[[Tensor, Tensor, Tensor, Tensor, int], Pair]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Pair]
    linear: Callable[[Tensor, Matrix, Tensor | None], Tensor]
    linear_into: Callable[[Tensor, Matrix, Tensor], Tensor]
    silu_and_mul: Callable[[Tensor], Tensor]
    gelu_and_mul: Callable[[Tensor], Tensor]
    norm_linear: Callable[
        [Tensor, Tensor | None, Tensor, float, Matrix, Tensor | None, str | None], Pair
    ]
    rope: Callable[[Tensor, Tensor], Tensor]
    write_kv: Callable[[Tensor, Tensor, KVCache, Tensor], None]
    rope_and_cache: Callable[
        [Tensor, Tensor, Tensor, Tensor, KVCache, Tensor, Pair | None, float], Pair
    ]
    attention: Callable[[Tensor, Tensor, Tensor, KVCache, Batch, AttentionSpec], Tensor]
    # A mixture of experts calls the next two in place of the MLP's.
    route: Callable[[Tensor, int, bool, Tensor], Pair]
    experts: Callable[[Tensor, Tensor, Tensor, MatrixStack, MatrixStack], Tensor]
    # From the logits to the tokens, and to their logprobs.
    widen: Callable[[Tensor], Pair]
    apply_masks: Callable[[Tensor, Tensor, Tensor], None]
    bincount: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]
    apply_penalties: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None
    ]
    find_cutoffs: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    commit: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    logprobs: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
    # Drafting ahead calls the next two, and only tensor parallelism makes the last do anything.
    place_chunks: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]
    look_up_drafts: Callable[[Tensor, Tensor, Tensor, Tensor, int, int], None]
    all_reduce: Callable[[Tensor], Tensor]


def all_reduce(x: Tensor) -> Tensor:
    """The sum of x over the processes that share a model. With only one, that is x."""
    return x


TORCH_OPS = Ops(
    read_tokens=tokens.read_tokens,
    rms_norm=norms.rms_norm,
    add_rms_norm=norms.add_rms_norm,
    linear=linear.linear,
    linear_into=linear.linear_into,
    silu_and_mul=activations.silu_and_mul,
    gelu_and_mul=activations.gelu_and_mul,
    norm_linear=norm_linear,
    rope=kv_cache.rope,
    write_kv=kv_cache.write_kv,
    rope_and_cache=kv_cache.rope_and_cache,
    attention=loop_attention,
    route=experts.route,
    experts=experts.experts,
    widen=sampling.widen,
    apply_masks=masks.apply_masks,
    bincount=penalties.bincount,
    apply_penalties=penalties.apply_penalties,
    find_cutoffs=sampling.find_cutoffs,
    sample=sampling.sample,
    commit=tokens.commit,
    logprobs=logprobs.logprobs,
    place_chunks=drafts.place_chunks,
    look_up_drafts=drafts.look_up_drafts,
    all_reduce=all_reduce,
)
# A user may replace those in OP_NAMES. That makes their signatures public, so these are left out.
PRIVATE_OPS = ("linear_into", "widen", "apply_masks", "logprobs", "place_chunks", "look_up_drafts")
PARALLEL_OPS = ("all_reduce",)  # which a user may replace only where there are several ranks
OP_NAMES = tuple(
    name for name in Ops.__dataclass_fields__ if name not in PRIVATE_OPS + PARALLEL_OPS
)
# The parts of each fusion, by the keyword that its definition has for them. Inner ones come first.
FUSIONS = {
    "add_rms_norm": {"norm": "rms_norm"},
    "rope_and_cache": {"norm": "rms_norm", "rope": "rope", "write_kv": "write_kv"},
    "norm_linear": {
        "norm": "rms_norm",
        "add_norm": "add_rms_norm",
        "linear": "linear",
        "silu": "silu_and_mul",
        "gelu": "gelu_and_mul",
    },
    "experts": {"linear": "linear", "silu": "silu_and_mul"},
}


def make_ops(
    ops: Ops,
    *,
    output_cache: OutputCache | None,
    replaced: Mapping[str, Callable[..., Any]],
    gemma: bool,
) -> Ops:
    """One model's table, from TORCH_OPS or its Triton twin."""
    if output_cache is not None:
        ops = with_cached_outputs(ops, output_cache)
    ops = with_replaced(ops, replaced)
    ops = with_fusions_joined(ops, replaced.keys())
    if gemma:
        ops = with_gemma_norms(ops)
    return ops


def with_cached_outputs(ops: Ops, cache: OutputCache) -> Ops:
    return replace(
        ops,
        rms_norm=cache.wrap("rms_norm", ops.rms_norm),
        add_rms_norm=cache.wrap("add_rms_norm", ops.add_rms_norm),
        silu_and_mul=cache.wrap("silu_and_mul", ops.silu_and_mul),
        gelu_and_mul=cache.wrap("gelu_and_mul", ops.gelu_and_mul),
    )


def with_replaced(ops: Ops, replaced: Mapping[str, Callable[..., Any]]) -> Ops:
    """A user's function gets plain matrices, and no buffer to write to."""
    ops = replace(ops, **replaced)
    if "linear" in replaced:
        product = dense_linear(replaced["linear"])
        ops = replace(
            ops, linear=product, linear_into=lambda x, weight, _: product(x, weight, None)
        )
    if "norm_linear" in replaced:
        ops = replace(ops, norm_linear=dense_norm_linear(replaced["norm_linear"]))
    if "experts" in replaced:
        ops = replace(ops, experts=dense_experts(replaced["experts"]))
    return ops


def with_fusions_joined(ops: Ops, replaced: Collection[str]) -> Ops:
    """Hand each fusion the parts that it calls."""
    for name, part_names in FUSIONS.items():
        if name in replaced:
            continue
        fusion = getattr(ops, name)
        definition = getattr(TORCH_OPS, name)
        parts = {keyword: getattr(ops, part) for keyword, part in part_names.items()}
        if fusion is definition or replaced_parts(name, replaced):
            fusion = partial(definition, **parts)
        elif name == "norm_linear":
            # Triton's twin has its own products. It calls the norms and gates that none folds in.
            del parts["linear"]
            fusion = partial(fusion, **parts)
        ops = replace(ops, **{name: fusion})
    return ops


def replaced_parts(fusion: str, replaced: Collection[str]) -> list[str]:
    return [part for part in FUSIONS.get(fusion, {}).values() if part in replaced]


def with_gemma_norms(ops: Ops) -> Ops:
    def for_gemma(op: Callable[..., Result]) -> Callable[..., Result]:
        return partial(op, gemma=True)

    return replace(
        ops,
        rms_norm=for_gemma(ops.rms_norm),
        add_rms_norm=for_gemma(ops.add_rms_norm),
        norm_linear=for_gemma(ops.norm_linear),
        rope_and_cache=for_gemma(ops.rope_and_cache),
    )


def with_products(ops: Ops, linear: Callable[..., Tensor], norm_linear: Callable[..., Pair]) -> Ops:
    """For kernels that take plain tensors, and whose `linear` can write to `out`."""
    return replace(
        ops,
        linear=dense_linear(linear),
        linear_into=lambda x, weight, out: linear(x, weight.dense(), None, out=out),
        norm_linear=dense_norm_linear(norm_linear),
    )


def dense_linear(
    op: Callable[[Tensor, Tensor, Tensor | None], Tensor],
) -> Callable[[Tensor, Matrix, Tensor | None], Tensor]:
    """For a `linear` that knows only plain tensors."""
    return lambda x, weight, bias: op(x, weight.dense(), bias)


def dense_experts(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an `experts` that knows only plain tensors."""
    return lambda x, ids, weights, gate_up, down: op(x, ids, weights, gate_up.dense(), down.dense())


def dense_norm_linear(op: Callable[..., Pair]) -> Callable[..., Pair]:
    """For a `norm_linear` that knows only plain tensors."""

    def with_dense_weight(
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        weight: Matrix,
        bias: Tensor | None,
        gate: str | None,
        **options: Any,
    ) -> Pair:
        return op(x, residual, norm_weight, eps, weight.dense(), bias, gate, **options)

    return with_dense_weight
