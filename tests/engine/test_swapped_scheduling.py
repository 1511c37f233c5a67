"""A swapped scheduler or pool gives the right tokens, or an error that names what it broke."""

import random
from dataclasses import replace

import pytest

from minillm.course import Reference, tiny_model
from minillm.engine import BlockPool, Scheduler
from tests.helpers import assert_baseline, assert_clean, generate, greedy, ids, make_llm

TIGHT = {"block_size": 4, "num_gpu_blocks_override": 10, "enforce_eager": True}


def least_computed(requests):
    return min(requests, key=lambda request: request.num_computed)


class OwnMakeRoom(Scheduler):
    """Its victim may be a request that has already been given room in this step."""

    def make_room(self, request, count, plan):
        while not self.pool.grow(request, request.num_computed + count):
            victim = least_computed(self.running)
            self.preempt(victim, plan)
            if victim is request:
                return False
        return True

    def preempt(self, victim, plan):
        self.running.remove(victim)
        self.release(victim)
        self.waiting.appendleft(victim)
        plan.preempted.append(victim)


class OwnVictim(Scheduler):
    def pick_victim(self, candidates):
        return least_computed(candidates)


class Restless(OwnMakeRoom):
    """Preempts when nothing is short, so even with a token in flight, and readmits at once."""

    def make_room(self, request, count, plan):
        if request.num_computed % 5 == 0:
            self.preempt(request, plan)
            return False
        return super().make_room(request, count, plan)

    def may_admit(self, plan):
        return True


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("scheduler_cls", [OwnMakeRoom, OwnVictim, Restless])
def test_any_choice_of_victim_gives_the_right_tokens(scheduler_cls, ahead, reference):
    llm = make_llm(**TIGHT, scheduler_cls=scheduler_cls, async_scheduling=ahead)
    for seed in range(20):
        rng = random.Random(seed)
        prompts = [ids(rng.randint(2, 12), rng.random()) for _ in range(4)]
        assert_baseline(reference, generate(llm, prompts, greedy(12)), greedy(12))
        assert_clean(llm)
    assert llm.stats.preemptions >= 20


def test_pick_victim_sees_the_running_requests_oldest_first_and_is_obeyed():
    seen = []

    class OldestGoes(Scheduler):
        def pick_victim(self, candidates):
            seen.append([request.request_id for request in candidates])
            return candidates[0]

    engine = make_llm(**TIGHT, scheduler_cls=OldestGoes).engine
    for seed, name in enumerate("abc"):
        engine.add_request(name, ids(12, seed), greedy(5))
    engine.step()
    plan, _ = engine.step()
    assert seen == [["a", "b", "c"]]
    assert [request.request_id for request in plan.preempted] == ["a"]
    assert [chunk.request.request_id for chunk in plan.chunks] == ["b", "c"]


class PicksAStranger(Scheduler):
    def pick_victim(self, candidates):
        return None


class PreemptsWhatItPlanned(OwnMakeRoom):
    def may_admit(self, plan):
        if plan.chunks:
            self.preempt(plan.chunks[0].request, plan)
        return super().may_admit(plan)


class ForgetsToRelease(Scheduler):
    def make_room(self, request, count, plan):
        if self.pool.grow(request, request.num_computed + count):
            return True
        self.running.remove(request)
        self.waiting.appendleft(request)
        plan.preempted.append(request)
        return False


class ReleasesButKeepsRunning(Scheduler):
    def make_room(self, request, count, plan):
        self.release(request)
        return False


class MakesNoRoom(Scheduler):
    def make_room(self, request, count, plan):
        return True


class OneRowForAll(Scheduler):
    def may_admit(self, plan):
        self.free_rows.append(0)
        return super().may_admit(plan)


class SkipsAToken(Scheduler):
    def make_room(self, request, count, plan):
        request.num_computed += 1
        return super().make_room(request, count, plan)


class PlansTwice(Scheduler):
    def schedule(self):
        plan = super().schedule()
        plan.chunks += plan.chunks[:1]
        return plan


class HidesAdmissions(Scheduler):
    def schedule(self):
        plan = super().schedule()
        plan.admitted.clear()
        return plan


class SamplesEverything(Scheduler):
    @staticmethod
    def pick_rows(start, end, num_tokens, unscored):
        return range(0), range(start, end)


class ScoresTooLittle(Scheduler):
    @staticmethod
    def pick_rows(start, end, num_tokens, unscored):
        scored, sampled = Scheduler.pick_rows(start, end, num_tokens, unscored)
        return scored[:-1], sampled


class ReplacesAnAdmittedChunk(Scheduler):
    def schedule(self):
        plan = super().schedule()
        plan.chunks[0] = replace(plan.chunks[0], start=4)
        return plan


class LeavesItInTheFreeList(BlockPool):
    def evict(self):
        return next(iter(self.free))


class KeepsTheHash(BlockPool):
    def evict(self):
        return self.free.popitem(last=False)[0]


class HashesNoPrefix(BlockPool):
    def hash_at(self, request, index):
        return bytes([index])


class PublishesEarly(BlockPool):
    def admit(self, request):
        fits = super().admit(request)
        request.num_computed = 4 * fits
        return fits


