"""Nothing re-enters a step: not the garbage collector, another thread, or Ctrl-C."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from tqdm import tqdm

import minillm
from minillm.speculation import Proposer
from tests.helpers import assert_baseline, assert_clean, complete, generate, greedy, ids, make_llm

PACKAGE = Path(minillm.__file__).parent
THE_LOOP = tuple(str(PACKAGE / part) for part in ("llm.py", "inboxes.py", "engine"))
THE_RUNNER = (str(PACKAGE / "runner"),)


@contextmanager
def at_each_line(files, action):
    """Calls `action(place)` before each line that runs in those files."""

    def tracer(frame, event, argument):
        if not frame.f_code.co_filename.startswith(files):
            return None
        if event == "line":
            action((frame.f_code.co_filename, frame.f_lineno))
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(before)


class AtANewLine:
    """Acts once in each run, at the first line where it has not acted before."""

    def __init__(self, action):
        self.action = action
        self.done = set()
        self.has_acted = True

    def runs(self):
        while self.has_acted:
            self.has_acted = False
            yield

    def __call__(self, place):
        if not self.has_acted and place not in self.done:
            self.has_acted = True
            self.done.add(place)
            self.action()


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("caller", ["generate", "step"])
def test_a_collection_at_any_line_leaves_the_tokens_right(caller, ahead):
    llm = make_llm(async_scheduling=ahead, enable_prefix_caching=False)
    expected = complete(llm, ids(6), greedy(3)).token_ids
    collect = AtANewLine(lambda: gc.collect(0))  # the youngest generation, which holds the cycle
    for _ in collect.runs():
        cycle = [llm.stream("dropped", greedy(500, logprobs=20))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        with at_each_line(THE_LOOP + THE_RUNNER, collect):
            if caller == "generate":
                token_ids = complete(llm, ids(6), greedy(3)).token_ids
            else:
                llm.engine.add_request("mine", ids(6), greedy(3))
                outputs = [output for _ in range(4) for output in llm.engine.step()[1]]
                token_ids = [o.token_ids[0] for o in outputs if o.request_id == "mine"]
        assert token_ids == expected
        if collect.has_acted:
            assert_clean(llm)
    assert len(collect.done) > 300


@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.parametrize("ahead", [False, True])
def test_ctrl_c_at_any_line_spoils_no_other_stream(ahead):
    """One that was open may be dropped, and then says so. One that is opened later is whole."""
    llm = make_llm(async_scheduling=ahead, enable_prefix_caching=False)
    expected = complete(llm, "a", greedy(8)).text

    def interrupt():
        raise KeyboardInterrupt

    ctrl_c = AtANewLine(interrupt)
    for _ in ctrl_c.runs():
        earlier = llm.stream("a", greedy(8))
        earlier_text = next(earlier)
        kept = None
        try:
            with at_each_line(THE_LOOP, ctrl_c):
                complete(llm, ids(6), greedy(2))
        except KeyboardInterrupt as error:
            kept = error  # as a notebook keeps it, with all its frames
        later = llm.stream("a", greedy(8))
        later_text = next(later)
        del kept
        gc.collect(0)
        assert later_text + "".join(later) == expected
        try:
            assert earlier_text + "".join(earlier) == expected
        except RuntimeError as error:
            assert "the request was dropped" in str(error)
        assert_clean(llm)
    assert len(ctrl_c.done) > 200


def test_generate_without_a_bar_leaves_tqdm_alone(monkeypatch):
    """Ctrl-C inside tqdm leaves its lock held, for every bar of the process."""
    llm = make_llm()
    monkeypatch.setattr(tqdm, "get_lock", None)
    assert len(complete(llm, "a", greedy()).token_ids) == 10
    with pytest.raises(TypeError):
        llm.generate("a", greedy(), use_tqdm=True)


@pytest.mark.parametrize("ahead", [False, True])
def test_threads_take_turns(ahead, reference):
    llm = make_llm(async_scheduling=ahead)

    def work(seed):
        return generate(llm, [ids(5 + seed % 7, seed), ids(9, seed + 100)], greedy(8))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            calls = list(threads.map(work, range(30)))
    finally:
        sys.setswitchinterval(interval)
    for seed, results in enumerate(calls):
        assert results[0].prompt_token_ids == ids(5 + seed % 7, seed)
        assert_baseline(reference, results, greedy(8))
    assert_clean(llm)


class Meddler(Proposer):
    """Calls `meddle` in the middle of each step."""

    def propose(self, token_ids, limit):
        return []

    def before_step(self, plan):
        self.meddle()


@pytest.mark.parametrize("from_another_thread", [False, True])
def test_an_abort_in_mid_step_takes_effect_when_the_step_ends(from_another_thread):
    meddler = Meddler()
    llm = make_llm(proposer=meddler)
    running_meanwhile = []

    def abort():
        llm.engine.abort("a")
        running_meanwhile.append(len(llm.engine.scheduler.running))

    def abort_on_a_thread():
        thread = threading.Thread(target=abort)
        thread.start()
        thread.join()

    meddler.meddle = abort_on_a_thread if from_another_thread else abort
    llm.engine.add_request("a", ids(5), greedy())
    llm.engine.step()
    assert running_meanwhile == [1]
    assert_clean(llm)


@pytest.mark.parametrize("call", ["step", "reset", "close", "add_request", "generate"])
def test_any_other_call_from_inside_a_step_is_refused_and_harms_nothing(call, reference):
    meddler = Meddler()
    llm = make_llm(proposer=meddler)
    calls = {
        "add_request": lambda: llm.engine.add_request("inner", "b"),
        "generate": lambda: complete(llm, "b", greedy()),
    }
    refusals = count()

    def meddle():
        with pytest.raises(RuntimeError, match="from inside"):
            calls.get(call, getattr(llm.engine, call, None))()
        next(refusals)

    meddler.meddle = meddle
    assert_baseline(reference, generate(llm, ids(5), greedy(3)), greedy(3))
    assert next(refusals) == 3
    assert_clean(llm)
