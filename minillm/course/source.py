"""Showing the package's own code in a lesson, so that the lesson cannot drift from it."""

import html
import inspect
import textwrap
from typing import Any


class Source:
    """Highlighted in a notebook, and plain text anywhere else."""

    def __init__(self, title: str, code: str) -> None:
        self.title, self.code = title, code

    def __repr__(self) -> str:
        return f"# {self.title}\n{self.code}"

    def _repr_markdown_(self) -> str:
        return f"<sub><code>{html.escape(self.title)}</code></sub>\n\n````python\n{self.code}````"


def source_of(thing: Any) -> Source:
    """Of a function, method, property, class or Triton kernel."""
    thing = getattr(thing, "fget", None) or getattr(thing, "fn", thing)
    path = thing.__module__.replace(".", "/") + ".py"
    return Source(f"{path}: {thing.__qualname__}", textwrap.dedent(inspect.getsource(thing)))


def show_source(*things: Any) -> None:
    from IPython.display import display

    display(*map(source_of, things))
