"""Running jobs through an engine and keeping what each step did, for counting and for drawing."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from minillm.course.jobs import Job
from minillm.engine import Limits, Plan
from minillm.engine.engine import Engine
from minillm.outputs import RequestOutput

Clock = Literal["steps", "seconds"] | Callable[[Plan], float]


class Span(NamedTuple):
    """A copy of a Chunk, which stays as it is when its request moves on."""

    name: str
    start: int
    end: int
    is_decode: bool
    num_sampled: int
    num_repeated: int  # tokens that had been computed before a preemption


class Table(NamedTuple):
    blocks: tuple[int, ...]
    num_computed: int


@dataclass(frozen=True)
class Step:
    began: float  # on the recording's clock
    seconds: float  # measured, whatever the clock
    spans: list[Span]
    preempted: list[str]
    # The pool after the step, by when the requests that it finished have left.
    tables: dict[str, Table]
    cached: frozenset[int]  # blocks that the prefix cache can find

    @property
    def num_tokens(self) -> int:
        return sum(span.end - span.start for span in self.spans)


@dataclass(repr=False)
class Trace:
    limits: Limits
    jobs: dict[str, Job]
    steps: list[Step] = field(default_factory=list)
    token_times: dict[str, list[float]] = field(default_factory=dict)
    results: dict[str, RequestOutput] = field(default_factory=dict)

    @property
    def duration(self) -> float:
        return max(times[-1] for times in self.token_times.values())

    @property
    def num_repeated(self) -> int:
        return sum(span.num_repeated for step in self.steps for span in step.spans)

    @property
    def num_preemptions(self) -> int:
        return sum(len(step.preempted) for step in self.steps)

    def time_to_first_token(self, name: str) -> float:
        return self.token_times[name][0] - self.jobs[name].arrival

    def pauses(self, name: str) -> list[float]:
        """The time between each of a job's tokens and the next."""
        return [later - earlier for earlier, later in pairwise(self.token_times[name])]

    def memory(self, step: Step) -> tuple[int, int]:
        """After a step: the token slots that requests hold, and how many of them are filled."""
        size = self.limits.block_size
        held = {block for table in step.tables.values() for block in table.blocks}
        empty = sum(len(t.blocks) * size - t.num_computed for t in step.tables.values())
        return len(held) * size, len(held) * size - empty

    @property
    def waste(self) -> float:
        """Over the whole run, the share of held slots that were empty."""
        held, filled = map(sum, zip(*map(self.memory, self.steps), strict=True))
        return 1 - filled / held if held else 0.0


def record(engine: Engine, jobs: Iterable[Job], clock: Clock = "steps") -> Trace:
    """Run the jobs to their end, adding each when its time has come.

    A step moves the clock on by 1, by the seconds that it took, or by `clock(plan)`. When the
    engine is idle the clock jumps to the next arrival. The prefix cache is left as it is found.
    """
    jobs = list(jobs)
    trace = Trace(engine.limits, {job.name: job for job in jobs})
    if len(trace.jobs) < len(jobs):
        raise ValueError("each job needs a name of its own")
    if isinstance(clock, str) and clock not in ("steps", "seconds"):
        raise ValueError(f"clock must be 'steps', 'seconds' or a function, not {clock!r}")
    if engine.has_unfinished_requests():
        raise RuntimeError("finish or abort the engine's requests before recording")
    coming = deque(sorted(jobs, key=lambda job: job.arrival))
    reached = dict.fromkeys(trace.jobs, 0)  # the furthest that each job has been computed
    now = 0.0
    try:
        while coming or engine.has_unfinished_requests():
            if not engine.has_unfinished_requests():
                now = max(now, coming[0].arrival)
            while coming and coming[0].arrival <= now:
                job = coming.popleft()
                engine.add_request(job.name, job.prompt, job.params)
                trace.results[job.name] = engine.requests[job.name][0].result
            started = time.perf_counter()
            plan, outputs = engine.step()
            seconds = time.perf_counter() - started
            if plan.chunks or plan.preempted:  # running ahead, a call may only collect
                trace.steps.append(snapshot(engine, plan, now, seconds, reached))
                now += clock(plan) if callable(clock) else clock == "steps"
            now += seconds if clock == "seconds" else 0
            for output in outputs:
                times = trace.token_times.setdefault(output.request_id, [])
                times += [now] * len(output.token_ids)
    finally:
        for name in trace.jobs:
            engine.abort(name)
    trace.results = {name: trace.results[name] for name in trace.jobs}
    return trace


def snapshot(
    engine: Engine, plan: Plan, began: float, seconds: float, reached: dict[str, int]
) -> Step:
    spans = []
    for chunk in plan.chunks:
        name, start, end = chunk.request.request_id, chunk.start, chunk.end
        is_decode = start >= chunk.request.prompt_len and len(chunk.sampled) == end - start
        repeated = 0 if is_decode else max(min(end, reached[name]) - start, 0)
        spans.append(Span(name, start, end, is_decode, len(chunk.sampled), repeated))
        reached[name] = max(reached[name], end - chunk.num_drafts)
    tables = {
        request.request_id: Table(tuple(request.blocks), request.num_computed)
        for request in engine.scheduler.running
    }
    preempted = [request.request_id for request in plan.preempted]
    return Step(began, seconds, spans, preempted, tables, frozenset(engine.pool.hash_of_block))
