"""Launching a plan on the device, and collecting what it sampled."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from minillm.engine import Chunk, Plan
from minillm.engine.interfaces import ChunkResult, Constrain
from minillm.runner.cohorts import Cohort, Cohorts
from minillm.runner.graphs import Graphs
from minillm.runner.logprobs import (
    LogprobSlice,
    any_is_nan,
    any_slice_has_nan,
    launch_prompt_logprobs,
    launch_sampled_logprobs,
    read_logprobs,
)
from minillm.runner.profiling import named_range
from minillm.runner.step import Activations, Edit, Sampled
from minillm.runner.transfer import download, running_on


class Runner:
    def __init__(self, graphs: Graphs, finds_cohorts: bool = True) -> None:
        self.graphs = graphs
        self.step = graphs.step
        self.config = self.step.model.config
        self.device = self.step.state.device
        self.is_gpu = self.device.type == "cuda"
        # A step may still be running when a call returns, so the next must queue behind it.
        self.stream = torch.cuda.current_stream(self.device) if self.is_gpu else None
        self.cohorts = Cohorts(self.step.state.block_size) if finds_cohorts else None
        self.lm_head_rows = 0  # not counting a graph's padding

    def on_device(self) -> AbstractContextManager[Any]:
        return running_on(self.device, self.stream)

    def named_range(self, part: str) -> AbstractContextManager[Any]:
        return named_range(part)

    def launch(
        self,
        plan: Plan,
        before_step: Callable[[Plan], None] | None,
        constrain: Constrain | None = None,
    ) -> "Launched":
        """A plain step has neither callback. They are for drafts and for constraints."""
        step = self.step
        with named_range("prepare"):
            step.state.update(plan, step.ops)
            chunks, cohorts = self._arrange(plan)
        if before_step is not None:
            with named_range("draft"):
                before_step(plan)
        edit = None if constrain is None else partial(constrain, chunks)
        activations, sampled = self.run(chunks, cohorts, edit)

        if step.gather_before_matmul:
            self.lm_head_rows += sum([len(chunk.sampled) + len(chunk.scored) for chunk in chunks])
        else:
            self.lm_head_rows += plan.num_tokens
        with named_range("logprobs"):
            logprobs = launch_sampled_logprobs(chunks, step, activations.logits, sampled.token_ids)
            prompt_logprobs = launch_prompt_logprobs(chunks, step, activations)
        return Launched(
            chunks,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            sampled=Sampled(download(sampled.token_ids), download(sampled.faults)),
            done=self.stream.record_event() if self.stream is not None else None,
        )

    # Tensor parallelism overrides the next six, since there the model is on several ranks.
    # A step calls only `run`. The four after it are for minillm.training.

    def run(
        self, chunks: list[Chunk], cohorts: list[Cohort], edit: Edit | None
    ) -> tuple[Activations, Sampled]:
        return self.graphs.run(chunks, cohorts, edit)

    def weight_shape(self, name: str) -> tuple[int, ...]:
        return self.step.model.named_weights[name][0].shape

    def copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.step.model.copy_weights(weights)

    def sleep(self) -> None:
        self.graphs.sleep()

    def wake_up(self) -> None:
        self.graphs.wake_up()

    def close(self) -> None:
        self.graphs.close()

    def _arrange(self, plan: Plan) -> tuple[list[Chunk], list[Cohort]]:
        """The chunks in the device's order, and their cohorts if they have any."""
        if self.cohorts is not None:
            chunks, cohorts = self.cohorts.arrange(plan)
            if cohorts:
                return chunks, cohorts
        # Decodes go first. Of those, the long contexts go first, as they take longest to finish.
        return sorted(plan.chunks, key=lambda chunk: (chunk.end - chunk.start, -chunk.end)), []


@dataclass
class Launched:
    """A step that the device may still be running. Nothing here may be read before `done`."""

    chunks: list[Chunk]  # in the device's order
    logprobs: list[LogprobSlice]
    prompt_logprobs: list[LogprobSlice]
    sampled: Sampled
    done: torch.cuda.Event | None

    def wait(self) -> Iterator[ChunkResult]:
        if self.done is not None:
            with named_range("wait"):
                self.done.synchronize()
        all_token_ids = self.sampled.token_ids.tolist()
        faults = self.sampled.faults.any(dim=1).tolist()  # for each token: were its logits NaN?
        has_faults = any(faults)
        all_logprobs = iter(read_logprobs(self.logprobs))
        all_prompt_logprobs = iter(read_logprobs(self.prompt_logprobs))
        has_nan = any_slice_has_nan(self.prompt_logprobs)  # if not, no chunk need be searched
        start = 0
        for chunk in self.chunks:
            num_sampled = len(chunk.sampled)
            token_ids = all_token_ids[start : start + num_sampled]
            if num_sampled > 1:  # it verified drafts, and has -1 for those after a rejected one
                token_ids = [token_id for token_id in token_ids if token_id >= 0]
            is_finite = not (has_faults and any(faults[start : start + len(token_ids)]))
            start += num_sampled

            logprobs = None
            if chunk.request.params.logprobs is not None:
                logprobs = list(islice(all_logprobs, num_sampled))
            prompt_logprobs = None
            if chunk.scored:
                prompt_logprobs = list(islice(all_prompt_logprobs, len(chunk.scored)))
                if has_nan and any_is_nan(prompt_logprobs):
                    is_finite = False
            yield ChunkResult(chunk, token_ids, logprobs, prompt_logprobs, is_finite)
