"""The loop. A step is scheduled on the host, launched on the device, and collected.

`_plain_step` does those three in order, so host and device take turns to be idle. `_step_ahead`
launches the next step before it collects the last, so that both work at once.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from minillm.engine.audit import Audit, is_swapped
from minillm.engine.block_pool import BlockPool
from minillm.engine.completion import Completion
from minillm.engine.intake import Intake
from minillm.engine.interfaces import ChunkResult, DrafterLike, LaunchedLike, RunnerLike
from minillm.engine.plan import Chunk, Limits, Plan
from minillm.engine.prompts import Prompt
from minillm.engine.scheduler import Scheduler
from minillm.engine.turns import Result, Turns, nothing
from minillm.outputs import Stats, StepOutput
from minillm.sampling_params import SamplingParams
from minillm.validation import refuse

AnyRunner = TypeVar("AnyRunner", bound=RunnerLike)


class EngineBusy(RuntimeError):
    """Requests are unfinished."""


class Engine(Generic[AnyRunner]):
    """Invariant: between calls, at most one step is launched and not yet collected."""

    # The state that a reset replaces.
    pool: BlockPool
    scheduler: Scheduler
    requests: dict[str, list[Completion]]  # the unfinished ones, with their samples
    _audit: Audit
    _in_flight: LaunchedLike | None
    _outputs: list[StepOutput]  # for the next call of `step` to return

    def __init__(
        self,
        runner: AnyRunner,
        intake: Intake,
        limits: Limits,
        *,
        runs_ahead: bool = False,
        drafter: DrafterLike | None = None,
        window: int | None = None,  # if no layer looks further back than this
        scheduler_cls: type[Scheduler] = Scheduler,
        block_pool_cls: type[BlockPool] = BlockPool,
    ) -> None:
        self.runner = runner
        self.intake = intake
        self.tokenizer = intake.tokenizer
        self.limits = limits
        self.runs_ahead = runs_ahead
        self.drafter = drafter
        self.is_audited = is_swapped(scheduler_cls, block_pool_cls)  # a user's plans are checked
        self.closed = False
        # minillm.training sets these two, and either makes `add_request` refuse.
        self.is_asleep = False  # without a KV cache
        self.half_loaded: set[str] = set()  # the weights of an update that was cut short
        self.totals: Counter[str] = Counter()
        self._window = window
        self._scheduler_cls = scheduler_cls
        self._block_pool_cls = block_pool_cls
        self._turns = Turns()
        self._start_afresh()

    # The loop.

    def step(self) -> tuple[Plan, list[StepOutput]]:
        """Launch one step. When running ahead, the outputs are those of the step before it."""
        return self._turns.run(partial(self._all_or_reset, self._step))

    def _step(self) -> tuple[Plan, list[StepOutput]]:
        with self.runner.on_device():
            if self.drafter and self.drafter.is_worthwhile(self.scheduler):
                plan = self._step_with_drafts(self.drafter)
            elif self.runs_ahead:
                plan = self._step_ahead()
            else:
                plan = self._plain_step()
        outputs = self._outputs
        self._outputs = []
        return plan, outputs

    def _plain_step(self) -> Plan:
        plan = self._schedule()
        launched = self._launch(plan)
        self._collect(launched)
        return plan

    def _step_ahead(self) -> Plan:
        if self.scheduler.lacks_blocks():
            self._catch_up()  # a request may have ended, and then none need be preempted
        plan = self._schedule()
        launched = self._launch(plan)
        self._collect(self._in_flight)  # the step before, while the device works on this one
        self._in_flight = launched
        return plan

    def _step_with_drafts(self, drafter: DrafterLike) -> Plan:
        if drafter.runs_ahead:
            with drafter.drafting(self.scheduler):
                return self._step_ahead()
        self._catch_up()  # drafts from the host continue from the newest token
        with drafter.drafting(self.scheduler):
            return self._plain_step()

    def _catch_up(self) -> None:
        """Collect the step in flight, if there is one, so that the host has seen every token."""
        self._collect(self._in_flight)
        self._in_flight = None

    def _schedule(self) -> Plan:
        with self.runner.named_range("schedule"):
            plan = self.scheduler.schedule()
        if self.is_audited:
            self._audit.check(plan)
        if self.requests and not (plan.chunks or plan.preempted or self._in_flight):
            raise RuntimeError("the scheduler planned nothing, though requests are waiting")
        self.totals["preemptions"] += len(plan.preempted)
        for chunk in plan.admitted:
            self._count_admission(chunk)
        return plan

    def _launch(self, plan: Plan) -> LaunchedLike | None:
        if not plan.chunks:
            return None
        self.totals["steps"] += 1
        constrain = None
        if self.intake.has_met_constraints and any(c.request.constraint for c in plan.chunks):
            constrain = self._constrain
        before_step = None
        if self.drafter is not None:
            before_step = self.drafter.before_step
            # The scheduler has counted one new token for a chunk, and each draft may add another.
            for chunk in plan.chunks:
                chunk.request.num_pending += chunk.num_drafts
        return self.runner.launch(plan, before_step, constrain)

    def _constrain(self, chunks: list[Chunk], batch: Any, scores: Any) -> None:
        """The runner calls this after it has launched the forward pass, and before the sampler.

        A mask depends on the newest token, which a host that runs ahead has not seen. But only the
        sampler needs the mask. So the host catches up here, while the device is still busy.
        """
        self._catch_up()
        with self.runner.named_range("constrain"):
            self.intake.editor.edit(chunks, batch, scores)

    def _collect(self, launched: LaunchedLike | None) -> None:
        if launched is None:
            return
        with self.runner.named_range("collect"):
            for result in launched.wait():
                if not result.chunk.request.finished:  # it may have stopped since the launch
                    self._take_result(result)

    def _take_result(self, result: ChunkResult) -> None:
        """Hand a chunk's new tokens to its request's `Completion`, which makes them into text."""
        chunk = result.chunk
        request = chunk.request
        num_sampled = len(chunk.sampled)
        request.num_pending -= num_sampled
        if num_sampled > 1:  # it verified drafts
            num_accepted = len(result.token_ids) - 1
            self.totals["draft_tokens"] += chunk.num_drafts
            self.totals["accepted_tokens"] += num_accepted
            # Roll back, so that the next step overwrites the keys of the rejected drafts.
            request.num_computed -= chunk.num_drafts - num_accepted
            self._audit.roll_back(request)
        sample = self.requests[request.request_id][request.index]
        self._report(sample, sample.add(result))
        if not result.is_finite:
            # A NaN spreads to the other tokens of its chunk, even to earlier ones.
            self.pool.unpublish(request, start=0)

    def _report(self, sample: Completion, output: StepOutput | None) -> None:
        """Keep an output for `step` to return, and let go of its sample if that has ended."""
        if output is None:
            return
        self._outputs.append(output)
        metrics = sample.result.metrics
        if metrics.first_token_ts is None and output.token_ids:
            metrics.first_token_ts = time.monotonic()
        if output.finish_reason:
            sample.request.finished = True
            self.scheduler.remove(sample.request)
            if sample.result.finished:
                metrics.last_token_ts = time.monotonic()
                del self.requests[output.request_id]

    # What else callers ask for. Like a step, each change waits for a turn of its own.

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request, or raise ValueError if it could never run."""
        self._turns.run(partial(self._add_request, request_id, prompt, params))

    def abort(self, request_id: str) -> None:
        """Drop a request wherever it is. An id that is unknown or has finished is harmless."""
        if not self.closed:
            drop = partial(self._drop, request_id)
            self._turns.run_or_defer(partial(self._all_or_reset, drop))

    def reset(self) -> None:
        """Drop every request and empty the prefix cache."""
        self._turns.run(self._start_afresh)

    def use_scheduler(self, scheduler_cls: type[Scheduler]) -> None:
        """Change to another of minillm's own schedulers, which needs no audit."""
        self.while_idle("use_scheduler", partial(setattr, self, "_scheduler_cls", scheduler_cls))

    def while_idle(self, name: str, change: Callable[[], None] = nothing) -> None:
        """Empty the prefix cache, after a change that no request could survive."""

        def change_if_idle() -> None:
            if self.has_unfinished_requests():
                raise EngineBusy(f"{name} cannot run while requests are unfinished")
            self._all_or_reset(change)
            self._start_afresh()

        self._turns.run(change_if_idle)

    def close(self) -> None:
        """Free the memory even if something, such as a notebook's traceback, still holds us."""
        self._turns.run(self._close)

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests or self._outputs)

    def will_report(self, request_id: str) -> bool:
        """Whether a later step still has outputs for this request."""
        if request_id in self.requests:
            return True
        return any(output.request_id == request_id for output in self._outputs)

    @property
    def request_ids(self) -> set[str]:
        """All those that it `will_report`."""
        return set(self.requests) | {output.request_id for output in self._outputs}

    @property
    def stats(self) -> Stats:
        return Stats(
            steps=self.totals["steps"],
            preemptions=self.totals["preemptions"],
            prefix_hit_tokens=self.totals["prefix_hit_tokens"],
            lm_head_rows=self.runner.lm_head_rows,
            draft_tokens=self.totals["draft_tokens"],
            accepted_tokens=self.totals["accepted_tokens"],
            free_blocks=len(self.pool.free),
            total_blocks=self.limits.num_blocks,
        )

    # Requests coming and going.

    def _add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None) -> None:
        if self.is_asleep:
            raise RuntimeError("this LLM is asleep: call wake_up first")
        if self.half_loaded:
            raise RuntimeError("load_weights was cut short: call it again with the same names")
        if not isinstance(request_id, str) or request_id in self.requests:
            refuse("request_id", "a string that no unfinished request has", request_id)
        samples = self.intake.samples(request_id, prompt, params)
        self._all_or_reset(partial(self._queue, request_id, samples))

    def _queue(self, request_id: str, samples: list[Completion]) -> None:
        self.totals["requests"] += 1
        self.requests[request_id] = samples
        for sample in samples:
            self.scheduler.add(sample.request)
        if samples[0].request.max_len == 1:  # a text of one token to score needs no computing
            self._report(samples[0], samples[0].finish("length"))

    def _count_admission(self, chunk: Chunk) -> None:
        """For the statistics. What lies before a request's first chunk was in the prefix cache."""
        request = chunk.request
        self.totals["prefix_hit_tokens"] += chunk.start
        if request.index == 0 and not request.was_admitted:
            result = self.requests[request.request_id][0].result
            result.num_cached_tokens = chunk.start
            result.metrics.scheduled_ts = time.monotonic()
        request.was_admitted = True

    def _drop(self, request_id: str) -> None:
        for sample in self.requests.pop(request_id, ()):
            if not sample.request.finished:
                sample.request.finished = True
                self.scheduler.remove(sample.request)
        self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def _all_or_reset(self, change: Callable[[], Result]) -> Result:
        """A change that is cut short, by an error or Ctrl-C, leaves nothing that can be trusted.

        Not even the prefix cache, whose blocks are published before they are written.
        """
        if self.closed:
            raise RuntimeError("this LLM is closed")
        try:
            return change()
        except BaseException:
            self._start_afresh()
            raise

    def _start_afresh(self) -> None:
        self.pool = self._block_pool_cls(self.limits)
        self.scheduler = self._scheduler_cls(self.limits, self.pool)
        self.requests = {}
        self._audit = Audit(self.scheduler, self._window)
        self._in_flight = None
        self._outputs = []

    def _close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._start_afresh()
        self.runner.close()
        if self.drafter:
            self.drafter.close()
