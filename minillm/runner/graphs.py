"""CUDA graphs: a decode step's hundreds of launches, recorded once and replayed as one."""

import gc
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.runner.inputs import GraphShape, StepInputs, pack_inputs
from minillm.runner.step import Step, StepResult
from minillm.runner.transfer import upload


class Graph(NamedTuple):
    """A graph holds addresses. It always reads `packed` and always writes `result`."""

    graph: torch.cuda.CUDAGraph
    packed: Tensor
    result: StepResult

    def replay(self, inputs: StepInputs) -> StepResult:
        """The result lasts until the next replay of any graph, since they share their memory."""
        self.packed.copy_(torch.from_numpy(inputs.packed).pin_memory(), non_blocking=True)
        self.graph.replay()
        return self.result


def batch_sizes(most: int) -> list[int]:
    """The sizes that get a graph. A batch is padded to the next one up."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, most, 128)]
    return [size for size in sizes if size < most] + [most]


def capture(step: Step, shapes: Iterable[GraphShape]) -> dict[GraphShape, Graph]:
    graphs, memory = {}, torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(step.state.device)
    was_collecting = gc.isenabled()
    gc.disable()  # freeing another engine's graph in mid-capture would spoil this one
    try:
        for shape in shapes:
            inputs = pack_inputs([], shape.width, step.state.spare_row, shape)  # all padding
            packed = upload(inputs.packed, step.state.device)
            step(inputs, inputs.unpack(packed))  # compiles kernels, which a capture may not do
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                result = step(inputs, inputs.unpack(packed))
            graphs[shape] = Graph(graph, packed, result)
    finally:
        if was_collecting:
            gc.enable()
    return graphs
