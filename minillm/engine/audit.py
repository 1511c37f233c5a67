"""Checking the plans of a scheduler or a block pool that a user has swapped in.

The device does what a plan says. If the plan gives two requests one block, or calls a block cached
that nobody wrote, the device computes fluent nonsense and nothing fails. So the audit keeps books
of its own on what each block holds, and refuses a plan that disagrees with them.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn

from minillm.engine.plan import Chunk, Plan
from minillm.engine.request import Request
from minillm.engine.scheduler import Scheduler


@dataclass(eq=False, slots=True)
class Stay:
    """What the device has been told about a request, from an admission until it leaves."""

    token_ids: list[int]  # the request's own list, which grows
    row: int
    num_computed: int
    blocks: list[int] = field(default_factory=list)


class Audit:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.limits = scheduler.limits
        self.stays: dict[Request, Stay] = {}
        self.num_holders: Counter[int] = Counter()  # by block
        self.writers: dict[int, tuple[Stay, int]] = {}  # by block: who wrote it, as which block

    def check(self, plan: Plan) -> None:
        """Raises RuntimeError, with the invariant's name, if the plan would corrupt a request."""
        running = set(self.scheduler.running)
        admitted = {chunk.request for chunk in plan.admitted}
        for request in [r for r in self.stays if r not in running or r in admitted]:
            self.num_holders.subtract(self.stays.pop(request).blocks)
        self._check_who_runs(plan, running, admitted)
        # An admitted request may share blocks that the chunks before it write in this very step.
        for chunk in plan.chunks:
            if chunk.request not in admitted:
                self._check_chunk(chunk)
        for chunk in plan.admitted:
            self._admit(chunk)
            self._check_chunk(chunk)

    def roll_back(self, request: Request) -> None:
        """The keys of rejected drafts do not count as computed."""
        if request in self.stays:
            self.stays[request].num_computed = request.num_computed

    def _check_who_runs(self, plan: Plan, running: set[Request], admitted: set[Request]) -> None:
        planned: set[Request] = set()
        for chunk in plan.chunks:
            request = chunk.request
            if request not in running:
                self._refuse("a request that has a chunk stays running", request, "was preempted")
            if request in planned:
                self._refuse("a request has one chunk in a step", request, "has two")
            planned.add(request)
        for request in plan.preempted:
            if request not in running and (request.is_running or request.blocks):
                self._refuse("a preempted request is released", request, "kept a row or blocks")
        rows: set[int] = set()
        for request in running:
            stay = self.stays.get(request)
            if stay is None and not (request in admitted and request in planned):
                self._refuse("a request starts by being admitted", request, "has no first chunk")
            is_own = request.row not in rows and 0 <= request.row < self.limits.max_num_seqs
            if not is_own or (stay and stay.row != request.row):
                rule = "a running request keeps a row of its own"
                self._refuse(rule, request, f"has row {request.row}")
            rows.add(request.row)

    def _admit(self, chunk: Chunk) -> None:
        """Whatever comes before the first chunk is a prefix hit, and has to be a true one."""
        request = chunk.request
        size = self.limits.block_size
        stay = Stay(request.token_ids, request.row, num_computed=chunk.start)
        stay.blocks = request.blocks[: chunk.start // size]
        rule = "a prefix hit is of full blocks that hold the request's own prefix"
        if len(stay.blocks) * size != chunk.start:
            self._refuse(rule, request, f"starts at position {chunk.start}")
        compared: set[Stay] = set()
        for index, block in reversed(list(enumerate(stay.blocks))):
            end = (index + 1) * size
            writer, written_index = self.writers.get(block, (None, None))
            if writer is None or writer.num_computed < end:
                self._refuse(rule, request, f"got block {block}, which was not fully written")
            # Going backwards, one comparison covers all the blocks that one writer wrote.
            agrees = writer in compared or writer.token_ids[:end] == request.token_ids[:end]
            if written_index != index or not agrees:
                self._refuse(rule, request, f"got block {block}, which holds other tokens")
            compared.add(writer)
        self.num_holders.update(stay.blocks)
        self.stays[request] = stay

    def _check_chunk(self, chunk: Chunk) -> None:
        request = chunk.request
        stay = self.stays[request]
        self._check_positions(chunk, stay)
        if request.blocks[: len(stay.blocks)] != stay.blocks:
            rule = "a running request's block table only grows"
            self._refuse(rule, request, "had blocks replaced or taken away")
        for block in request.blocks[len(stay.blocks) :]:
            if self.num_holders[block] or not 0 <= block < self.limits.num_blocks:
                rule = "a request writes only to blocks that it alone holds"
                self._refuse(rule, request, f"got block {block}, which is not free")
            self.num_holders[block] = 1
            self.writers[block] = (stay, len(stay.blocks))
            stay.blocks.append(block)
        if chunk.end > len(stay.blocks) * self.limits.block_size:
            rule = "a request's blocks hold its chunk"
            self._refuse(rule, request, f"has {len(stay.blocks)} blocks for {chunk.end} tokens")
        stay.num_computed = chunk.end

    def _check_positions(self, chunk: Chunk, stay: Stay) -> None:
        request = chunk.request
        num_tokens = request.num_tokens - bool(chunk.sampled)  # as it was before this chunk
        furthest = min(num_tokens + len(request.drafts), request.max_len - 1)
        if not stay.num_computed == chunk.start < chunk.end <= furthest:
            rule = "a chunk goes on from the last, over tokens that exist"
            fact = f"has positions {chunk.start} to {chunk.end - 1} after {stay.num_computed}"
            self._refuse(rule, request, fact)
        if chunk.sampled != range(max(chunk.start, num_tokens - 1), chunk.end):
            rule = "the positions from the newest token on are sampled, and no others"
            self._refuse(rule, request, f"samples {chunk.sampled} of {num_tokens} tokens")
        skipped = request.unscored and request.unscored.start < chunk.end
        misplaced = chunk.scored and chunk.scored.stop != request.unscored.start
        if skipped or misplaced or (chunk.scored and chunk.scored.stop > chunk.end):
            rule = "each position of a scored prompt is scored when it is computed"
            self._refuse(rule, request, f"scores {chunk.scored} up to position {chunk.end - 1}")

    def _refuse(self, invariant: str, request: Request, fact: str) -> NoReturn:
        parts = f"{type(self.scheduler).__name__} or {type(self.scheduler.pool).__name__}"
        raise RuntimeError(
            f"{parts} broke the invariant that {invariant}: request {request.request_id!r} {fact}"
        )
