"""Solutions to the exercises of lesson 10.

Exercise 2. A seat is not the only thing to hog. One long prompt takes the token budget and many
blocks, and one long answer keeps its seat. Counting the tokens served to each user is fairer.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any


def read_events(chunks: Iterable[bytes]) -> Iterator[Any]:
    unread = b""
    for chunk in chunks:
        *events, unread = (unread + chunk).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                return
            yield json.loads(event.removeprefix(b"data: "))


def pick_fairly(waiting: list[str], running: list[str]) -> int:
    return min(range(len(waiting)), key=lambda index: running.count(waiting[index]))
