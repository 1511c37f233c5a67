"""When to draft, and for whom."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from minillm.engine import Limits, Plan, Request, Scheduler
from minillm.runner.graphs import Graphs
from minillm.runner.rows import Patch, RequestRows
from minillm.runner.shapes import PREFILL_TOKENS, decode_shapes
from minillm.runner.step import Step
from minillm.speculation.ahead import Copying
from minillm.speculation.config import SpeculativeConfig
from minillm.speculation.draft_model import DraftModel, DraftStep
from minillm.speculation.lookup import PromptLookup
from minillm.speculation.proposer import Proposer
from minillm.validation import refuse


class Drafter:
    """Asks a proposer on the host, so the engine must first collect the newest tokens."""

    runs_ahead = False

    def __init__(self, proposer: Proposer, config: SpeculativeConfig, state: RequestRows) -> None:
        self.proposer = proposer
        self.config = config
        self.state = state

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        """A large batch already keeps the device busy, so it gains nothing from guesses."""
        return 0 < len(scheduler.running) <= self.config.disable_by_batch_size

    @contextmanager
    def drafting(self, scheduler: Scheduler) -> Iterator[None]:
        """A step that fails drops its requests, so their drafts then need no clearing."""
        for request in scheduler.running:
            room = request.max_len - request.num_tokens - 1
            limit = min(self.config.num_speculative_tokens, room)
            is_decoding = request.num_computed == request.num_tokens - 1
            is_allowed = request.constraint is None or request.constraint.allows_drafts
            if is_decoding and is_allowed and limit > 0:
                request.drafts = self.drafts_for(request, limit)
        if scheduler.lacks_blocks():  # a guess is not worth a preemption
            clear_drafts(scheduler)
        yield
        clear_drafts(scheduler)

    def drafts_for(self, request: Request, limit: int) -> list[int]:
        return self._checked(self.proposer.propose(request.token_ids, limit), limit)

    def before_step(self, plan: Plan) -> None:
        self._write_drafts(plan)
        self.proposer.before_step(plan)

    def sleep(self) -> None:
        if isinstance(self.proposer, DraftModel):
            self.proposer.hash_of_block.clear()
            self.proposer.graphs.sleep()

    def wake_up(self) -> None:
        if isinstance(self.proposer, DraftModel):
            self.proposer.graphs.wake_up()

    def close(self) -> None:
        self.proposer.close()

    def _write_drafts(self, plan: Plan) -> None:
        """They go after their row's tokens, where the step reads them like any others."""
        drafting = [chunk.request for chunk in plan.chunks if chunk.request.drafts]
        patches = [Patch(each.row, len(each.token_ids), each.drafts) for each in drafting]
        self.state.write(self.state.tokens, patches)

    def _checked(self, guess: Any, limit: int) -> list[int]:
        """An id outside the vocabulary would crash the device, far from its cause."""
        name = "what a proposer returns"
        vocab_size = self.state.vocab_size
        if not isinstance(guess, list | tuple) or len(guess) > limit:
            refuse(name, f"a list of at most {limit} token ids", guess)
        for token_id in guess:
            if not (isinstance(token_id, Integral) and 0 <= int(token_id) < vocab_size):
                refuse(name, f"token ids from 0 to {vocab_size - 1}", guess)
        return list(guess)


class DrafterAhead(Drafter):
    """The device makes the drafts, as ahead.py explains. The host's drafts are placeholders."""

    runs_ahead = True

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        if not super().is_worthwhile(scheduler):
            return False
        # No graph holds both drafts and a prefill, and a step without a graph is far slower.
        may_admit = scheduler.waiting and scheduler.free_rows
        is_in_mid_prompt = any(request.gap > 1 for request in scheduler.running)
        return not (may_admit or is_in_mid_prompt)

    def before_step(self, plan: Plan) -> None:
        self.proposer.before_step(plan)  # the placeholders are not sent to the device


class LookupAhead(DrafterAhead):
    def __init__(self, proposer: Proposer, config: SpeculativeConfig, state: RequestRows) -> None:
        super().__init__(proposer, config, state)
        # The host's text is a step old, so it asks for a longer copy than the device will.
        self.copying = Copying(ending_size=config.prompt_lookup_min + 1)

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        return super().is_worthwhile(scheduler) and self.copying.is_common(scheduler.running)

    def drafts_for(self, request: Request, limit: int) -> list[int]:
        return [0] * limit


class DraftModelAhead(DrafterAhead):
    proposer: DraftModel

    def drafts_for(self, request: Request, limit: int) -> list[int]:
        return self.proposer.placeholders(request.num_tokens, limit)


def clear_drafts(scheduler: Scheduler) -> None:
    for request in scheduler.running:
        request.drafts = []


def make_drafter(
    config: SpeculativeConfig,
    limits: Limits,
    state: RequestRows,
    *,
    proposer: Proposer | None,  # the user's own
    make_draft_step: Callable[[Callable[..., Step]], Step],
    with_graphs: bool,
    runs_ahead: bool,
) -> Drafter:
    if proposer is not None:
        return Drafter(proposer, config, state)
    if config.method == "ngram":
        lookup = PromptLookup(config.prompt_lookup_max, config.prompt_lookup_min)
        if runs_ahead:
            return LookupAhead(lookup, config, state)
        return Drafter(lookup, config, state)
    # After a round that accepted every guess, the draft model has two tokens to compute.
    most_seqs = config.most_drafting(limits.max_num_seqs)
    graphs = Graphs(make_draft_step(DraftStep), decode_limits={1: most_seqs, 2: most_seqs})
    if with_graphs:
        graphs.capture(decode_shapes(graphs.decode_limits))
        # It has no graphs for prefills, so compile each matrix product that they use.
        graphs.warm_up(prompt_lens=[4, min(PREFILL_TOKENS), max(PREFILL_TOKENS)])
    draft_model = DraftModel(graphs, limits, runs_ahead)
    if runs_ahead:
        return DraftModelAhead(draft_model, config, state)
    return Drafter(draft_model, config, state)
