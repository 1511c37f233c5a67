"""Checking a reader's answer. The checkers themselves are in `minillm.course.checkers`."""

import linecache
import traceback
from collections.abc import Callable
from typing import Any


class Mistake(Exception):
    """Raised by a checker: what is wrong, and a hint at why."""

    def __init__(self, what: str, hint: str) -> None:
        super().__init__(what)
        self.what, self.hint = what, hint


def check(checker: Callable[[Any], None], answer: Any) -> bool:
    """Print the verdict on an answer, and return whether it passed. A notebook always goes on.

    A stub raises NotImplementedError, which counts as not attempted.
    """
    name = getattr(answer, "__name__", type(answer).__name__)
    try:
        checker(answer)
    except NotImplementedError:
        print(f"{name}: not attempted")
    except Mistake as mistake:
        print(f"{name}: not yet. {mistake.what}\nHint: {mistake.hint}")
    except Exception as error:
        print(
            f"{name}: not yet. It raised {type(error).__name__}: {error}{own_line(error, answer)}"
        )
    else:
        print(f"{name}: passed")
        return True
    return False


def own_line(error: Exception, answer: Any) -> str:
    """The reader's last line before the error, since the rest of the traceback is not theirs."""
    line, module = "", getattr(answer, "__module__", None)
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == module:
            line = linecache.getline(frame.f_code.co_filename, number).strip()
    return f"\nAt: {line}" if line else ""
