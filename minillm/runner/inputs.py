"""A step's indices: worked out on the host, and sent to the device in one copy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# One sequence's part of a step: its request row, the start and end of its positions, and how
# many of the last of them are sampled.
Span = tuple[int, int, int, int]


class GraphShape(NamedTuple):
    num_seqs: int
    width: int  # tokens that each may have: 1, or more to verify drafts
    prefill_tokens: int = 0  # if not 0, the sequences may share so many tokens in any way instead
    shares_prefix: bool = False

    @property
    def num_tokens(self) -> int:
        return self.prefill_tokens or self.num_seqs * self.width


class Indices(NamedTuple):
    seq_rows: Tensor  # [sequences]: request rows
    seq_lens: Tensor  # [sequences]
    query_starts: Tensor  # [sequences + 1]: each one's first token
    logit_starts: Tensor  # [sequences + 1]: each one's first logits row
    token_rows: Tensor  # [tokens]: request rows
    positions: Tensor  # [tokens]
    sampled: Tensor  # [logits rows]: which token each belongs to
    sampled_rows: Tensor  # [logits rows]: request rows
    sampled_positions: Tensor  # [logits rows]
    shared_len: Tensor  # [1]: leading keys that all sequences have in the same blocks


@dataclass
class StepInputs:
    packed: NDArray[np.int32]  # the fields of Indices, end to end
    sections: list[slice]
    query_lens: list[int]
    seq_lens: list[int]
    num_decodes: int
    decode_width: int
    shares_prefix: bool

    def unpack(self, packed: Tensor) -> Indices:
        return Indices(*(packed[section] for section in self.sections))


def pack_inputs(
    spans: list[Span],
    decode_width: int,
    spare_row: int,
    shape: GraphShape | None = None,
    shared_len: int = 0,
) -> StepInputs:
    """Given a shape, pad to it with empty sequences and with tokens of the spare row."""
    if shape:
        spans = spans + [(spare_row, 0, 0, 0)] * (shape.num_seqs - len(spans))
    rows, starts, ends, num_sampled = np.array(spans, dtype=np.int32).T
    counts = ends - starts
    query_starts = np.concatenate([[0], counts.cumsum()])
    logit_starts = np.concatenate([[0], num_sampled.cumsum()])
    token_rows = rows.repeat(counts)
    positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1]).repeat(counts)
    sampled = np.arange(logit_starts[-1]) + (query_starts - logit_starts)[1:].repeat(num_sampled)

    fields = [rows, ends, query_starts, logit_starts, token_rows, positions]
    fields += [sampled, token_rows[sampled], positions[sampled], np.array([shared_len])]
    sizes = [len(field) for field in fields]
    if shape:
        sizes[4:9] = [shape.num_tokens] * 2 + [shape.num_seqs * shape.width] * 3
    sections, offset = [], 0
    for size in sizes:
        sections.append(slice(offset, offset + size))
        offset += -(-size // 4) * 4  # Triton would compile again for a pointer off a 16-byte line
    packed = np.zeros(offset, dtype=np.int32)
    packed[sections[4]] = packed[sections[7]] = spare_row
    for section, field in zip(sections, fields, strict=True):
        packed[section.start : section.start + len(field)] = field

    query_lens = counts.tolist()
    num_decodes = next((i for i, n in enumerate(query_lens) if n > decode_width), len(spans))
    if shape and shape.prefill_tokens:  # a graph cannot know where the decodes end
        num_decodes = 0
    shares = shape.shares_prefix if shape else shared_len > 0
    return StepInputs(
        packed, sections, query_lens, ends.tolist(), num_decodes, decode_width, shares
    )
