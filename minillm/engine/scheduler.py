"""Continuous batching (Orca: Yu et al., 2022) under a token budget (Sarathi: Agrawal et al., 2023).

There is one rule: each step closes the gaps between what requests have and what is computed,
oldest request first, until the budget is spent. Prefill, chunked prefill, decode, prefix hits,
resuming after preemption and verifying drafts are all that rule.
"""

from collections import deque

from minillm.engine.block_pool import BlockPool
from minillm.engine.gather import pick_rows
from minillm.engine.limits import Limits
from minillm.engine.plan import Chunk, Plan
from minillm.engine.request import Request


class Scheduler:
    """Invariant: a request holds blocks and a row exactly when it is in `running`."""

    pick_rows = staticmethod(pick_rows)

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
        budget = self.limits.max_num_batched_tokens
        for request in self.running:  # preemption pops from the end, which this loop then misses
            count = min(request.gap, budget - plan.num_tokens)
            if count > 0 and self.make_room(request, count, plan):
                self.add_chunk(request, count, plan)
        while self.waiting and plan.num_tokens < budget and self.may_admit(plan):
            request = self.waiting[0]
            if not self.pool.admit(request):
                break
            self.running.append(self.waiting.popleft())
            request.row = self.free_rows.pop()
            count = min(request.gap, budget - plan.num_tokens)
            plan.admitted.append(self.add_chunk(request, count, plan))
        return plan

    def may_admit(self, plan: Plan) -> bool:
        """Not in a step that ran out of blocks: the newcomer would be the next to be preempted."""
        return bool(self.free_rows) and not plan.preempted

    def make_room(self, request: Request, count: int, plan: Plan) -> bool:
        """Preempt the newest requests until `count` more tokens fit. False if this one goes."""
        while not self.pool.grow(request, request.num_computed + count):
            victim = self.running.pop()
            self.release(victim)  # its tokens stay, so it can be computed again later
            self.waiting.appendleft(victim)
            plan.preempted.append(victim)
            if victim is request:
                return False
        return True

    def add_chunk(self, request: Request, count: int, plan: Plan) -> Chunk:
        """Plan a request's next `count` tokens, and from now on count them as computed."""
        start, end = request.num_computed, request.num_computed + count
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

    def lacks_blocks(self) -> bool:
        """Whether closing every running request's gap would take more blocks than are free."""
        pool = self.pool
        if len(pool.free) >= len(self.running) + pool.blocks_for(
            self.limits.max_num_batched_tokens
        ):
            return False  # more than any step can use
        needs = (pool.blocks_for(r.num_computed + r.gap) - len(r.blocks) for r in self.running)
        return sum(max(need, 0) for need in needs) > len(pool.free)

    def remove(self, request: Request) -> None:
        """Let go of a request that has finished or was aborted."""
        if request.row < 0:
            self.waiting.remove(request)
        else:
            self.running.remove(request)
            self.pool.publish(request)  # the next turn of a chat begins with this output
            self.release(request)

    def release(self, request: Request) -> None:
        self.pool.release(request)
        self.free_rows.append(request.row)
        request.row = -1
        request.drafts = []
