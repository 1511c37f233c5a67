"""What the device knows about each running request."""

import numpy as np
import torch
from torch import Tensor

from minillm.engine import Limits, Plan, Request
from minillm.ops import Ops
from minillm.runner.transfer import upload


class RequestRows:
    """A request keeps one row of each table while it runs, and the host sends only changes.

    Sampled tokens are written to the row and the next step reads them from it, so the host can
    launch that step without knowing them. The spare last row, whose blocks are all the cache's
    spare last block, is where a graph's padding reads and writes.
    """

    def __init__(self, limits: Limits, vocab_size: int, device: torch.device) -> None:
        def table(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(limits.max_num_seqs + 1, *shape, dtype=dtype, device=device)

        self.device, self.vocab_size, self.block_size = device, vocab_size, limits.block_size
        self.spare_row = limits.max_num_seqs
        self.tokens = table(limits.max_model_len + 1)  # the spare row is drafted one past its end
        self.block_tables = table(-(-limits.max_model_len // limits.block_size))
        self.block_tables[self.spare_row] = limits.num_blocks
        self.prompt_lens, self.lengths = table(), table()
        self.seeds = table(dtype=torch.int64)
        self.temperatures = table(dtype=torch.float32)
        self.filters = table(3, dtype=torch.float32)  # min_p, top_k, top_p
        self.penalties = table(3, dtype=torch.float32)  # repetition, frequency, presence
        self.penalties[:, 0] = 1
        self.prompt_mask, self.counts = table(-(-vocab_size // 32)), table(vocab_size)
        self.num_blocks_sent = [0] * limits.max_num_seqs

    def update(self, plan: Plan, ops: Ops) -> None:
        """Send what a plan changed, in a number of copies that does not grow with the batch."""
        admitted = [chunk.request for chunk in plan.admitted]
        new_tokens = [(request.row, 0, request.token_ids) for request in admitted]
        new_blocks = []
        for request in admitted:
            self.num_blocks_sent[request.row] = 0
        for chunk in plan.chunks:
            request = chunk.request
            sent = self.num_blocks_sent[request.row]
            if sent < len(request.blocks):
                new_blocks.append((request.row, sent, request.blocks[sent:]))
                self.num_blocks_sent[request.row] = len(request.blocks)
            if request.drafts:
                new_tokens.append((request.row, len(request.token_ids), request.drafts))
        self._write(self.tokens, new_tokens)
        self._write(self.block_tables, new_blocks)
        if admitted:
            self._start(admitted, ops)

    def _write(self, table: Tensor, runs: list[tuple[int, int, list[int]]]) -> None:
        """Each run is a row, its first column to write, and the values."""
        if not runs:
            return
        values: list[int] = []
        shifts, sizes, width = [], [], table.shape[1]
        for row, column, run in runs:
            shifts.append(row * width + column - len(values))
            sizes.append(len(run))
            values += run
        places = np.repeat(shifts, sizes) + np.arange(len(values))
        table.put_(upload(places, self.device, np.int64), upload(values, self.device))

    def _start(self, requests: list[Request], ops: Ops) -> None:
        whole, real = [], []
        for request in requests:
            params, signed_seed = request.params, (request.seed + 2**63) % 2**64 - 2**63
            whole.append((request.row, request.prompt_len, len(request.token_ids), signed_seed))
            top_k = params.top_k if 0 < params.top_k < self.vocab_size else 0
            penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            real.append((params.temperature, params.min_p, top_k, params.top_p, *penalties))
        rows, prompt_lens, lengths, seeds = upload(whole, self.device, np.int64).unbind(1)
        settings = upload(real, self.device, np.float32)
        self.prompt_lens[rows], self.lengths[rows] = prompt_lens.int(), lengths.int()
        self.seeds[rows], self.temperatures[rows] = seeds, settings[:, 0]
        self.filters[rows], self.penalties[rows] = settings[:, 1:4], settings[:, 4:]
        if penalised := [request.row for request in requests if request.params.has_penalty]:
            self.count_tokens(penalised, ops)

    def count_tokens(self, rows: list[int], ops: Ops) -> None:
        known = self.tokens, self.prompt_lens, self.lengths
        ops.bincount(upload(rows, self.device), *known, self.prompt_mask, self.counts)
