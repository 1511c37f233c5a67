"""What the device knows about each running request."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minillm.engine import Limits, Plan, Request
from minillm.ops import Ops
from minillm.ops.noise import as_int64
from minillm.runner.transfer import upload


class Patch(NamedTuple):
    """New values for neighbouring columns of one row."""

    row: int
    first_column: int
    values: list[int]


class RequestRows:
    """A request keeps one row of each table while it runs, and the host sends only changes.

    Sampled tokens are written to the row and the next step reads them from it, so the host can
    launch that step without knowing them. The spare last row, whose blocks are all the cache's
    spare last block, is where a graph's padding reads and writes.
    """

    def __init__(self, limits: Limits, vocab_size: int, device: torch.device) -> None:
        def table(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(limits.max_num_seqs + 1, *shape, dtype=dtype, device=device)

        self.device = device
        self.vocab_size = vocab_size
        self.block_size = limits.block_size
        self.max_model_len = limits.max_model_len
        self.spare_row = limits.max_num_seqs
        self.num_blocks_sent = [0] * limits.max_num_seqs

        # A draft model's padding writes one token past the end.
        self.tokens = table(num_columns(limits.max_model_len + 1))
        self.block_tables = table(num_columns(limits.max_model_len / limits.block_size))
        self.block_tables[self.spare_row] = limits.num_blocks
        self.prompt_lens = table()
        self.lengths = table()  # of the prompt and the output together
        self.seeds = table(dtype=torch.int64)
        self.temperatures = table(dtype=torch.float32)
        self.filters = table(3, dtype=torch.float32)  # min_p, top_k, top_p
        self.penalties = table(3, dtype=torch.float32)  # repetition, frequency, presence
        self.penalties[:, 0] = 1
        self.prompt_mask = table(math.ceil(vocab_size / 32))  # a bit for each token id
        self.counts = table(vocab_size)  # of each token id in the output

    def update(self, plan: Plan, ops: Ops) -> None:
        """Send what a plan changed, in a number of copies that does not grow with the batch."""
        admitted = [chunk.request for chunk in plan.admitted]
        new_tokens = []
        new_blocks = []
        for request in admitted:
            new_tokens.append(Patch(request.row, 0, request.token_ids))
            self.num_blocks_sent[request.row] = 0
        for chunk in plan.chunks:
            request = chunk.request
            num_sent = self.num_blocks_sent[request.row]
            if num_sent < len(request.blocks):
                # A swapped pool may reserve more blocks than any context can use.
                blocks = request.blocks[num_sent : self.block_tables.shape[1]]
                new_blocks.append(Patch(request.row, num_sent, blocks))
                self.num_blocks_sent[request.row] = len(request.blocks)
        self.write(self.tokens, new_tokens)
        self.write(self.block_tables, new_blocks)
        if admitted:
            self._start(admitted, ops)

    def write(self, table: Tensor, patches: list[Patch]) -> None:
        """However many patches there are, this takes two copies to the device and one launch."""
        if not patches:
            return
        values: list[int] = []
        shifts = []  # for each patch, from its index in `values` to its index in the flat table
        for patch in patches:
            shifts.append(patch.row * table.shape[1] + patch.first_column - len(values))
            values += patch.values
        lengths = [len(patch.values) for patch in patches]
        indices = np.arange(len(values)) + np.repeat(shifts, lengths)
        flat_values = np.fromiter(values, np.int32, len(values))  # faster than np.array
        table.put_(upload(indices, self.device, np.int64), upload(flat_values, self.device))

    def count_tokens(self, rows: list[int], ops: Ops) -> None:
        """Fill in what the penalties need, from the tokens that these rows hold."""
        ops.bincount(
            upload(rows, self.device),
            self.tokens,
            self.prompt_lens,
            self.lengths,
            self.prompt_mask,
            self.counts,
        )

    def close(self) -> None:
        """Let go of the tables, even if a traceback still refers to this object."""
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                delattr(self, name)

    def _start(self, requests: list[Request], ops: Ops) -> None:
        """Fill in the rest of these requests' rows: their lengths and their sampling parameters."""
        ints = upload([int_params(request) for request in requests], self.device, np.int64)
        rows, prompt_lens, lengths, seeds = ints.unbind(1)
        self.prompt_lens[rows] = prompt_lens.int()
        self.lengths[rows] = lengths.int()
        self.seeds[rows] = seeds

        params = [float_params(request, self.vocab_size) for request in requests]
        floats = upload(params, self.device, np.float32)
        temperatures, filters, penalties = floats.split([1, 3, 3], dim=1)
        self.temperatures[rows] = temperatures.flatten()
        self.filters[rows] = filters
        self.penalties[rows] = penalties

        penalised = [request.row for request in requests if request.params.has_penalty]
        if penalised:
            self.count_tokens(penalised, ops)


def num_columns(needed: float) -> int:
    """Round up to a multiple of 16. Triton would compile a kernel again for another stride."""
    return 16 * math.ceil(needed / 16)


def int_params(request: Request) -> tuple[int, ...]:
    return request.row, request.prompt_len, len(request.token_ids), as_int64(request.seed)


def float_params(request: Request, vocab_size: int) -> tuple[float, ...]:
    params = request.params
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    filters = (params.min_p, top_k, params.top_p)
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    return params.temperature, *filters, *penalties
