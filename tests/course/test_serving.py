import json

import pytest

from minillm import course
from minillm.course.checkers import serving as checkers
from minillm.course.jobs import job
from minillm.course.trace import record
from tests.course.lessons import solutions

solved = solutions("serving")


def an_event_in_each_chunk(chunks):
    return (json.loads(chunk[6:]) for chunk in chunks if not chunk.startswith(b"data: [DONE]"))


def decoding_each_chunk(chunks):
    return solved.read_events(chunk.decode().encode() for chunk in chunks)


@pytest.mark.parametrize(
    ("name", "wrong", "hint"),
    [
        ("read_events", an_event_in_each_chunk, "several events"),
        ("read_events", decoding_each_chunk, "only whole events"),
        ("read_events", lambda chunks: list(solved.read_events(chunks)), "at once"),
        ("pick_fairly", lambda waiting, running: 0, "fewest seats"),
        ("pick_fairly", lambda w, r: solved.pick_fairly(w, list(set(r))), "Count each user's"),
    ],
)
def test_a_wrong_answer_gets_its_hint(name, wrong, hint, capsys):
    assert not course.check(getattr(checkers, name), wrong)
    assert hint in capsys.readouterr().out


def test_the_engine_runs_on_the_solution(reference):
    jobs = [job(name, 8, 4) for name in ("a 1", "a 2", "a 3", "b 1")]
    fair = checkers.shared_by(solved.pick_fairly)
    with course.load(9, course.tiny_model(), scheduler_cls=fair, max_num_seqs=2) as llm:
        trace = record(llm.engine, jobs)
    assert list(trace.token_times) == ["a 1", "b 1", "a 2", "a 3"]
    for result in trace.results.values():
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)
