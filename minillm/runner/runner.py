"""Launching a plan on the device, and collecting what it sampled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from minillm.engine import Chunk, Plan
from minillm.engine.interfaces import ChunkResult
from minillm.outputs import TopLogprobs
from minillm.runner.logprobs import ROWS_AT_ONCE, Scores, read_scores, score
from minillm.runner.shared_prefix import shared_prefix_len
from minillm.runner.step import StepResult
from minillm.runner.stepper import Stepper
from minillm.runner.transfer import download, running_on, upload


@dataclass
class Launched:
    """A step that the device may still be running."""

    chunks: list[Chunk]  # in the device's order
    token_ids: Tensor
    logprobs: Iterator[TopLogprobs]
    prompt_logprobs: Iterator[TopLogprobs]
    done: torch.cuda.Event | None

    def wait(
        self,
    ) -> Iterator[ChunkResult]:
        """Each chunk with its new tokens, their logprobs, and those of its part of the prompt."""
        if self.done is not None:
            self.done.synchronize()
        sampled, end = self.token_ids.tolist(), 0
        for chunk in self.chunks:
            count = len(chunk.sampled)
            token_ids = sampled[end : (end := end + count)]
            if count > 1:
                token_ids = [token_id for token_id in token_ids if token_id >= 0]
            wanted = chunk.request.params.logprobs is not None
            logprobs = list(islice(self.logprobs, count)) if wanted else None
            scored = list(islice(self.prompt_logprobs, len(chunk.scored))) if chunk.scored else []
            yield ChunkResult(chunk, token_ids, logprobs, scored)


class Runner:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.step = stepper, stepper.step
        self.model, self.state, self.caches = self.step.model, self.step.state, self.step.caches
        self.config, self.device = self.model.config, self.state.device
        self.lm_head_rows = 0  # not counting a graph's padding

    def on_device(self) -> AbstractContextManager[None]:
        return running_on(self.device)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def close(self) -> None:
        self.stepper.close()

    def launch(self, plan: Plan, before_step: Callable[[Plan], None] | None) -> Launched:
        self.state.update(plan, self.step.ops)
        if before_step is not None:
            before_step(plan)
        # Decodes first, and of those the longest first, so that none is left running alone.
        widest = max(self.stepper.widths)
        chunks = sorted(plan.chunks, key=lambda c: -c.end if c.end - c.start <= widest else 0)
        spans = [(c.request.row, c.start, c.end, len(c.sampled)) for c in chunks]
        result = self.stepper.run(spans, shared_prefix_len(plan, self.state.block_size))

        needed = sum([len(chunk.sampled) + len(chunk.scored) for chunk in chunks])
        self.lm_head_rows += needed if self.step.gather_before_matmul else plan.num_tokens
        logprobs, prompt_logprobs = (
            self._score_sampled(chunks, result),
            self._score_prompts(chunks, result),
        )
        token_ids, done = download(result.token_ids), None
        if self.is_gpu:
            done = torch.cuda.Event()
            done.record()
        return Launched(chunks, token_ids, logprobs, prompt_logprobs, done)

    def _score_sampled(self, chunks: list[Chunk], result: StepResult) -> Iterator[TopLogprobs]:
        rows: list[int] = []
        tops, end = [], 0
        for chunk in chunks:
            end += len(chunk.sampled)
            if (top := chunk.request.params.logprobs) is not None:
                rows += range(end - len(chunk.sampled), end)
                tops += [top] * len(chunk.sampled)
        if not rows:
            return iter(())
        index = upload(rows, self.device)
        chosen = result.token_ids[index].clamp(min=0)
        return self._score(lambda part: result.logits[index[part]], chosen, tops)

    def _score_prompts(self, chunks: list[Chunk], result: StepResult) -> Iterator[TopLogprobs]:
        rows: list[int] = []
        targets, tops, first = [], [], 0
        for chunk in chunks:
            if scored := chunk.scored:
                rows += [first + position - chunk.start for position in scored]
                targets += chunk.request.token_ids[scored.start + 1 : scored.stop + 1]
                tops += [chunk.request.params.prompt_logprobs or 0] * len(scored)
            first += chunk.end - chunk.start
        if not rows:
            return iter(())
        index, chosen = upload(rows, self.device), upload(targets, self.device)
        states = result.hidden, result.all_logits
        return self._score(lambda part: self.step.logits_at(index[part], *states), chosen, tops)

    def _score(
        self, logits_of: Callable[[slice], Tensor], chosen: Tensor, tops: list[int]
    ) -> Iterator[TopLogprobs]:
        """Launches the work now. The iterator is to be read once the device has done it."""
        slices: list[Scores] = []
        for start in range(0, len(tops), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            slices.append(score(logits_of(part), chosen[part], max(tops[part])))
        return read_scores(slices, tops)
