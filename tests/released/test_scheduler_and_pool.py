"""Subclasses of `Scheduler` and `BlockPool`, as a user writes them: docs/extending.md.

The guide invites these overrides, so what they read of their base classes is promised too.
"""

from minillm.engine import BlockPool, Scheduler
from tests.released.common import PROMPT, assert_right_tokens, assert_still_takes, greedy, load

THREE_PROMPTS = [[5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]]


def test_the_methods_to_override_take_the_released_arguments():
    assert_still_takes(Scheduler.add, lambda self, request: ...)
    assert_still_takes(Scheduler.may_admit, lambda self, plan: ...)
    assert_still_takes(Scheduler.make_room, lambda self, request, count, plan: ...)
    assert_still_takes(Scheduler.pick_rows, lambda start, end, num_tokens, unscored: ...)
    assert_still_takes(BlockPool.admit, lambda self, request: ...)
    assert_still_takes(BlockPool.grow, lambda self, request, num_tokens: ...)
    assert_still_takes(BlockPool.evict, lambda self: ...)


def test_a_subclass_may_have_an_init_that_reads_the_limits(reference):
    seen = {}

    class Pool(BlockPool):
        def __init__(self, limits):
            super().__init__(limits)
            seen["pool"] = self

    class Queue(Scheduler):
        def __init__(self, limits, pool):
            super().__init__(limits, pool)
            seen["scheduler"] = self

    assert_right_tokens(load(scheduler_cls=Queue, block_pool_cls=Pool), reference)
    assert seen["scheduler"].pool is seen["pool"]
    assert seen["pool"].block_size == 16
    for part in seen.values():
        assert part.limits.num_blocks == 32
        assert part.limits.block_size == 16
        assert part.limits.max_model_len == 512
        assert part.limits.max_num_seqs == 64
        assert part.limits.max_num_batched_tokens == 1024
        assert part.limits.enable_prefix_caching is True


def test_add_decides_the_order_of_the_queue():
    class ShortestFirst(Scheduler):
        def add(self, request):
            place = sum(other.prompt_len <= request.prompt_len for other in self.waiting)
            self.waiting.insert(place, request)

    llm = load(scheduler_cls=ShortestFirst)
    llm.engine.add_request("long", [5, 6, 7], greedy())
    llm.engine.add_request("short", [5], greedy())
    llm.engine.add_request("middling", [5, 6], greedy())
    plan, _ = llm.engine.step()
    assert [chunk.request.request_id for chunk in plan.admitted] == ["short", "middling", "long"]


def test_add_gets_a_request_for_each_sample_with_the_released_fields():
    added = []

    class Watcher(Scheduler):
        def add(self, request):
            added.append(request)
            super().add(request)

    load(scheduler_cls=Watcher).engine.add_request("a", PROMPT, greedy(6, n=2))
    assert [request.index for request in added] == [0, 1]
    assert len(set(added)) == 2  # a scheduler may keep requests in a set, or as a dict's keys
    request = added[0]
    assert request.request_id == "a"
    assert request.token_ids == [5, 6, 7, 8]
    assert request.params.max_tokens == 6
    assert request.prompt_len == 4
    assert request.num_tokens == 4
    assert request.max_len == 10
    assert request.num_computed == 0
    assert request.gap == 4
    assert request.blocks == []


def test_may_admit_decides_when_a_request_starts(reference):
    class OneAtATime(Scheduler):
        def may_admit(self, plan):
            return not self.running and bool(self.free_rows) and super().may_admit(plan)

    llm = load(scheduler_cls=OneAtATime)
    assert_right_tokens(llm, reference, THREE_PROMPTS, greedy(2))
    assert llm.stats.steps == 6


def test_make_room_decides_who_is_preempted(reference):
    victims = []

    class AskerGivesWay(Scheduler):
        def make_room(self, request, count, plan):
            if self.pool.grow(request, request.num_computed + count):
                return True
            victims.append(request.token_ids[0])
            self.running.remove(request)
            self.release(request)
            self.waiting.appendleft(request)
            plan.preempted.append(request)
            return False

    llm = load(scheduler_cls=AskerGivesWay, block_size=4, num_gpu_blocks_override=3)
    assert_right_tokens(llm, reference, THREE_PROMPTS)
    assert victims[0] == 5  # the oldest request, which the base class would have spared
    assert llm.stats.preemptions == len(victims)
    assert llm.stats.free_blocks == 3


