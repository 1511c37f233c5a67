import pytest

from minillm import SamplingParams, course
from minillm.course.checkers import cuda_graphs as checkers
from minillm.ops import sampling
from tests.course.lessons import solutions
from tests.helpers import assert_baseline, generate, ids

solved = solutions("cuda_graphs")


def ignoring_cutoffs(scores, cutoffs, *rest):
    return solved.sample(scores, cutoffs - 100, *rest)


def in_lockstep(device, max_tokens, eos):
    tokens = []
    while len(tokens) < max_tokens and eos not in tokens:
        tokens.append(device.launch().result())
    return tokens


def past_the_limit(device, max_tokens, eos):
    return solved.ahead_until_eos(device, max_tokens + 1, eos)[:max_tokens]


def cut_afterwards(device, max_tokens, eos):
    tokens = solved.ahead_until_eos(device, max_tokens, -1)
    return tokens[: tokens.index(eos) + 1] if eos in tokens else tokens


@pytest.mark.parametrize(
    ("name", "wrong", "hint"),
    [
        ("sample", sampling.sample, "values on the host"),
        ("sample", lambda scores, *_: scores.argmax(-1), "through `rows`"),
        ("sample", ignoring_cutoffs, "Compare the cutoff"),
        ("choose_sizes", lambda most, _: range(1, most + 1), "as large as"),
        ("choose_sizes", lambda most, _: [most], "suffers most"),
        ("ahead_until_eos", in_lockstep, "Launch one step more"),
        ("ahead_until_eos", cut_afterwards, "once you have seen EOS"),
        ("ahead_until_eos", past_the_limit, "no cache slot"),
        ("ahead_until_eos", lambda d, n, _: solved.ahead_until_eos(d, n, -1), "drop the token"),
    ],
)
def test_a_wrong_answer_gets_its_hint(name, wrong, hint, capsys):
    assert not course.check(getattr(checkers, name), wrong)
    assert hint in capsys.readouterr().out


def test_the_engine_runs_on_the_solution_and_a_gpu_captures_it(reference):
    params = SamplingParams(temperature=0.8, top_k=20, seed=3, max_tokens=12, ignore_eos=True)
    options = {"ops": {"sample": solved.sample}, "enforce_eager": False, "max_num_seqs": 4}
    with course.load(9, course.tiny_model(), **options) as llm:
        assert bool(llm.engine.runner.graphs.captured) == course.HAS_GPU
        assert_baseline(reference, generate(llm, [ids(5), ids(9), ids(20)], params), params)
