import matplotlib.pyplot as plt
import pytest

from minillm import course
from minillm.course.dry_run import dry_engine
from minillm.course.figures.schedule import schedule_chart, seat_chart
from minillm.course.jobs import Job, job, random_ids, random_jobs
from minillm.course.trace import record

CROWD = [job(name, 20, 40, arrival=i) for i, name in enumerate("ABCD")]


def test_times_count_from_arrival_and_idle_time_is_skipped():
    jobs = [job("late", 5, 2, arrival=100), job("A", 10, 3)]
    trace = record(dry_engine(max_num_batched_tokens=6), jobs)
    assert trace.token_times == {"A": [2, 3, 4], "late": [101, 102]}
    assert (trace.time_to_first_token("late"), trace.pauses("A")) == (1, [1, 1])
    assert [step.num_tokens for step in trace.steps] == [6, 4, 1, 1, 5, 1]
    assert list(trace.results) == ["late", "A"]


def test_other_clocks():
    by_tokens = record(dry_engine(), [job("A", 10, 3)], clock=lambda plan: plan.num_tokens)
    assert by_tokens.token_times["A"] == [10, 11, 12]
    timed = record(dry_engine(), [job("A", 10, 3)], clock="seconds")
    assert timed.duration == pytest.approx(sum(step.seconds for step in timed.steps))


def test_a_shared_block_counts_once():
    trace = record(dry_engine(), [Job(name, random_ids(20, 0), 2) for name in "AB"])
    assert trace.memory(trace.steps[0]) == (48, 24)
    assert trace.waste == 0.5


def test_repeated_tokens_are_the_work_beyond_what_the_jobs_need():
    trace = record(dry_engine(num_blocks=8, enable_prefix_caching=False), CROWD)
    assert trace.num_repeated == sum(step.num_tokens for step in trace.steps) - 4 * 59 > 0


def test_a_dry_engine_plans_as_a_real_one_does():
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 3}
    with course.load(3, course.tiny_model(), num_gpu_blocks_override=8, **options) as llm:
        real = record(llm.engine, CROWD)
    dry = record(dry_engine(num_blocks=8, **options), CROWD)
    assert real.num_preemptions
    assert [(s.spans, s.tables) for s in dry.steps] == [(s.spans, s.tables) for s in real.steps]


def test_bad_jobs_leave_the_engine_empty():
    engine = dry_engine()
    with pytest.raises(ValueError, match="name of its own"):
        record(engine, [job("A", 1, 1)] * 2)
    with pytest.raises(ValueError, match="clock"):
        record(engine, CROWD, clock="hours")
    with pytest.raises(ValueError, match="empty"):
        record(engine, [job("A", 1, 1), job("B", 0, 1)])
    assert not engine.has_unfinished_requests()


def test_the_rate_changes_only_the_arrivals():
    slow, fast = (random_jobs(9, 20, 20, rate) for rate in (1, 2))
    assert [(j.prompt, j.new_tokens, j.arrival / 2) for j in slow] == [
        (j.prompt, j.new_tokens, j.arrival) for j in fast
    ]


@pytest.mark.parametrize("chart", [schedule_chart, seat_chart])
def test_a_chart_has_a_cell_for_each_chunk(chart):
    trace = record(dry_engine(num_blocks=8, max_num_seqs=3), CROWD)
    chart("title", {"panel": trace})
    cells = [patch for patch in plt.gcf().axes[0].patches if patch.get_width() == 1]
    plt.close()
    assert len({cell.get_xy() for cell in cells}) == sum(len(s.spans) for s in trace.steps)