def test_make_room_may_pop_the_newest_request_as_the_base_class_does(reference):
    class BackOfTheQueue(Scheduler):
        def make_room(self, request, count, plan):
            while not self.pool.grow(request, request.num_computed + count):
                victim = self.running.pop()
                self.release(victim)
                self.waiting.append(victim)
                plan.preempted.append(victim)
                if victim is request:
                    return False
            return True

    llm = load(scheduler_cls=BackOfTheQueue, block_size=4, num_gpu_blocks_override=3)
    assert_right_tokens(llm, reference, THREE_PROMPTS)
    assert llm.stats.preemptions > 0


def test_pick_rows_may_be_a_static_method_or_an_ordinary_one(reference):
    calls = []

    def pick_rows(start, end, num_tokens, unscored):
        calls.append((start, end, num_tokens, list(unscored)))
        scored = range(max(start, unscored.start), min(end, unscored.stop))
        sampled = range(max(start, num_tokens - 1), end)
        return scored, sampled

    class Static(Scheduler):
        @staticmethod
        def pick_rows(start, end, num_tokens, unscored):
            return pick_rows(start, end, num_tokens, unscored)

    class Ordinary(Scheduler):
        def pick_rows(self, start, end, num_tokens, unscored):
            return pick_rows(start, end, num_tokens, unscored)

    for scheduler_cls in (Static, Ordinary):
        calls.clear()
        llm = load(scheduler_cls=scheduler_cls, max_num_batched_tokens=2)
        assert_right_tokens(llm, reference, params=greedy(2, prompt_logprobs=0))
        assert calls == [(0, 2, 4, [0, 1, 2]), (2, 4, 4, [2]), (4, 5, 5, [])]


def test_admit_decides_how_many_blocks_a_request_starts_with(reference):
    class Reserving(BlockPool):
        def admit(self, request):
            if self.blocks_for(request.max_len) > len(self.free):
                return False
            return super().admit(request) and self.grow(request, request.max_len)

    llm = load(block_pool_cls=Reserving, block_size=4, num_gpu_blocks_override=3)
    assert_right_tokens(llm, reference, THREE_PROMPTS)
    assert llm.stats.steps == 18  # each request takes the whole pool
    assert llm.stats.preemptions == 0


def test_grow_decides_how_many_blocks_a_request_holds(reference):
    held = []

    class OneSpare(BlockPool):
        def grow(self, request, num_tokens):
            missing = self.blocks_for(num_tokens) + 1 - len(request.blocks)
            if missing > len(self.free):
                return False
            for _ in range(missing):
                block = self.evict()
                self.ref_counts[block] = 1
                request.blocks.append(block)
            held.append(self.limits.num_blocks - len(self.free))
            return True

    llm = load(block_pool_cls=OneSpare, block_size=4)
    assert_right_tokens(llm, reference)
    assert held[0] == 2
    assert held[-1] == 4
    assert llm.stats.free_blocks == 32


def test_evict_decides_which_cached_block_goes_first(reference):
    class NewestFirst(BlockPool):
        def evict(self):
            block, _ = self.free.popitem(last=True)
            if block in self.hash_of_block:
                del self.block_of_hash[self.hash_of_block.pop(block)]
            return block

    class NewestFirstThroughTheBase(BlockPool):
        def evict(self):
            self.free.move_to_end(next(reversed(self.free)), last=False)
            return super().evict()

    def cached_after_another_request(block_pool_cls):
        llm = load(block_pool_cls=block_pool_cls, block_size=4)
        assert_right_tokens(llm, reference, [[5, 6, 7, 8, 9]])
        assert_right_tokens(llm, reference, [[10, 11, 12, 13, 14]])
        [again] = assert_right_tokens(llm, reference, [[5, 6, 7, 8, 9]])
        return again.num_cached_tokens

    assert cached_after_another_request(BlockPool) == 4
    assert cached_after_another_request(NewestFirst) == 0
    assert cached_after_another_request(NewestFirstThroughTheBase) == 0
