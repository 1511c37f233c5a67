"""One step, the same on CPU and GPU. With Triton's kernels it never waits for the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.model.decoder import Decoder
from minillm.ops import Ops
from minillm.ops.attention import Batch, KVCache
from minillm.runner.inputs import Indices, StepInputs
from minillm.runner.rows import RequestRows


class StepResult(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    all_logits: Tensor | None  # [tokens, vocabulary], only with the gather off
    logits: Tensor  # [logits rows, vocabulary], untouched by penalties
    token_ids: Tensor  # [logits rows], -1 after a rejected draft


@dataclass
class Step:
    model: Decoder
    ops: Ops
    caches: list[KVCache]
    state: RequestRows
    gather_before_matmul: bool = True
    drafts_only: bool = False  # a draft model's tokens are placed in the row, but not committed

    def __call__(self, inputs: StepInputs, at: Indices) -> StepResult:
        model, ops, state = self.model, self.ops, self.state
        token_ids, slots = ops.read_tokens(
            state.tokens, state.block_tables, at.token_rows, at.positions, state.block_size
        )
        hidden = model(ops, token_ids, self.caches, self.batch(inputs, at, slots))
        all_logits = None if self.gather_before_matmul else model.logits(ops, hidden)
        logits = self.logits_at(at.sampled, hidden, all_logits)
        if len(logits) == 0:  # every chunk ends in mid-prompt
            return StepResult(hidden, all_logits, logits, at.sampled)
        sampled = self.sample(logits, at.sampled_rows, at.sampled_positions)
        if self.drafts_only:
            state.tokens[at.sampled_rows, at.sampled_positions + 1] = sampled
        else:
            sampled = ops.commit(
                sampled, at.logit_starts, at.seq_rows, state.tokens, state.lengths, state.counts
            )
        return StepResult(hidden, all_logits, logits, sampled)

    def logits_at(self, index: Tensor, hidden: Tensor, all_logits: Tensor | None) -> Tensor:
        """Gathering rows and then multiplying gives what multiplying and then gathering does."""
        if all_logits is not None:
            return all_logits.index_select(0, index)
        if len(index) == 0:
            return hidden.new_empty(0, self.state.vocab_size)
        return self.model.logits(self.ops, hidden.index_select(0, index))

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        ops, state = self.ops, self.state
        scores = logits.to(torch.float32, copy=True)
        history = state.prompt_mask, state.counts, state.tokens, state.lengths
        ops.apply_penalties(scores, rows, positions, state.penalties, *history)
        cutoffs = ops.find_cutoffs(scores, rows, state.temperatures, state.filters)
        return ops.sample(scores, cutoffs, rows, positions, state.temperatures, state.seeds).int()

    def batch(self, inputs: StepInputs, at: Indices, slots: Tensor) -> Batch:
        return Batch(
            query_lens=inputs.query_lens,
            seq_lens=inputs.seq_lens,
            query_starts=at.query_starts,
            device_seq_lens=at.seq_lens,
            rows=at.seq_rows,
            block_tables=self.state.block_tables,
            positions=at.positions,
            slots=slots,
            num_decodes=inputs.num_decodes,
            decode_width=inputs.decode_width,
            shared_len=at.shared_len if inputs.shares_prefix else None,
        )
