"""The one thread that changes the engine. The others send it messages."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from minillm.engine.engine import Engine
from minillm.engine.prompts import Prompt
from minillm.outputs import StepOutput
from minillm.sampling_params import SamplingParams

IDLE_SECONDS = 0.2  # how soon an idle worker notices a signal


class Worker:
    """Invariant: requests are added and aborted only between steps, in the order of asking."""

    def __init__(self, engine: Engine, hand_over: Callable[[list[StepOutput]], object]) -> None:
        self.engine = engine
        self.hand_over = hand_over  # must not wait for anyone
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> None:
        self._commands.put(partial(self.engine.add_request, request_id, prompt, params))

    def abort(self, request_id: str) -> None:
        self._commands.put(partial(self.engine.abort, request_id))

    def stop(self) -> None:
        self._stopping = True
        # After a slow signal handler, SimpleQueue.get can miss its timeout and wait for ever.
        self._commands.put(lambda: None)

    def run(self) -> None:
        """Until `stop` is called, or the engine raises."""
        while not self._stopping:
            for _ in range(self._commands.qsize()):  # later ones wait, so a flood delays no step
                self._commands.get()()
            if not self.engine.has_unfinished_requests():
                with suppress(Empty):
                    self._commands.get(timeout=IDLE_SECONDS)()
            elif outputs := self.engine.step()[1]:
                self.hand_over(outputs)  # once for the step, not once for each token
