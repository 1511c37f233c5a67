"""Which implementation of each operation an engine runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from minillm.ops import activations, kv_cache, linear, norms, penalties, sampling, tokens
from minillm.ops.output_cache import OutputCache

Op = Callable[..., Any]

TORCH_OPS: Mapping[str, Op] = {
    "linear": linear.linear,
    "rms_norm": norms.rms_norm,
    "add_rms_norm": norms.add_rms_norm,
    "silu_and_mul": activations.silu_and_mul,
    "gelu_and_mul": activations.gelu_and_mul,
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
}
CACHED_OPS = ("rms_norm", "add_rms_norm", "silu_and_mul", "gelu_and_mul")


def triton_ops(*, fp8_in_torch: bool) -> dict[str, Op]:
    """Products stay with cuBLAS, and `rope` and `write_kv` exist only fused."""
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
    return ops if fp8_in_torch else ops | {"rope_and_cache": kv_cache.rope_and_cache}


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
        theirs = set(replaced)
        for name, parts in FUSIONS.items():
            if name not in replaced and replaced.keys() & parts.values():
                table[name] = partial(TORCH_OPS[name], **{k: table[op] for k, op in parts.items()})
                theirs.add(name)
        if output_cache is not None:
            table |= {n: output_cache.wrap(n, table[n]) for n in CACHED_OPS if n not in theirs}
        self.output_cache = output_cache
        self._own_linear = "linear" not in replaced
        vars(self).update(table)

    def __getattr__(self, name: str) -> Op:  # reached only for a name that is not in the table
        raise AttributeError(f"there is no operation {name!r}")

    def lay_out(self, weight: Tensor) -> Any:
        """A user's `linear` gets the plain matrix."""
        return linear.lay_out(weight) if self._own_linear else weight
