"""What the scheduler decided for one step, as plain data."""

from dataclasses import dataclass, field

from minillm.engine.request import Request


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `end - 1` of one request. It is a prefill, a decode or a part of one."""

    request: Request
    start: int
    end: int
    scored: range  # positions whose logits score the prompt
    sampled: range  # positions whose logits are sampled: none, the last, or more with drafts

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def num_drafts(self) -> int:
        return max(len(self.sampled) - 1, 0)


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Chunk] = field(default_factory=list)  # first chunks, of new or resumed requests
    preempted: list[Request] = field(default_factory=list)
    num_tokens: int = 0
