"""When the host and the device work on each of an engine's steps, on one clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from minillm.engine.engine import Engine


class Interval(NamedTuple):
    lane: str  # "host" or "device"
    what: str  # the host's "schedule", "launch", "wait" or "collect"; the device's "run"
    step: int  # below 0 for one that was launched before time zero
    start_ms: float
    end_ms: float


def event() -> torch.cuda.Event:
    """The device notes the time when it has done all that was queued before this."""
    marker = torch.cuda.Event(enable_timing=True)
    marker.record()
    return marker


class Recorder:
    """Stands in for the runner's `launch`, and for a graph's `replay`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.real_launch = engine, engine.runner.launch
        self.on_gpu = engine.runner.is_gpu
        self.intervals: list[Interval] = []
        self.events: dict[int, tuple[torch.cuda.Event, torch.cuda.Event]] = {}
        self.step = self.collected = -1
        self.zero = self.last = time.perf_counter()

    def mark(self, what: str, step: int) -> None:
        """The host has been doing this since the last mark."""
        start, self.last = self.last, time.perf_counter()
        times = 1e3 * (start - self.zero), 1e3 * (self.last - self.zero)
        self.intervals.append(Interval("host", what, step, *times))

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        step = self.step
        self.mark("schedule", step)
        before = event() if self.on_gpu else None
        launched = self.real_launch(*args, **kwargs)
        if before is not None and step not in self.events:  # no graph was replayed
            self.events[step] = before, event()
        self.mark("launch", step)
        real_wait, done = launched.wait, launched.done

        def wait() -> Any:
            if done is not None:
                done.synchronize()
            self.mark("wait", step)
            self.collected = step
            del launched.wait
            return real_wait()

        launched.wait = wait  # type: ignore[method-assign]
        return launched

    @contextmanager
    def watching(self) -> Iterator[None]:
        real_replay: Callable[..., None] = torch.cuda.CUDAGraph.replay

        def replay(graph: torch.cuda.CUDAGraph) -> None:
            before = event()
            real_replay(graph)
            self.events[self.step] = before, event()

        with (
            patch.object(self.engine.runner, "launch", self.launch),
            patch.object(torch.cuda.CUDAGraph, "replay", replay),
        ):
            yield


def record_timeline(engine: Engine, steps: int, unrecorded: int = 3) -> list[Interval]:
    """Runs some steps to settle, and then the steps that are returned, from time zero.

    The device's interval is a graph's replay. For an eager step it is the whole launch, with the
    gaps between its kernels. A CPU has no device lane, since launching is doing the work.
    """
    recorder = Recorder(engine)
    with engine.runner.on_device(), recorder.watching():
        if recorder.on_gpu:
            torch.cuda.synchronize()
            (origin := event()).synchronize()
        recorder.zero = recorder.last = time.perf_counter()
        for recorder.step in range(-unrecorded, steps + 1):  # one more, to collect the last
            engine.step()
            recorder.mark("collect", recorder.collected)
        if recorder.on_gpu:
            torch.cuda.synchronize()
    intervals = list(recorder.intervals)
    for step, (start, end) in recorder.events.items():
        times = origin.elapsed_time(start), origin.elapsed_time(end)
        intervals.append(Interval("device", "run", step, *times))
    begin, finish = (
        next(i.start_ms for i in intervals if (i.what, i.step) == ("schedule", step))
        for step in (0, steps)
    )
    return [
        i._replace(start_ms=max(i.start_ms, begin) - begin, end_ms=min(i.end_ms, finish) - begin)
        for i in intervals
        if i.end_ms > begin and i.start_ms < finish
    ]
