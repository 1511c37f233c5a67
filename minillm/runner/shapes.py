"""Which batches get a CUDA graph, and which graph a batch is padded to.

A graph replays fixed launches on tensors of fixed sizes, so it serves only batches of one shape.
An engine captures a few dozen shapes, and pads each batch up to the cheapest that holds it: three
decodes run in the graph for four. A batch that none holds is large enough to keep the device busy
without a graph, and runs eagerly.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from minillm.engine import Chunk
from minillm.model.config import ModelConfig

PREFILL_TOKENS = (64, 128, 256, 384, 512, 768, 1024)  # a short prefill is bound by launches too
LONG_PREFILL_TOKENS = (1536, 2048, 3072, 4096)  # in a small model, so are these
# A layer with fewer multiplications than this is computed sooner than its kernels are launched.
LAUNCH_BOUND_PRODUCTS = 10**11
# Quantised weights may get another kernel at each of these lengths, so the warm-up runs them all.
QUANTIZED_TILE_TOKENS = (16, 32, *PREFILL_TOKENS)
PREFILL_SEQS = (32, 256)  # logits are computed for each, so a nearly idle engine has its own set
PREFILL_CONTEXT = 16_384  # a prefill's graph cannot split a decode's keys, which longer ones need
SHARED_PREFIX_SEQS = 8  # fewer decodes than this find a prefix that they share in the L2 cache

# For each `decode_width`, the most sequences of a batch with it. The width is the most tokens that
# a decode has: 1, or more when it verifies drafts.
DecodeLimits = Mapping[int, int]


class GraphShape(NamedTuple):
    """In a "prefill" the sequences divide the tokens in any way, and each samples one at most."""

    kind: Literal["decode", "shared prefix", "prefill"]
    num_seqs: int
    num_tokens: int
    decode_width: int = 1

    @property
    def num_logits(self) -> int:
        return self.num_seqs * self.decode_width


def batch_sizes(most: int) -> list[int]:
    """The numbers of decodes that get a graph."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, most, 128)]
    return [size for size in sizes if size < most] + [most]


def decode_shapes(decode_limits: DecodeLimits) -> list[GraphShape]:
    shapes = []
    for width, most_seqs in decode_limits.items():
        for num_seqs in batch_sizes(most_seqs):
            shapes.append(GraphShape("decode", num_seqs, num_seqs * width, width))
    return shapes


def prefill_sizes(config: ModelConfig) -> tuple[int, ...]:
    """The numbers of tokens that get a graph, in steps with a prefill."""
    most = LAUNCH_BOUND_PRODUCTS // config.weights_per_layer
    return PREFILL_TOKENS + tuple(size for size in LONG_PREFILL_TOKENS if size <= most)


def all_shapes(
    decode_limits: DecodeLimits,
    token_budget: int,
    prefill_tokens: tuple[int, ...] = PREFILL_TOKENS,
    with_cohorts: bool = True,
) -> list[GraphShape]:
    most_seqs = decode_limits[1]
    shapes = decode_shapes(decode_limits)
    for num_seqs in batch_sizes(most_seqs):
        if with_cohorts and num_seqs >= SHARED_PREFIX_SEQS:
            shapes.append(GraphShape("shared prefix", num_seqs, num_seqs))
    for num_seqs in sorted({min(size, most_seqs) for size in PREFILL_SEQS}):
        for num_tokens in prefill_tokens:
            if num_tokens < num_seqs:
                continue
            shapes.append(GraphShape("prefill", num_seqs, num_tokens))
            if num_tokens >= token_budget:
                break  # no step is longer
    return shapes


def choose_decode_width(chunks: list[Chunk], decode_limits: DecodeLimits) -> int:
    """The wide decode kernel is compiled only for the batches that may verify drafts."""
    widest = max(decode_limits)
    if widest == 1 or len(chunks) > decode_limits[widest]:
        return 1
    return widest if any(1 < chunk.num_tokens <= widest for chunk in chunks) else 1


def choose_shape(
    chunks: list[Chunk], decode_width: int, shares_prefix: bool, shapes: Iterable[GraphShape]
) -> GraphShape | None:
    """The cheapest shape that holds these chunks, if any does."""
    large_enough = [shape for shape in shapes if shape.num_seqs >= len(chunks)]
    query_lens = [chunk.end - chunk.start for chunk in chunks]
    if max(query_lens) <= decode_width:
        kind = "shared prefix" if shares_prefix else "decode"
        fitting = [s for s in large_enough if s.kind == kind and s.decode_width == decode_width]
    elif any(chunk.num_drafts or chunk.end > PREFILL_CONTEXT for chunk in chunks):
        fitting = []
    else:
        num_tokens = sum(query_lens)
        fitting = [s for s in large_enough if s.kind == "prefill" and s.num_tokens >= num_tokens]
    return min(fitting, key=lambda shape: (shape.num_tokens, shape.num_seqs), default=None)
