"""What a rank's runner does beside a lone one's: it keeps in step with the others, or stops all."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

import torch
from torch import Tensor

from minillm.engine import Chunk
from minillm.parallel.group import Group
from minillm.parallel.meeting import describe_error
from minillm.parallel.split import Split
from minillm.runner.cohorts import Cohort
from minillm.runner.graphs import Graphs
from minillm.runner.runner import Runner
from minillm.runner.step import Activations, Edit, Sampled


class RankRunner(Runner):
    def __init__(self, graphs: Graphs, group: Group, split: Split) -> None:
        super().__init__(graphs)
        self.group = group
        self.split = split
        group.watchdog.stops.insert(0, graphs.forget)  # NCCL cannot end while a graph holds it
        # This also runs if the engine is dropped, and when Python exits.
        self._end = weakref.finalize(self, end, graphs, group, self.stream, os.getpid())

    @contextmanager
    def on_device(self) -> Iterator[None]:
        watchdog = self.group.watchdog
        watchdog.check()
        with interrupt_put_off(), watchdog.watching(watchdog.seconds), super().on_device():
            yield
        watchdog.check()  # an aborted collective leaves wrong results, which must not be used

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that every rank takes part in. An error inside stops them all.

        If this rank went on instead, its next all-reduce would meet the others' unfinished one.
        """
        try:
            yield
        except BaseException as error:
            self.group.watchdog.check()  # an earlier failure is the cause of this one
            self.group.watchdog.fail(describe_error(self.group.rank, error))
            raise

    def run(
        self, chunks: list[Chunk], cohorts: list[Cohort], edit: Edit | None
    ) -> tuple[Activations, Sampled]:
        with self.together():
            return super().run(chunks, cohorts, edit)

    def weight_shape(self, name: str) -> tuple[int, ...]:
        return self.split.whole_shape(name, super().weight_shape(name))

    def copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, whole in weights.items():
            super().copy_weights({name: self.split.take(name, whole)})
            self.group.watchdog.note_progress()

    def wake_up(self) -> None:
        with self.together():  # capturing a graph runs its all-reduces
            super().wake_up()

    def close(self) -> None:
        self._end()


def end(graphs: Graphs, group: Group, stream: torch.cuda.Stream | None, owner: int) -> None:
    if os.getpid() != owner:
        return  # a fork has copied the engine, but the ranks are still its parent's
    try:
        if stream is not None:
            with group.watchdog.watching(group.watchdog.seconds):
                stream.synchronize()  # the others need this rank's part of a step that ran ahead
    finally:
        group.close()
        graphs.close()


@contextmanager
def interrupt_put_off() -> Iterator[None]:
    """Delay Ctrl-C until the block ends, so that it leaves no step or start half done."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Ctrl-C raises nothing on this thread
        return
    interrupted_frames = []

    def put_off(number: int, frame: FrameType | None) -> None:
        interrupted_frames.append(frame)
        signal.signal(signal.SIGINT, handler)  # a second one does not wait

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupted_frames:
        handler(signal.SIGINT, interrupted_frames.pop())
