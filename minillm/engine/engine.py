"""The loop: schedule a step, launch it, collect what an earlier launch sampled."""

from __future__ import annotations

import dataclasses
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minillm.engine.completion import Completion
from minillm.engine.audit import Audit
from minillm.engine.plan import Limits, Plan
from minillm.engine.prompts import Prompt, check_runnable, read_prompt
from minillm.engine.request import Request
from minillm.outputs import CompletionOutput, RequestOutput, Stats, StepOutput
from minillm.sampling_params import SamplingParams
from minillm.speculation.proposer import Proposer, checked_drafts
from minillm.text.tokenizer import Tokenizer
from minillm.validation import refuse

if TYPE_CHECKING:
    from minillm.options import Options
    from minillm.runner.runner import Launched, Runner


class Engine:
    """Invariant: between calls, at most one step is launched and not yet collected."""

    def __init__(
        self,
        options: Options,
        limits: Limits,
        runner: Runner,
        tokenizer: Tokenizer | None,
        proposer: Proposer | None,
    ) -> None:
        self.options, self.limits, self.runner = options, limits, runner
        self.tokenizer, self.proposer = tokenizer, proposer
        self.speculation = options.speculation()
        run_ahead = options.async_scheduling
        self.run_ahead = runner.device.type == "cuda" if run_ahead is None else run_ahead
        self.eos_ids = set(runner.config.eos_token_ids) | (
            tokenizer.eos_ids if tokenizer else set()
        )
        self._seeds = random.Random(None if options.seed is None else int(options.seed))
        self._totals: Counter[str] = Counter()
        self.closed = False
        self.is_audited = options.swaps_scheduling
        self.reset()

    def reset(self) -> None:
        """Drop every request and empty the prefix cache."""
        self.pool = self.options.block_pool_cls(self.limits)
        self.scheduler = self.options.scheduler_cls(self.limits, self.pool)
        self.requests: dict[str, list[Completion]] = {}  # the unfinished ones
        self._audit = Audit(self.scheduler)
        self._in_flight: Launched | None = None
        self._outputs: list[StepOutput] = []  # for the next call of step to return

    @contextmanager
    def _all_or_reset(self) -> Iterator[None]:
        """A change that is cut short, by an error or Ctrl-C, leaves nothing that can be trusted.

        Not even the prefix cache, whose blocks are published before they are written.
        """
        if self.closed:
            raise RuntimeError("this LLM is closed")
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def close(self) -> None:
        """Free the memory even if something, such as a notebook's traceback, still holds us."""
        self.closed = True
        self.reset()
        self.runner.stepper.close()
        if self.proposer is not None:
            self.proposer.close()

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request, or raise ValueError if it could never run."""
        if not isinstance(request_id, str) or request_id in self.requests:
            refuse("request_id", "a string that no unfinished request has", request_id)
        if not isinstance(params, SamplingParams | None):
            refuse("sampling_params", "a SamplingParams", params)
        # A copy, checked again, since the caller may change theirs at any time.
        params = dataclasses.replace(params) if params else SamplingParams()
        text, token_ids = read_prompt(prompt, self.tokenizer)
        max_len = self.limits.max_model_len
        check_runnable(token_ids, params, self.runner.config.vocab_size, max_len)
        if params.stop_strings and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, but skip_tokenizer_init=True")
        if params.max_tokens is not None:
            max_len = min(max_len, len(token_ids) + params.max_tokens)
        seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed)

        scores_prompt = params.prompt_logprobs is not None
        result = RequestOutput(request_id, text, token_ids, [], [None] if scores_prompt else None)
        samples = []
        for index in range(params.n):
            result.outputs.append(
                CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            )
            request = Request(request_id, list(token_ids), max_len, params, index, seed + index)
            samples.append(Completion(request, result, self.tokenizer, self.eos_ids))
        with self._all_or_reset():
            self.requests[request_id] = samples
            for sample in samples:
                self.scheduler.add(sample.request)
            if max_len == 1:  # a text of one token to score, which leaves nothing to compute
                samples[0].add_prompt_logprobs([])
                self._report(samples[0], samples[0].add_tokens([], None))

    def abort(self, request_id: str) -> None:
        """Drop a request wherever it is. An id that is unknown or has finished is harmless."""
        with self._all_or_reset():
            for sample in self.requests.pop(request_id, ()):
                if not sample.request.finished:
                    sample.request.finished = True
                    self.scheduler.remove(sample.request)
            self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests or self._outputs)

    @property
    def request_ids(self) -> set[str]:
        """Of the requests that a later step will still report on."""
        return {*self.requests, *(output.request_id for output in self._outputs)}

    def step(self) -> tuple[Plan, list[StepOutput]]:
        """Launch one step. When running ahead, the outputs are those of the step before it."""
        with self._all_or_reset(), self.runner.on_device():
            plan = self._step()
            outputs, self._outputs = self._outputs, []
        return plan, outputs

    def _step(self) -> Plan:
        if self._in_flight and self.scheduler.lacks_blocks():
            self._collect()  # a request may have ended, and then none need be preempted
        drafting = self._draft()
        plan = self.scheduler.schedule()
        if self.is_audited:
            self._audit.check(plan)
        if not plan.chunks and self._in_flight is None and self.requests and not plan.preempted:
            raise RuntimeError("the scheduler planned nothing, though requests are waiting")
        launched = self.runner.launch(plan, self.proposer) if plan.chunks else None
        self._count(plan)
        if drafting:
            self._drop_drafts()
        self._collect()  # the step before, while the device works on this one
        self._in_flight = launched
        if drafting or not self.run_ahead:
            self._collect()
        return plan

    def _draft(self) -> bool:
        """Ask the proposer for guesses, unless the batch is too large to gain from them."""
        if self.proposer is None or self.speculation is None:
            return False
        if not 0 < len(self.scheduler.running) <= self.speculation.disable_by_batch_size:
            return False
        self._collect()  # a guess starts from the newest token
        for request in self.scheduler.running:
            room = request.max_len - len(request.token_ids) - 1
            limit = min(self.speculation.num_speculative_tokens, room)
            if limit > 0 and request.num_computed == len(request.token_ids) - 1:
                guess = self.proposer.propose(request.token_ids, limit)
                request.drafts = checked_drafts(guess, limit, self.runner.config.vocab_size)
        if self.scheduler.lacks_blocks():  # a guess is not worth a preemption
            self._drop_drafts()
        return True

    def _drop_drafts(self) -> None:
        for request in self.scheduler.running:
            request.drafts = []

    def _collect(self) -> None:
        launched, self._in_flight = self._in_flight, None
        for chunk, token_ids, logprobs, prompt_logprobs in launched.wait() if launched else ():
            request = chunk.request
            if request.finished or not (token_ids or prompt_logprobs):
                continue  # it stopped after this step was launched, or is in mid-prompt
            sample = self.requests[request.request_id][request.index]
            if prompt_logprobs:
                sample.add_prompt_logprobs(prompt_logprobs)
            if token_ids:
                request.num_pending -= 1
            if len(chunk.sampled) > 1:
                self._totals["draft_tokens"] += chunk.num_drafts
                self._totals["accepted_tokens"] += len(token_ids) - 1
                request.num_computed -= len(chunk.sampled) - len(token_ids)  # rejected drafts
                self._audit.roll_back(request)
            if token_ids or sample.output.finish_reason:
                self._report(sample, sample.add_tokens(token_ids, logprobs))

    def _report(self, sample: Completion, output: StepOutput) -> None:
        self._outputs.append(output)
        if output.finish_reason:
            sample.request.finished = True
            self.scheduler.remove(sample.request)
            if sample.result.finished:
                del self.requests[output.request_id]

    def _count(self, plan: Plan) -> None:
        self._totals["steps"] += bool(plan.chunks)
        self._totals["preemptions"] += len(plan.preempted)
        for chunk in plan.admitted:
            self._totals["prefix_hit_tokens"] += chunk.start
            request = chunk.request
            if request.index == 0 and not request.was_admitted:
                self.requests[request.request_id][0].result.num_cached_tokens = chunk.start
            request.was_admitted = True

    @property
    def stats(self) -> Stats:
        totals = ("steps", "preemptions", "prefix_hit_tokens", "draft_tokens", "accepted_tokens")
        return Stats(
            **{name: self._totals[name] for name in totals},
            lm_head_rows=self.runner.lm_head_rows,
            free_blocks=len(self.pool.free),
            total_blocks=self.limits.num_blocks,
        )
