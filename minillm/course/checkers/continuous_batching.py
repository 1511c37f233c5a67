"""The exercises of lesson 03, and the parts that put their answers into an engine."""

import random
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from minillm.course.dry_run import dry_engine
from minillm.course.exercises import Mistake
from minillm.course.jobs import job
from minillm.course.trace import record
from minillm.engine import BlockPool, Limits, Plan, Request, Scheduler


class Waiting(NamedTuple):
    prompt_len: int
    overtaken: int  # how many later arrivals have been let in before it


Admission = Callable[[list[int], int, int], bool]
Order = Callable[[list[Waiting], int], int]


def steps_needed(answer: Callable[[list[int], int], int]) -> None:
    cases = [
        ([3], 1, "The prefill step gives the first token, so n tokens take n steps."),
        ([2, 5], 4, "Requests that have seats run side by side."),
        ([4, 1, 1, 1], 2, "A seat is taken again as soon as it is free, not when the batch ends."),
        ([1, 1, 4], 2, "Requests start in their order, and each stays in one seat to its end."),
    ]
    rng = random.Random(0)
    for seats in (1, 2, 3, 5):
        hint = "Keep, for each seat, the step at which it is next free."
        cases.append(([rng.randint(1, 12) for _ in range(9)], seats, hint))
    for lengths, seats, hint in cases:
        jobs = [job(str(index), 4, length) for index, length in enumerate(lengths)]
        wanted = len(record(dry_engine(max_num_seqs=seats), jobs).steps)
        got = answer(list(lengths), seats)
        if got != wanted:
            what = f"For {lengths} with seats={seats}, it says {got} steps, not {wanted}."
            raise Mistake(what, hint)


def surely_fits(answer: Admission) -> None:
    cases = [
        ([9, 9], 8, True, "These can all grow to their limits. Refusing them leaves seats idle."),
        ([17, 17, 17], 11, False, "Add up what all of them can come to need."),
        ([6, 6, 6], 5, False, "Requests cannot split a block: round each one up before adding."),
        ([8, 8], 4, True, "It is enough that they fit exactly."),
        ([9, 9], 4, True, "A request's last token is sampled but never computed, so has no slot."),
    ]
    for max_lens, num_blocks, wanted, hint in cases:
        got = answer(list(max_lens), num_blocks, 4)
        if got != wanted:
            what = f"For {max_lens} in {num_blocks} blocks of 4, it says {got}, not {wanted}."
            raise Mistake(what, hint)


def admitting_if(fits: Admission) -> type[Scheduler]:
    """The engine's scheduler, which asks `fits` before it lets a request in."""

    class CautiousScheduler(Scheduler):
        def may_admit(self, plan: Plan) -> bool:
            max_lens = [request.max_len for request in (*self.running, self.waiting[0])]
            sizes = self.limits.num_blocks, self.limits.block_size
            return super().may_admit(plan) and fits(max_lens, *sizes)

    return CautiousScheduler


def pick_next(answer: Order) -> None:
    cases = [
        ([(90, 0), (10, 0), (40, 0)], 1, "While all are patient, the shortest prompt goes first."),
        ([(90, 2), (10, 0), (10, 0)], 1, "Among equals, the earliest arrival goes first."),
        ([(90, 3), (10, 0)], 0, "Whoever has been overtaken `patience` times goes next."),
        ([(90, 3), (50, 3), (10, 0)], 0, "Of those out of patience, the earliest goes first."),
    ]
    for fields, wanted, hint in cases:
        waiting = [Waiting(*each) for each in fields]
        got = answer(list(waiting), 3)
        if got not in range(len(waiting)):
            hint = "Return a position in the list."
        if got != wanted:
            raise Mistake(f"From {waiting} with patience 3, it picks {got}, not {wanted}.", hint)


def ordered_by(pick: Order, patience: int) -> type[Scheduler]:
    """The engine's scheduler, which asks `pick` who is next. Preempted requests still go first."""

    class OrderingScheduler(Scheduler):
        def __init__(self, limits: Limits, pool: BlockPool) -> None:
            super().__init__(limits, pool)
            self.overtaken: Counter[Request] = Counter()

        def schedule(self) -> Plan:
            arrivals = list(self.waiting)
            queue = [request for request in arrivals if request.was_admitted]
            new = [request for request in arrivals if not request.was_admitted]
            overtaken = self.overtaken.copy()
            while new and len(queue) < len(self.free_rows):
                index = pick([Waiting(r.prompt_len, overtaken[r]) for r in new], patience)
                overtaken.update(new[:index])
                queue.append(new.pop(index))
            self.waiting = deque(queue)
            plan = super().schedule()
            for chunk in plan.admitted:  # which may be only the first few of the queue
                index = arrivals.index(chunk.request)
                self.overtaken.update(arrivals[:index])
                del self.overtaken[arrivals.pop(index)]
            self.waiting = deque([*reversed(plan.preempted), *arrivals])
            return plan

    return OrderingScheduler
