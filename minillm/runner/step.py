"""The device's work in one step: `forward`, then `sample`.

It is the same on a CPU and a GPU. With Triton's kernels it never waits for the device, so a CUDA
graph can hold all of it. The two halves meet only at `Activations.logits`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.model.decoder import Decoder
from minillm.ops import Ops
from minillm.ops.attention import Batch, KVCache
from minillm.runner.rows import RequestRows

# For constraints: the host's chance to change a batch's scores [logits, vocabulary], in place.
Edit = Callable[[Batch, Tensor], None]


class Activations(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    all_logits: Tensor | None  # [tokens, vocabulary], only with the gather off
    logits: Tensor  # [logits, vocabulary]; sampling leaves them as they are


class Sampled(NamedTuple):
    token_ids: Tensor  # [logits], -1 after a rejected draft
    faults: Tensor  # [logits, some flags]: any is set if those logits were NaN or overflowed


@dataclass
class Step:
    """A model with all that it reads and writes. This one object computes every step."""

    model: Decoder
    ops: Ops
    caches: list[KVCache]
    state: RequestRows  # what lasts from one step to the next, beside the caches
    logits_buffer: Tensor  # [most logits, vocabulary]; on a GPU, the LM head writes here
    gather_before_matmul: bool = True

    def __call__(self, batch: Batch) -> tuple[Activations, Sampled]:
        activations = self.forward(batch)
        return activations, self.sample(batch, activations.logits)

    def forward(self, batch: Batch) -> Activations:
        state = self.state
        token_ids, slots = self.ops.read_tokens(
            state.tokens, state.block_tables, batch.token_rows, batch.positions, state.block_size
        )
        batch.slots = slots  # they come from the block tables, which are on the device
        hidden = self.model(self.ops, token_ids, self.caches, batch)
        all_logits = None if self.gather_before_matmul else self.model.logits(self.ops, hidden)
        out = self.logits_buffer[: len(batch.logit_indices)]
        if len(out) == 0:  # every chunk ends in mid-prompt
            return Activations(hidden, all_logits, out)
        logits = self.logits_at(batch.logit_indices, hidden, all_logits, out)
        return Activations(hidden, all_logits, logits)

    def logits_at(
        self, indices: Tensor, hidden: Tensor, all_logits: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """Gathering tokens and then multiplying gives what multiplying and then gathering does."""
        if all_logits is not None:
            return all_logits.index_select(0, indices)
        return self.model.logits(self.ops, hidden.index_select(0, indices), out)

    def sample(self, batch: Batch, logits: Tensor, edit: Edit | None = None) -> Sampled:
        if len(logits) == 0:
            no_faults = logits.new_empty(0, 1, dtype=torch.bool)
            return Sampled(token_ids=batch.logit_indices.new_empty(0), faults=no_faults)
        ops = self.ops
        state = self.state
        rows = batch.logit_rows
        positions = batch.logit_positions
        scores, faults = ops.widen(logits)  # a float32 copy
        if edit is not None:
            edit(batch, scores)
        ops.apply_penalties(
            scores,
            rows,
            positions,
            state.penalties,
            state.prompt_mask,
            state.counts,
            state.tokens,
            state.lengths,
        )
        cutoffs = ops.find_cutoffs(scores, rows, state.temperatures, state.filters)
        token_ids = ops.sample(scores, cutoffs, rows, positions, state.temperatures, state.seeds)
        return Sampled(self.commit(batch, token_ids.int()), faults)

    def commit(self, batch: Batch, token_ids: Tensor) -> Tensor:
        """Append the tokens to their rows, where the next step will read them."""
        state = self.state
        return self.ops.commit(
            token_ids, batch.logit_starts, batch.rows, state.tokens, state.lengths, state.counts
        )

    def renew_caches(self, device: torch.device) -> None:
        """Replace them with unwritten ones of the same shape, for sleeping and waking up."""
        for layer, cache in enumerate(self.caches):
            keys, values = cache.keys.new_empty((2, *cache.keys.shape), device=device)
            self.caches[layer] = cache._replace(keys=keys, values=values)

    def close(self) -> None:
        """Let go of every tensor, even if a traceback still refers to the step."""
        self.model.close()
        self.state.close()
        self.caches.clear()
        del self.logits_buffer
        del self.ops  # which holds the cached outputs
