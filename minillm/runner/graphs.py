"""Running a step: as one replay of a CUDA graph where one fits, and otherwise launch by launch."""

import logging
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minillm.engine import Chunk, Request
from minillm.ops.batch import Batch
from minillm.progress import progress_bar
from minillm.runner.batching import batch_indices, eager_batch, graph_batch
from minillm.runner.cohorts import Cohort
from minillm.runner.profiling import named_range
from minillm.runner.recorder import Outputs, Recorder
from minillm.runner.shapes import (
    QUANTIZED_TILE_TOKENS,
    DecodeLimits,
    GraphShape,
    choose_decode_width,
    choose_shape,
)
from minillm.runner.step import Activations, Edit, Sampled, Step
from minillm.runner.transfer import upload, upload_into

logger = logging.getLogger("minillm")


class Graph(NamedTuple, Generic[Outputs]):
    """A graph holds addresses. It always reads `buffer` and always writes `outputs`."""

    graph: torch.cuda.CUDAGraph
    buffer: Tensor
    batch: Batch  # views of the buffer
    outputs: Outputs

    def replay(self, indices: NDArray[np.int32]) -> Outputs:
        with named_range("replay"):
            upload_into(self.buffer, indices)
            self.graph.replay()
        return self.outputs


class Graphs:
    """Every step goes through `run`, even on a CPU, where no graph is ever captured."""

    _recorder: Recorder

    def __init__(self, step: Step, decode_limits: DecodeLimits, is_alone: bool = True) -> None:
        self.step = step
        self.is_alone = is_alone  # if not, other ranks run the same shapes at the same time
        self.decode_limits = decode_limits
        self.shapes: list[GraphShape] = []  # what it captures, also after a sleep
        self.captured: dict[GraphShape, Graph[tuple[Activations, Sampled]]] = {}
        # For constrained steps, where the host edits the scores, these stop before the sampler.
        # None stands for one that there was no memory for.
        self.forwards: dict[GraphShape, Graph[Activations] | None] = {}

    def run(
        self, chunks: list[Chunk], cohorts: Sequence[Cohort] = (), edit: Edit | None = None
    ) -> tuple[Activations, Sampled]:
        """The outputs last until the next run.

        Decodes must come first. `cohorts` says which of them share a prefix.
        """
        decode_width = choose_decode_width(chunks, self.decode_limits)
        shape = choose_shape(chunks, decode_width, bool(cohorts), self.captured)
        if shape is None or (edit is not None and self._forward_graph(shape) is None):
            return self.run_eagerly(chunks, decode_width, cohorts, edit)
        indices, _ = batch_indices(chunks, cohorts, self.step.state.spare_row, shape)
        if edit is None:
            return self.captured[shape].replay(indices)
        return self._replay_then_sample(shape, indices, edit)

    def _replay_then_sample(
        self, shape: GraphShape, indices: NDArray[np.int32], edit: Edit
    ) -> tuple[Activations, Sampled]:
        """A graph has no place for the host's work, so this sampler runs launch by launch."""
        forward = self.forwards[shape]
        assert forward is not None
        activations = forward.replay(indices)
        with named_range("sample"):
            return activations, self.step.sample(forward.batch, activations.logits, edit)

    def _forward_graph(self, shape: GraphShape) -> Graph[Activations] | None:
        """Most engines never need these, so each is captured when it is first wanted."""
        if shape not in self.forwards:
            try:
                self.forwards[shape] = self._capture(shape, self.step.forward)
            except torch.OutOfMemoryError:
                if not self.is_alone:
                    raise  # this rank cannot run eagerly while the others go on to replay
                self.forwards[shape] = None
                logger.warning(
                    f"There is no memory for another graph, so constrained steps of "
                    f"{shape.num_tokens} tokens will be slower. Lower gpu_memory_utilization"
                )
        return self.forwards[shape]

    def run_eagerly(
        self,
        chunks: list[Chunk],
        decode_width: int,
        cohorts: Sequence[Cohort],
        edit: Edit | None = None,
    ) -> tuple[Activations, Sampled]:
        state = self.step.state
        indices, places = batch_indices(chunks, cohorts, state.spare_row)
        buffer = upload(indices, state.device)
        batch = eager_batch(chunks, buffer, places, state.block_tables, decode_width)
        with named_range("forward"):
            activations = self.step.forward(batch)
        with named_range("sample"):
            return activations, self.step.sample(batch, activations.logits, edit)

    def capture(self, shapes: list[GraphShape]) -> None:
        self._recorder = Recorder()
        # Largest first, so that the others fit in the memory that it leaves.
        self.shapes = sorted(shapes, key=lambda shape: -shape.num_tokens)
        for shape in progress_bar(self.shapes, desc="Capturing graphs", leave=False):
            self.captured[shape] = self._capture(shape, self.step)

    def _capture(self, shape: GraphShape, run: Callable[[Batch], Outputs]) -> Graph[Outputs]:
        state = self.step.state
        all_padding, places = batch_indices([], [], state.spare_row, shape)
        buffer = upload(all_padding, state.device)

        def new_batch() -> Batch:  # a forward pass leaves tensors of its own in the one it gets
            return graph_batch(shape, buffer, places, state.block_tables)

        graph, outputs = self._recorder.record(lambda: run(new_batch()))
        return Graph(graph, buffer, new_batch(), outputs)

    def warm_up(self, prompt_lens: list[int]) -> None:
        """Compile what only eager steps use, so that no request waits for it."""
        state = self.step.state
        state.count_tokens([state.spare_row], self.step.ops)
        spare = Request("spare", [], max_len=0, row=state.spare_row)
        if self.step.model.is_quantized:
            prompt_lens = [*prompt_lens, *QUANTIZED_TILE_TOKENS]
        for prompt_len in prompt_lens:
            end = min(prompt_len, state.max_model_len)
            chunk = Chunk(spare, 0, end, scored=range(0), sampled=range(0))
            self.run_eagerly([chunk], decode_width=1, cohorts=[])

    def forget(self) -> None:
        """Let go of the graphs. `shapes` still says which to capture again."""
        self.captured.clear()
        self.forwards.clear()

    def sleep(self) -> None:
        """Let go of the KV cache, and so of the graphs, which hold its addresses."""
        self.forget()
        self.step.renew_caches(torch.device("meta"))  # where tensors have a shape and no memory

    def wake_up(self) -> None:
        self.step.renew_caches(self.step.state.device)
        if self.shapes:
            self.capture(self.shapes)

    def close(self) -> None:
        self.forget()
        self.step.close()
