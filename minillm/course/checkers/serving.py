"""The exercises of lesson 10, and the part that puts an answer into an engine."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minillm.course.exercises import Mistake
from minillm.engine import Plan, Request, Scheduler

Choice = Callable[[list[str], list[str]], int]


def read_events(answer: Callable[[Iterable[bytes]], Iterable[Any]]) -> None:
    events = [{"text": "a"}, {"text": "data: \n\n"}, {"text": "é🦒"}]
    parts = [f"data: {json.dumps(each, ensure_ascii=False)}\n\n".encode() for each in events]
    whole = b"".join([*parts, b"data: [DONE]\n\n"])
    cases = [
        ("an event in each chunk", parts, "Take off `data: `, at the start only, and parse."),
        ("[DONE] at the end", [*parts, b"data: [DONE]\n\n"], "[DONE] is not JSON. It is the end."),
        ("all events in one chunk", [whole], "A chunk may hold several events."),
        ("a chunk that ends in mid-event", [whole[:9], whole[9:]], "Keep the rest for later."),
        ("a byte in each chunk", [bytes([b]) for b in whole], "Decode only whole events."),
    ]
    for name, chunks, hint in cases:
        try:
            got = list(answer(iter(chunks)))
        except ValueError as error:  # from json, or from decoding
            raise Mistake(f"With {name}, it raises {type(error).__name__}.", hint) from None
        if got != events:
            raise Mistake(f"With {name}, it gives {got}, not {events}.", hint)

    def only_the_first() -> Iterator[bytes]:
        yield parts[0]
        raise Mistake("It asks for more before giving the first event.", "Yield each at once.")

    next(iter(answer(only_the_first())))


def pick_fairly(answer: Choice) -> None:
    cases = [
        (["a", "b"], [], 0, "With nobody running, the earliest goes first."),
        (["a", "a", "b"], ["a"], 2, "Prefer the user who holds the fewest seats."),
        (
            ["a", "b"],
            ["a", "a", "b"],
            1,
            "Count each user's seats, not just whether they have one.",
        ),
        (["c", "b", "a", "b"], ["c"], 1, "Among equals, the earliest goes first."),
    ]
    for waiting, running, wanted, hint in cases:
        got = answer(list(waiting), list(running))
        if got not in range(len(waiting)):
            hint = "Return a position in `waiting`."
        if got != wanted:
            what = f"With {waiting} waiting and {running} running, it picks {got}, not {wanted}."
            raise Mistake(what, hint)


def shared_by(pick: Choice) -> type[Scheduler]:
    """The engine's scheduler, which asks `pick` who is next. A request's id is "USER NUMBER"."""

    def users(requests: Iterable[Request]) -> list[str]:
        return [request.request_id.split()[0] for request in requests]

    class FairScheduler(Scheduler):
        def may_admit(self, plan: Plan) -> bool:
            if not super().may_admit(plan):
                return False
            if not self.waiting[0].was_admitted:  # a preempted request still goes first
                chosen = self.waiting[pick(users(self.waiting), users(self.running))]
                self.waiting.remove(chosen)
                self.waiting.appendleft(chosen)
            return True

    return FairScheduler