class Shuffles(BlockPool):
    def grow(self, request, num_tokens):
        request.blocks.reverse()
        return super().grow(request, num_tokens)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (PicksAStranger, "one of its candidates"),
        (PreemptsWhatItPlanned, "has a chunk stays running"),
        (ForgetsToRelease, "preempted request is released"),
        (ReleasesButKeepsRunning, "keeps a row of its own"),
        (MakesNoRoom, "blocks hold its chunk"),
        (OneRowForAll, "keeps a row of its own"),
        (SkipsAToken, "goes on from the last"),
        (PlansTwice, "one chunk in a step"),
        (HidesAdmissions, "starts by being admitted"),
        (ReplacesAnAdmittedChunk, "admitted chunk is planned"),
        (SamplesEverything, "are sampled, and no others"),
        (ScoresTooLittle, "scored when it is computed"),
        (LeavesItInTheFreeList, "blocks that it alone holds"),
        (KeepsTheHash, "own prefix.*holds other tokens"),
        (HashesNoPrefix, "own prefix.*holds other tokens"),
        (PublishesEarly, "own prefix.*not fully written"),
        (Shuffles, "block table only grows"),
    ],
)
@pytest.mark.parametrize("ahead", [False, True])
def test_a_broken_invariant_is_named(part, message, ahead):
    option = "scheduler_cls" if issubclass(part, Scheduler) else "block_pool_cls"
    llm = make_llm(**TIGHT, **{option: part}, async_scheduling=ahead)
    prompts = [ids(9, seed) for seed in (0, 1, 2, 3, 0, 1)]
    params = [greedy(12)] * 5 + [greedy(12, prompt_logprobs=0)]
    with pytest.raises(RuntimeError, match=message):
        generate(llm, prompts, params)
    assert_clean(llm)


def test_a_pool_may_reserve_more_blocks_than_a_context_needs(reference):
    class Generous(BlockPool):
        def grow(self, request, num_tokens):
            return super().grow(request, num_tokens + 70)

    llm = make_llm(
        block_size=4, max_model_len=16, block_pool_cls=Generous, num_gpu_blocks_override=99
    )
    assert_baseline(reference, generate(llm, [ids(3), ids(5, 1), ids(6, 2)], greedy()), greedy())


def test_readmitting_a_request_whose_token_is_in_flight_is_refused():
    class Hasty(Restless):
        def admit_waiting(self, plan):
            while self.waiting and self.pool.admit(self.waiting[0]):
                request = self.waiting.popleft()
                self.running.append(request)
                request.row = self.free_rows.pop()
                plan.admitted.append(self.add_chunk(request, request.gap, plan))

    llm = make_llm(**TIGHT, scheduler_cls=Hasty, async_scheduling=True)
    with pytest.raises(RuntimeError, match="only when the host has all its tokens"):
        generate(llm, ids(3), greedy())


def test_make_room_sees_what_has_been_planned_so_far(reference):
    class TwoDecodesAStep(Scheduler):
        def make_room(self, request, count, plan):
            return len(plan.chunks) < 2 and super().make_room(request, count, plan)

    llm = make_llm(scheduler_cls=TwoDecodesAStep)
    assert_baseline(reference, generate(llm, [ids(3, s) for s in range(4)], greedy()), greedy())
    assert llm.stats.steps == 1 + 9 + 9


def test_a_request_may_give_up_its_row_and_keep_its_blocks(reference):
    paused = set()

    class Pausing(Scheduler):
        def make_room(self, request, count, plan):
            if request in paused or request.num_computed != 6:
                return super().make_room(request, count, plan)
            paused.add(request)
            self.running.remove(request)
            self.free_rows.append(request.row)
            request.row = -1
            self.waiting.append(request)
            plan.preempted.append(request)
            return False

    class Keeping(BlockPool):
        def admit(self, request):
            if request.blocks:
                return self.grow(request, request.num_tokens)
            return super().admit(request)

    llm = make_llm(**TIGHT, scheduler_cls=Pausing, block_pool_cls=Keeping)
    assert_baseline(reference, generate(llm, [ids(3), ids(5, 1)], greedy()), greedy())
    assert len(paused) == 2


class ReusesOldBlocks(BlockPool):
    """A request's new block is the one that it filled three blocks ago."""

    def grow(self, request, num_tokens):
        if len(request.blocks) >= 3 and self.blocks_for(num_tokens) > len(request.blocks):
            request.blocks.append(request.blocks[-3])
            self.ref_counts[request.blocks[-1]] += 1
        return super().grow(request, num_tokens)


def test_blocks_behind_a_window_may_be_reused_and_no_others():
    options = TIGHT | {"block_pool_cls": ReusesOldBlocks, "enable_prefix_caching": False}
    narrow = tiny_model("mistral", sliding_window=6)
    results = generate(make_llm(narrow, **options), ids(3), greedy(30))
    assert_baseline(Reference(narrow), results, greedy(30))
    with pytest.raises(RuntimeError, match="blocks that it alone holds"):
        generate(make_llm(tiny_model("mistral", sliding_window=12), **options), ids(3), greedy(30))
