import math

import pytest

from minillm import course
from minillm.course.checkers import continuous_batching as checkers
from minillm.course.dry_run import dry_engine
from minillm.course.jobs import job, random_jobs
from minillm.course.trace import record
from tests.course.lessons import solutions

solved = solutions("continuous_batching")


def static_steps(lengths, seats):
    return sum(max(lengths[i : i + seats]) for i in range(0, len(lengths), seats))


def perfectly_packed(lengths, seats):
    return max(*lengths, math.ceil(sum(lengths) / seats))


@pytest.mark.parametrize(
    ("name", "wrong", "hint"),
    [
        ("steps_needed", static_steps, "as soon as it is free"),
        ("steps_needed", perfectly_packed, "in their order"),
        ("surely_fits", lambda lens, n, size: sum(lens) <= n * size, "round each one up"),
        ("surely_fits", lambda lens, n, size: sum(-(-x // size) for x in lens) <= n, "last token"),
        ("pick_next", lambda waiting, _: 0, "shortest prompt"),
        ("pick_next", lambda waiting, _: waiting.index(min(waiting)), "overtaken `patience`"),
    ],
)
def test_a_wrong_answer_gets_its_hint(name, wrong, hint, capsys):
    assert not course.check(getattr(checkers, name), wrong)
    assert hint in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scheduler_cls", "preempts"),
    [
        (checkers.admitting_if(solved.surely_fits), False),
        (checkers.ordered_by(solved.pick_next, 2), True),
    ],
)
def test_the_engine_runs_on_the_solution(reference, scheduler_cls, preempts):
    options = {"num_gpu_blocks_override": 8, "max_num_batched_tokens": 16}
    jobs = [job(str(length), length, 35) for length in (30, 20, 10, 25, 5)]
    with course.load(3, course.tiny_model(), scheduler_cls=scheduler_cls, **options) as llm:
        trace = record(llm.engine, jobs)
    assert bool(trace.num_preemptions) == preempts
    for result in trace.results.values():
        assert len(result.outputs[0].token_ids) == 35
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)


@pytest.mark.parametrize("seats", [1, 4])
@pytest.mark.parametrize(("patience", "order"), [(0, "LABC"), (2, "ABLC"), (9, "ABCL")])
def test_patience_bounds_how_often_a_long_prompt_is_overtaken(patience, order, seats):
    ordering = checkers.ordered_by(solved.pick_next, patience)
    engine = dry_engine(max_num_seqs=seats, max_num_batched_tokens=8, scheduler_cls=ordering)
    trace = record(engine, [job("L", 50, 2), *(job(name, 8, 2) for name in "ABC")])
    assert "".join(trace.token_times) == order


def test_no_patience_is_the_engines_own_order():
    jobs, options = random_jobs(20, 10, 10, rate=1), {"num_blocks": 8, "max_num_seqs": 6}
    ordering = checkers.ordered_by(solved.pick_next, 0)
    own = record(dry_engine(**options), jobs)
    assert own.num_preemptions
    assert (
        record(dry_engine(scheduler_cls=ordering, **options), jobs).token_times == own.token_times
    )
