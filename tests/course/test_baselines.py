import pytest

from minillm import SamplingParams, course
from minillm.course.baselines import ReservingPool, StaticScheduler
from minillm.course.dry_run import dry_engine
from minillm.course.jobs import Job, job, random_ids, random_jobs
from minillm.course.trace import record


def batches(trace):
    """The requests that began between one moment when the engine was empty and the next."""
    groups, unfinished = [], set()
    last = {span.name: i for i, step in enumerate(trace.steps) for span in step.spans}
    for i, step in enumerate(trace.steps):
        if not unfinished:
            groups.append("")
        groups[-1] += "".join(span.name for span in step.spans if span.start == 0)
        unfinished = {n for n in groups[-1] if last[n] > i}
    return groups


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("budget", [7, 512])
@pytest.mark.parametrize("pool", [{}, {"block_pool_cls": ReservingPool}])
def test_static_batches_give_the_reference_tokens(reference, ahead, budget, pool):
    jobs = [job(name, 12, new) for name, new in zip("ABCDEFG", [5, 19, 6, 2, 7, 9, 1], strict=True)]
    options = {"max_num_seqs": 3, "max_num_batched_tokens": budget, "async_scheduling": ahead}
    with course.load(3, course.tiny_model(), scheduler_cls=StaticScheduler, **options, **pool) as m:
        trace = record(m.engine, jobs)
        assert m.stats.free_blocks == m.stats.total_blocks
    assert batches(trace) == ["ABC", "DEF", "G"]
    for result in trace.results.values():
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)


def test_a_latecomer_waits_although_a_seat_is_free():
    engine = dry_engine(scheduler_cls=StaticScheduler, max_num_batched_tokens=4)
    assert batches(record(engine, [job("A", 20, 5), job("B", 4, 2, arrival=1)])) == ["A", "B"]


def test_a_batch_is_no_larger_than_the_pool_allows():
    engine = dry_engine(num_blocks=128, scheduler_cls=StaticScheduler, block_pool_cls=ReservingPool)
    jobs = [job("A", 4, 2), job("B", 4, 9), job("C", 4, 2)]
    assert batches(record(engine, jobs)) == ["AB", "C"]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_static_batch_survives_preemption(reference, ahead):
    options = {"num_gpu_blocks_override": 8, "async_scheduling": ahead}
    with course.load(3, course.tiny_model(), scheduler_cls=StaticScheduler, **options) as llm:
        trace = record(llm.engine, [job(name, 20, 40) for name in "ABCD"])
    assert trace.num_preemptions
    for result in trace.results.values():
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)


def test_reservations_are_whole_contiguous_contexts():
    trace = record(dry_engine(num_blocks=200, block_pool_cls=ReservingPool), random_jobs(12, 20, 9))
    assert max(len(step.tables) for step in trace.steps) == 3
    for step in trace.steps:
        for blocks, _ in step.tables.values():
            assert blocks == tuple(range(blocks[0], blocks[0] + 64))


def test_reservations_share_nothing():
    engine = dry_engine(block_pool_cls=ReservingPool)
    record(engine, [Job(name, random_ids(40, 0), 2) for name in "AB"])
    engine.add_request("C", random_ids(40, 0), SamplingParams(n=2))
    assert engine.step()[0].num_tokens == 80
