"""The interface of anything that guesses tokens."""

from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any

from minillm.engine.plan import Plan
from minillm.validation import refuse


class Proposer(ABC):
    """A bad guess costs time. It never changes the output."""

    @abstractmethod
    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """Guess up to `limit` tokens that follow `token_ids`, which must be left unchanged."""

    def before_step(self, plan: Plan) -> None:  # noqa: B027 (most proposers have nothing to do)
        """Called for every step, once the request rows on the device are up to date."""

    def close(self) -> None:  # noqa: B027
        """Called when the engine closes."""


def checked_drafts(guess: Any, limit: int, vocab_size: int) -> list[int]:
    """An id outside the vocabulary would crash the device, far from its cause."""
    if not isinstance(guess, list | tuple) or len(guess) > limit:
        refuse("what a proposer returns", f"a list of at most {limit} token ids", guess)
    if not all(isinstance(token, Integral) and 0 <= int(token) < vocab_size for token in guess):
        refuse("what a proposer returns", f"token ids from 0 to {vocab_size - 1}", guess)
    return list(guess)
