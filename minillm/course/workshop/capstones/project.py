"""What the projects share: loading a student's file, and saying whether it meets its target."""

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def keeping_tracebacks() -> Iterator[None]:
    """Around a student's code. The command line would show only the message of these errors."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise RuntimeError("the project's code failed with the error above") from error


def load(file: Path, name: str) -> Any:
    """Run the file, and return what it defines under this name."""
    if not file.is_file():
        raise ValueError(f"{file} is not a file")
    with keeping_tracebacks():
        names = runpy.run_path(str(file))
    if not callable(names.get(name)):
        raise ValueError(f"{file} does not define `{name}`")
    return names[name]


def judge(saving: float, target: float, what: str) -> bool:
    is_met = saving >= target
    verdict = "met" if is_met else "not met"
    print(
        f"It saves {saving:.1%} of the baseline's {what}. The target, {target:.0%}, is {verdict}."
    )
    return is_met
