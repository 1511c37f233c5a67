"""Letting one change happen at a time, whoever asks.

Two kinds of caller can arrive in the middle of a step. Another thread can simply wait. But the
garbage collector runs finalisers on this very thread, between any two lines, and the finaliser of
a dropped stream aborts its request. It cannot wait for the step that it has interrupted, so its
change is put off until that step has ended.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # re-entrant, so that re-entry is an error and not a hang
        self._is_taken = False
        self._deferred: deque[Callable[[], None]] = deque()

    def run(self, change: Callable[[], Result]) -> Result:
        """Wait for other threads, then make the change."""
        with self._lock:
            if self._is_taken:
                raise RuntimeError("the engine was called from inside one of its own steps")
            try:
                self._is_taken = True
                self._run_deferred()
                result = change()
                self._is_taken = False
            except BaseException:  # unlike `finally`, this also covers a Ctrl-C on the line above
                self._is_taken = False
                raise
        if self._deferred:
            self.run(nothing)
        return result

    def run_or_defer(self, change: Callable[[], None]) -> None:
        """Make the change now or, if a turn is being taken, as soon as it ends."""
        self._deferred.append(change)
        if not self._is_taken:
            self.run(nothing)

    def _run_deferred(self) -> None:
        while self._deferred:
            change = self._deferred.popleft()
            change()


def nothing() -> None:
    """A turn with no change of its own still makes the deferred ones."""
