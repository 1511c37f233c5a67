"""Several calls of `generate` and `stream`, sharing one engine.

Whichever call needs an output steps the engine. That step serves the others' requests too, so its
outputs are sorted into an inbox for each call. The engine's own turn ends with its step, so the
calls take turns here too, to cover the sorting.
"""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from itertools import count

from minillm.engine.engine import Engine
from minillm.engine.prompts import Prompt
from minillm.engine.turns import Turns
from minillm.outputs import StepOutput
from minillm.sampling_params import SamplingParams

Inbox = deque[StepOutput]
Requests = dict[str, tuple[Prompt, SamplingParams | None]]  # by id


class GenerationError(RuntimeError):
    """The engine ended a request with an error."""


class Inboxes:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._new_ids = map(str, count())
        self._inbox_of: dict[str, Inbox] = {}  # by request id
        self._num_requests_checked = 0
        self._turns = Turns()

    def outputs(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> Generator[StepOutput, None, None]:
        """Add requests and step until they end. However this is left, none stays behind."""
        requests = {next(self._new_ids): pair for pair in zip(prompts, params, strict=True)}
        inbox: Inbox = deque()
        try:
            self._turns.run(partial(self._add, requests, inbox))
            samples_left = {key: own.n if own else 1 for key, (_, own) in requests.items()}
            while samples_left:
                if not inbox:
                    self._turns.run(partial(self._step, samples_left, inbox))
                    continue
                output = inbox.popleft()
                if output.finish_reason == "error":
                    index = list(requests).index(output.request_id)
                    cause = output.result.outputs[output.index].stop_reason
                    raise GenerationError(f"prompt {index}: {cause}")
                if output.finish_reason:
                    samples_left[output.request_id] -= 1
                    if samples_left[output.request_id] == 0:
                        del samples_left[output.request_id]
                yield output
        finally:  # which the garbage collector may run, in the middle of another call's step
            self._turns.run_or_defer(partial(self._withdraw, requests))

    def _add(self, requests: Requests, inbox: Inbox) -> None:
        self._refuse_other_requests()
        self._inbox_of |= dict.fromkeys(requests, inbox)
        try:
            for index, (request_id, (prompt, params)) in enumerate(requests.items()):
                try:
                    self.engine.add_request(request_id, prompt, params)
                except ValueError as error:
                    raise ValueError(f"prompt {index}: {error}") from None
        except ValueError:
            self._withdraw(requests)  # within this turn, so that no other thread starts them
            raise

    def _step(self, awaited: Iterable[str], inbox: Inbox) -> None:
        if inbox:
            return  # another thread filled it while this one waited for its turn
        if self.engine.closed:
            raise RuntimeError("this LLM is closed")
        if not any(map(self.engine.will_report, awaited)):
            raise RuntimeError("the request was dropped: it was aborted, or a step failed")
        self._refuse_other_requests()
        try:
            _, outputs = self.engine.step()
            for output in outputs:
                self._inbox_of[output.request_id].append(output)
        except BaseException:
            self.engine.reset()  # or another call would go on with a piece of its text missing
            raise

    def _refuse_other_requests(self) -> None:
        """Stepping would swallow the outputs of a request that came by `engine.add_request`."""
        num_requests = self.engine.totals["requests"]
        if num_requests == self._num_requests_checked:
            return  # so that a step's work does not grow with the queue
        if self.engine.request_ids - self._inbox_of.keys():
            raise RuntimeError("finish or abort the requests from engine.add_request first")
        self._num_requests_checked = num_requests

    def _withdraw(self, request_ids: Iterable[str]) -> None:
        try:
            for request_id in request_ids:
                if self._inbox_of.pop(request_id, None) is not None:
                    self.engine.abort(request_id)
        except BaseException:  # a second Ctrl-C
            self.engine.reset()
            raise
