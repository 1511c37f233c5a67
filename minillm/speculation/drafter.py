"""When to draft, and for whom."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from minillm.engine import Limits, Plan, Scheduler
from minillm.runner.graphs import Graphs
from minillm.runner.shapes import PREFILL_TOKENS, decode_shapes
from minillm.runner.step import Step
from minillm.speculation.config import SpeculativeConfig
from minillm.speculation.draft_model import DraftModel, DraftStep
from minillm.speculation.lookup import PromptLookup
from minillm.speculation.proposer import Proposer
from minillm.validation import refuse


class Drafter:
    def __init__(self, proposer: Proposer, config: SpeculativeConfig, vocab_size: int) -> None:
        self.proposer = proposer
        self.config = config
        self.vocab_size = vocab_size

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        """A large batch already keeps the device busy, so it gains nothing from guesses."""
        return 0 < len(scheduler.running) <= self.config.disable_by_batch_size

    @contextmanager
    def drafting(self, scheduler: Scheduler) -> Iterator[None]:
        """A step that fails drops its requests, so their drafts then need no clearing."""
        for request in scheduler.running:
            room = request.max_len - len(request.token_ids) - 1
            limit = min(self.config.num_speculative_tokens, room)
            is_decoding = request.num_computed == len(request.token_ids) - 1
            if is_decoding and limit > 0:
                guess = self.proposer.propose(request.token_ids, limit)
                request.drafts = self._checked(guess, limit)
        if scheduler.lacks_blocks():  # a guess is not worth a preemption
            clear_drafts(scheduler)
        yield
        clear_drafts(scheduler)

    def before_step(self, plan: Plan) -> None:
        self.proposer.before_step(plan)

    def close(self) -> None:
        self.proposer.close()

    def _checked(self, guess: Any, limit: int) -> list[int]:
        """An id outside the vocabulary would crash the device, far from its cause."""
        name = "what a proposer returns"
        if not isinstance(guess, list | tuple) or len(guess) > limit:
            refuse(name, f"a list of at most {limit} token ids", guess)
        for token_id in guess:
            if not (isinstance(token_id, Integral) and 0 <= int(token_id) < self.vocab_size):
                refuse(name, f"token ids from 0 to {self.vocab_size - 1}", guess)
        return list(guess)


def clear_drafts(scheduler: Scheduler) -> None:
    for request in scheduler.running:
        request.drafts = []


def make_drafter(
    config: SpeculativeConfig,
    limits: Limits,
    vocab_size: int,
    *,
    proposer: Proposer | None,  # the user's own
    make_draft_step: Callable[[type[Step]], Step],
    with_graphs: bool,
) -> Drafter:
    if proposer is not None:
        return Drafter(proposer, config, vocab_size)
    if config.method == "ngram":
        lookup = PromptLookup(config.prompt_lookup_max, config.prompt_lookup_min)
        return Drafter(lookup, config, vocab_size)
    # After a round that accepted every guess, the draft model has two tokens to compute.
    most_seqs = config.most_drafting(limits.max_num_seqs)
    graphs = Graphs(make_draft_step(DraftStep), decode_limits={1: most_seqs, 2: most_seqs})
    if with_graphs:
        graphs.capture(decode_shapes(graphs.decode_limits))
        # It has no graphs for prefills, so compile each matrix product that they use.
        graphs.warm_up(prompt_lens=[4, min(PREFILL_TOKENS), max(PREFILL_TOKENS)])
    return Drafter(DraftModel(graphs, limits), config, vocab_size)
