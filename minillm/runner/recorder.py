"""Recording a function's kernel launches as a CUDA graph."""

import gc
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Outputs = TypeVar("Outputs")
ONE_CAPTURE_AT_A_TIME = threading.Lock()


@cache
def capture_stream(running_stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has ever met, so engines share this one."""
    return torch.cuda.Stream(running_stream.device)


class Recorder:
    """Its graphs share their working memory, so a replay spoils the outputs of the one before."""

    def __init__(self) -> None:
        self.memory = torch.cuda.graph_pool_handle()
        self.stream = capture_stream(torch.cuda.current_stream())

    def record(self, run: Callable[[], Outputs]) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        """A graph of `run`, and the tensors that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        running_stream = torch.cuda.current_stream()
        with ONE_CAPTURE_AT_A_TIME, torch.cuda.stream(self.stream):
            self.stream.wait_stream(running_stream)
            run()  # compiles kernels and makes workspaces, which a capture may not do
            was_collecting = gc.isenabled()
            gc.disable()  # freeing another engine's graph in mid-capture would spoil this one
            try:
                with torch.cuda.graph(
                    graph, self.memory, self.stream, capture_error_mode="thread_local"
                ):
                    outputs = run()
            finally:
                if was_collecting:
                    gc.enable()
        return graph, outputs
