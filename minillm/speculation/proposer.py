"""The interface of anything that guesses tokens."""

from abc import ABC, abstractmethod

from minillm.engine.plan import Plan


class Proposer(ABC):
    """A bad guess costs time. It never changes the output."""

    @abstractmethod
    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """Guess up to `limit` tokens that follow `token_ids`, which must be left unchanged."""

    def before_step(self, plan: Plan) -> None:  # noqa: B027 (most proposers have nothing to do)
        """Called for every step, once the request rows on the device are up to date."""

    def close(self) -> None:  # noqa: B027
        """Called when the engine closes."""
