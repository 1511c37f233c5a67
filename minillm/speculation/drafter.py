"""When to draft, and for whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from minillm.engine import Plan, Scheduler
from minillm.speculation.config import SpeculativeConfig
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
