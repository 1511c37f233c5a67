"""What the engine gives back."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None = None


TopLogprobs = dict[int, Logprob]  # for one position: its own token first, then the likeliest


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TopLogprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: str | int | None = None  # the stop string, stop id or error; None for EOS


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if the prompt came as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TopLogprobs | None] | None = None
    num_cached_tokens: int = 0

    @property
    def finished(self) -> bool:
        # The last sample starts last, so asking it first keeps a large `n` from taking n * n.
        return all(output.finish_reason for output in reversed(self.outputs))


@dataclass(slots=True)
class StepOutput:
    """What one step added to one sample."""

    request_id: str
    index: int
    token_ids: list[int]
    text: str
    logprobs: list[TopLogprobs] | None
    finish_reason: str | None
    result: RequestOutput  # everything so far; the engine keeps adding to this object


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals since the engine started, then the state of the block pool now."""

    steps: int
    preemptions: int
    prefix_hit_tokens: int
    lm_head_rows: int
    draft_tokens: int
    accepted_tokens: int
    free_blocks: int  # cached blocks that no request holds count as free
    total_blocks: int
