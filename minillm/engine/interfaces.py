"""What the loop needs of the parts that have tensors. It imports none of them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from minillm.engine.plan import Chunk, Plan
from minillm.engine.request import ConstraintLike
from minillm.engine.scheduler import Scheduler
from minillm.outputs import TopLogprobs
from minillm.sampling_params import SamplingParams

# It changes the scores as constraints ask. It gets a step's chunks in the device's order, its
# batch, and the scores that it is about to sample.
Constrain = Callable[[list[Chunk], Any, Any], None]


@dataclass(slots=True)
class ChunkResult:
    chunk: Chunk
    token_ids: list[int]  # none in mid-prompt, and more than one if drafts were accepted
    logprobs: list[TopLogprobs] | None = None  # of those tokens
    prompt_logprobs: list[TopLogprobs] | None = None  # of the chunk's scored positions
    is_finite: bool = True  # False if the logits that these came from held NaN or overflowed


class LaunchedLike(Protocol):
    """A step that the device may still be running."""

    def wait(self) -> Iterable[ChunkResult]: ...


class RunnerLike(Protocol):
    lm_head_rows: int

    def on_device(self) -> AbstractContextManager[Any]:
        """The context that a step runs in."""

    def named_range(self, part: str) -> AbstractContextManager[Any]:
        """Names a part of the step for a profiler."""

    def launch(
        self, plan: Plan, before_step: Callable[[Plan], None] | None, constrain: Constrain | None
    ) -> LaunchedLike:
        """Bring the device's rows up to date, call `before_step`, and start computing the plan.

        `constrain` is called once the forward pass is launched, and before the sampler is.
        """

    def close(self) -> None: ...


class DrafterLike(Protocol):
    """Speculative decoding, as the loop sees it. Drafts are guesses at a request's next tokens."""

    runs_ahead: bool  # whether it can draft before the host has seen the newest tokens

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        """Whether the next step should verify drafts."""

    def drafting(self, scheduler: Scheduler) -> AbstractContextManager[None]:
        """Inside this context, the running requests have drafts."""

    def before_step(self, plan: Plan) -> None: ...

    def sleep(self) -> None:
        """Let go of any KV cache of its own."""

    def wake_up(self) -> None: ...

    def close(self) -> None: ...


class EditorLike(Protocol):
    """Masks, biases and logits processors, as the loop sees them."""

    def constraints_for(self, params: SamplingParams) -> Sequence[ConstraintLike]:
        """One for each of the `n` samples. Raises ValueError if they could not be met."""

    def prepare(self, params: SamplingParams) -> None:
        """Check them likewise, and do ahead of time what would hold up a step."""

    def edit(self, chunks: list[Chunk], batch: Any, scores: Any) -> None: ...
