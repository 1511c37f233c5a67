"""Continuous batching (Orca: Yu et al., 2022) under a token budget (Sarathi: Agrawal et al., 2023).

There is one rule: each step closes the gaps between what requests have and what is computed,
oldest request first, until the budget is spent. Prefill, chunked prefill, decode, prefix hits,
resuming after preemption and verifying drafts are all that rule.
"""

from collections import deque

from minillm.engine.block_pool import BlockPool
from minillm.engine.plan import Chunk, Limits, Plan
from minillm.engine.request import Request


class Scheduler:
    """Invariant: a request holds blocks and a row exactly when it is in `running`."""

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self.limits = limits
        self.pool = pool
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.free_rows = list(reversed(range(limits.max_num_seqs)))

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> Plan:
        plan = Plan()
        self.continue_running(plan)
        self.admit_waiting(plan)
        return plan

    def continue_running(self, plan: Plan) -> None:
        budget = self.limits.max_num_batched_tokens
        were_running = list(self.running)  # a copy, because preemption changes the list
        for request in were_running:
            count = min(request.gap, budget - plan.num_tokens)
            if request.is_running and count > 0 and self.make_room(request, count, plan):
                self.add_chunk(request, count, plan)
        if self.running == were_running:
            return
        for chunk in list(plan.chunks):
            if not chunk.request.is_running:  # it was preempted for a later request's sake
                self.take_back(chunk, plan)

    def admit_waiting(self, plan: Plan) -> None:
        budget = self.limits.max_num_batched_tokens
        while self.waiting and plan.num_tokens < budget and self.may_admit(plan):
            request = self.waiting[0]
            if request.num_pending:
                break  # it was preempted just now, and its newest token has not been collected
            if not self.free_rows:
                break  # whatever a subclass's `may_admit` says
            if not self.pool.admit(request):
                break
            self.running.append(self.waiting.popleft())
            request.row = self.free_rows.pop()
            count = min(request.gap, budget - plan.num_tokens)
            plan.admitted.append(self.add_chunk(request, count, plan))

    def may_admit(self, plan: Plan) -> bool:
        """Not in a step that ran out of blocks: the newcomer would be the next to be preempted."""
        return bool(self.free_rows) and not plan.preempted

    def make_room(self, request: Request, count: int, plan: Plan) -> bool:
        """Preempt until `count` more tokens fit. False if this request is itself preempted."""
        while not self.pool.grow(request, request.num_computed + count):
            victim = self.pick_victim(list(self.running))
            if victim not in self.running:
                raise RuntimeError("pick_victim must return one of its candidates")
            self.running.remove(victim)
            self.release(victim)  # its tokens stay, so it can be computed again later
            self.waiting.appendleft(victim)
            plan.preempted.append(victim)
            if victim is request:
                return False
        return True

    def pick_victim(self, candidates: list[Request]) -> Request:
        """The candidates come oldest first. The newest has waited least, so it gives way."""
        return candidates[-1]

    def add_chunk(self, request: Request, count: int, plan: Plan) -> Chunk:
        """Plan a request's next `count` tokens, and from now on count them as computed."""
        start = request.num_computed
        end = start + count
        scored, sampled = self.pick_rows(start, end, request.num_tokens, request.unscored)
        if scored:
            request.unscored = request.unscored[len(scored) :]
        if sampled:
            request.num_pending += 1
        request.num_computed = end
        self.pool.publish(request)
        chunk = Chunk(request, start, end, scored, sampled)
        plan.chunks.append(chunk)
        plan.num_tokens += count
        return chunk

    def take_back(self, chunk: Chunk, plan: Plan) -> None:
        """Undo `add_chunk`."""
        request = chunk.request
        if chunk.scored:
            request.unscored = range(chunk.scored[0], request.unscored.stop)
        if chunk.sampled:
            request.num_pending -= 1
        self.pool.unpublish(request, chunk.start)
        plan.chunks.remove(chunk)
        plan.num_tokens -= chunk.num_tokens

    @staticmethod
    def pick_rows(start: int, end: int, num_tokens: int, unscored: range) -> tuple[range, range]:
        """Of positions `start` to `end - 1`, those that are scored and those that are sampled.

        Only these go through the LM head. The logits at position p are about token p + 1. If
        that token is known, they can only score it, which is wanted for the positions in
        `unscored`. From the last of the sequence's `num_tokens` tokens on, it is unknown or
        only a draft, and they are sampled.
        """
        scored = range(0)
        if unscored:
            scored = range(max(start, unscored.start), min(end, unscored.stop))
        sampled = range(max(start, num_tokens - 1), end)
        return scored, sampled

    def lacks_blocks(self) -> bool:
        """Whether closing every running request's gap would take more blocks than are free."""
        pool = self.pool
        most_needed = len(self.running) + pool.blocks_for(self.limits.max_num_batched_tokens)
        if len(pool.free) >= most_needed:
            return False  # no step can use so many, so there is no need to count
        needed = 0
        for request in self.running:
            wanted = pool.blocks_for(request.num_computed + request.gap)
            needed += max(wanted - len(request.blocks), 0)
        return needed > len(pool.free)

    def remove(self, request: Request) -> None:
        """Let go of a request that has finished or was aborted."""
        if request.is_running:
            self.running.remove(request)
            self.pool.publish(request)  # the next turn of a chat begins with this output
            self.release(request)
        else:
            self.waiting.remove(request)

    def release(self, request: Request) -> None:
        self.pool.release(request)
        self.free_rows.append(request.row)
        request.row = -1
        request.drafts = []
