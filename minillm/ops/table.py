"""Which implementation of each operation an engine runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from minillm.ops import activations, kv_cache, linear, norms, penalties, sampling, tokens
from minillm.ops.norm_linear import norm_linear
from minillm.ops.output_cache import OutputCache

Op = Callable[..., Any]

TORCH_OPS: Mapping[str, Op] = {
    "linear": linear.linear,
    "rms_norm": norms.rms_norm,
    "add_rms_norm": norms.add_rms_norm,
    "silu_and_mul": activations.silu_and_mul,
    "gelu_and_mul": activations.gelu_and_mul,
    "norm_linear": norm_linear,
    "rope": kv_cache.rope,
    "write_kv": kv_cache.write_kv,
    "rope_and_cache": kv_cache.rope_and_cache,
    "read_tokens": tokens.read_tokens,
    "commit": tokens.commit,
    "bincount": penalties.bincount,
    "apply_penalties": penalties.apply_penalties,
    "find_cutoffs": sampling.find_cutoffs,
    "sample": sampling.sample,
}
OP_NAMES = (*TORCH_OPS, "attention")
# The plain operations that each fusion is made of, by the keyword that its definition has for them.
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
}
CACHED_OPS = ("rms_norm", "add_rms_norm", "silu_and_mul", "gelu_and_mul")


def triton_ops(*, fp8_in_torch: bool = False, matvec: bool = False) -> dict[str, Op]:
    """`rope` and `write_kv` exist only fused. `matvec` turns on all of our own products."""
    from minillm_kernels import activations, kv_cache, norms, penalties, sampling, tokens

    ops: dict[str, Op] = {
        "rms_norm": norms.rms_norm,
        "add_rms_norm": norms.add_rms_norm,
        "silu_and_mul": activations.silu_and_mul,
        "gelu_and_mul": activations.gelu_and_mul,
        "read_tokens": tokens.read_tokens,
        "commit": tokens.commit,
        "bincount": penalties.bincount,
        "apply_penalties": penalties.apply_penalties,
        "find_cutoffs": sampling.find_cutoffs,
        "sample": sampling.sample,
    }
    if not fp8_in_torch:
        ops["rope_and_cache"] = kv_cache.rope_and_cache
    if matvec:
        from minillm_kernels.linear import linear, norm_linear

        ops |= {"linear": linear, "norm_linear": norm_linear}
    return ops


class Ops:
    """One engine's operations, as attributes: `ops.rms_norm(x, weight, eps)`."""

    def __init__(
        self,
        attention: Op,
        kernels: Mapping[str, Op],  # faster twins of some of TORCH_OPS
        replaced: Mapping[str, Op],  # the user's own
        output_cache: OutputCache | None,
    ) -> None:
        table = {**TORCH_OPS, "attention": attention, **kernels, **replaced}
        unfused = {name for name, parts in FUSIONS.items() if replaced.keys() & parts.values()}
        if output_cache is not None:  # a user's function, alone or within ours, gets no `out`
            ours = [name for name in CACHED_OPS if name not in replaced and name not in unfused]
            table |= {name: output_cache.wrap(name, table[name]) for name in ours}
        for name in [name for name in FUSIONS if name not in replaced]:
            composed = partial(TORCH_OPS[name], **{k: table[op] for k, op in FUSIONS[name].items()})
            if name in unfused or name not in (*kernels, *CACHED_OPS):
                table[name] = composed
            elif name == "norm_linear":
                steps = {k: table[op] for k, op in FUSIONS[name].items() if k != "linear"}
                table[name] = partial(table[name], **steps)
        self.output_cache = output_cache
        self._own_linear = not replaced.keys() & {"linear", "norm_linear"}
        vars(self).update(table)

    def __getattr__(self, name: str) -> Op:  # reached only for a name that is not in the table
        raise AttributeError(f"there is no operation {name!r}")

    def lay_out(self, weight: Tensor) -> Any:
        """A user's `linear` gets the plain matrix."""
        return linear.lay_out(weight) if self._own_linear else weight
