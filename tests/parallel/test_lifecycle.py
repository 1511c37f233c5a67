"""Workers come and go with their engine, and none can make it hang."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from ipaddress import ip_address

import psutil
import pytest
import torch
from safetensors.torch import save_file

from minillm import SamplingParams
from minillm.children import start_python
from minillm.ops.table import TORCH_OPS
from tests.helpers import assert_clean, complete, greedy, ids
from tests.parallel.ranks import is_running, make_ranks, twelve_heads, wait_until, workers_of
from tests.platforms import ON_WINDOWS, read_tensors, sends_ctrl_c
from tests.server.servers import COMPLETIONS, send, start

ENDLESS = SamplingParams(max_tokens=1000, ignore_eos=True)
# Windows has no SIGKILL. psutil ends a process there with the status 15.
WAS_KILLED = "exited with status 15" if ON_WINDOWS else "was ended by signal 9"
SCRIPT_WITH_NO_GUARD = """
import sys, time
import torch._dynamo  # Only some installations load it anyway. See status_after_ctrl_c.
from minillm import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, skip_tokenizer_init=True)
print("started", flush=True)
while sys.argv[2] == "busy":
    llm.generate([3, 4, 5], SamplingParams(max_tokens=1000, ignore_eos=True), use_tqdm=False)
if sys.argv[2] == "idle":
    time.sleep(600)
"""
SCRIPT_THAT_FORKS = """
import os, sys
from minillm import LLM

llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, skip_tokenizer_init=True)
if os.fork() == 0:
    sys.exit(0)
assert os.wait()[1] == 0
assert llm.generate([3, 4, 5], use_tqdm=False)[0].finished
"""


@pytest.fixture
def hears_ctrl_c():
    """A shell's background job ignores SIGINT, and so would each script that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def listening(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_two_engines_at_once_leave_nothing_behind_and_listen_only_on_loopback():
    this = psutil.Process()
    before = listening([this]), torch.get_num_threads()
    first = make_ranks(2)
    second = make_ranks(2)
    workers = workers_of(first) + workers_of(second)
    addresses = listening([this, *workers]) - before[0]
    assert len(addresses) >= 4 and all(ip_address(each.ip).is_loopback for each in addresses)
    assert not torch.distributed.is_initialized()
    expected = complete(first, ids(9), greedy())
    first.close()
    assert [is_running(each) for each in workers] == [False, True]
    assert complete(second, ids(9), greedy()) == expected
    del second
    gc.collect()
    assert not any(map(is_running, workers))
    assert (listening([this]), torch.get_num_threads()) == before
    assert "minillm-watchdog" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_worker_that_dies_is_named_and_the_others_end(is_busy):
    with make_ranks(3) as llm:
        workers = workers_of(llm)
        if is_busy:
            threading.Timer(0.2, workers[1].kill).start()
        else:
            workers[1].kill()
            wait_until(lambda: not is_running(workers[0]))
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"because rank 2 {WAS_KILLED}"):
                complete(llm, ids(9), ENDLESS)
        assert not any(map(is_running, workers))


@pytest.mark.parametrize("call", ["generate", "load_weights"])
def test_a_worker_that_stalls_is_an_error_after_the_timeout(call):
    folder = twelve_heads(vocab_size=2048)  # whose embeddings are more than a pipe holds
    with make_ranks(2, folder, distributed_timeout_seconds=2) as llm:
        [worker] = workers_of(llm)
        worker.suspend()
        with pytest.raises(RuntimeError, match=r"no progress for 2 s.*distributed_timeout_seconds"):
            if call == "generate":
                complete(llm, ids(9), greedy())
            else:
                llm.load_weights({"model.embed_tokens.weight": torch.zeros(2048, 96)})
        assert not is_running(worker)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_in_mid_step_reaches_the_caller_from_any_rank(rank):
    def all_reduce(x, group):
        if group.rank == rank:
            raise ArithmeticError("it does not add up")
        return group.all_reduce(x)

    with make_ranks(2, ops={"all_reduce": all_reduce}) as llm:
        [worker] = workers_of(llm)
        with pytest.raises(ArithmeticError if rank == 0 else RuntimeError, match="does not add up"):
            complete(llm, ids(9), greedy())
        assert not is_running(worker)
        with pytest.raises(RuntimeError, match=f"because rank {rank} raised ArithmeticError"):
            complete(llm, ids(9), greedy())


def test_a_fault_in_a_workers_slice_is_an_error_at_the_start(tmp_path):
    shutil.copytree(twelve_heads(), tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(tmp_path / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    children = set(psutil.Process().children())
    with pytest.raises(RuntimeError, match=r"rank 1 raised .* NaN or infinity in model.layers.1"):
        make_ranks(2, tmp_path)
    assert set(psutil.Process().children()) <= children


def test_after_ctrl_c_in_mid_step_the_ranks_go_on(hears_ctrl_c):
    caller = os.getpid()
    countdown = iter(range(6, -1000, -1))

    def rope(*arguments):
        if os.getpid() == caller and next(countdown) == 0:
            signal.raise_signal(signal.SIGINT)
        return TORCH_OPS.rope(*arguments)

    with make_ranks(2, ops={"rope": rope}, device="cpu") as llm:
        with pytest.raises(KeyboardInterrupt):
            complete(llm, ids(9), greedy())
        assert_clean(llm)
        output = complete(llm, ids(9), greedy())
    with make_ranks(1, device="cpu") as llm:
        assert output == complete(llm, ids(9), greedy())


def test_ctrl_c_just_as_a_worker_is_started_leaves_no_worker(hears_ctrl_c, monkeypatch):
    started = []

    def start_and_interrupt(*arguments, **options):
        started.append(start_python(*arguments, **options))
        signal.raise_signal(signal.SIGINT)
        return started[-1]

    monkeypatch.setattr("minillm.parallel.processes.start_python", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_ranks(2, device="cpu")
    [worker] = started
    has_ended = worker.poll() is not None
    worker.kill()
    assert has_ended


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ("done", None),
        pytest.param("starting", "SIGINT", marks=sends_ctrl_c),
        ("starting", "SIGKILL"),
        pytest.param("busy", "SIGINT", marks=sends_ctrl_c),
        ("busy", "SIGKILL"),
        ("idle", "SIGKILL"),
    ],
)
def test_however_a_script_ends_its_workers_do(state, ending, tmp_path, hears_ctrl_c):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT_WITH_NO_GUARD, encoding="utf-8")
    with start_python(
        [script, twelve_heads(), state],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        own_group=True,
    ) as process:

        def find_workers():
            children = psutil.Process(process.pid).children()
            return [each for each in children if "minillm.parallel.worker" in each.cmdline()]

        [worker] = wait_until(find_workers)
        if state != "starting":
            assert process.stdout.readline() == "started\n"
        if ending is None:
            status = 0
        elif ON_WINDOWS:
            process.kill()
            status = 1
        else:
            os.killpg(process.pid, signal.Signals[ending])  # as a terminal sends it
            status = status_after_ctrl_c() if ending == "SIGINT" else -signal.Signals[ending]
        try:
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()  # Leaving the block would wait for ever for a script that runs on.
    assert process.returncode == status
    assert errors.count("Traceback") == (ending == "SIGINT"), errors
    assert ("KeyboardInterrupt" in errors.splitlines()) == (ending == "SIGINT"), errors
    wait_until(lambda: not is_running(worker))
    assert not list(tmp_path.glob("minillm-ranks-*"))


def status_after_ctrl_c():
    """Of a script with no workers. The exit handler of torch._dynamo can turn -2 into 1."""
    with start_python(["-c", "import torch._dynamo; raise KeyboardInterrupt"]) as process:
        return process.wait()


def test_a_workers_own_trouble_with_its_backend_is_told():
    def all_reduce(x, group):
        if group.rank == 1:
            raise group.watchdog.lost_contact(RuntimeError("NCCL error\nLast error: no room"))
        return group.all_reduce(x)

    llm = make_ranks(2, ops={"all_reduce": all_reduce})
    with llm, pytest.raises(RuntimeError, match=r"(?s)because rank 1: .*Last error: no room"):
        complete(llm, ids(9), greedy())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
def test_a_forked_child_that_exits_leaves_its_parents_ranks_alone(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT_THAT_FORKS, encoding="utf-8")
    subprocess.run([sys.executable, script, twelve_heads()], check=True, timeout=300)


def test_an_idle_server_is_unhealthy_once_its_worker_has_died():
    with start("--tensor-parallel-size", 2, "--device", "cpu", model=twelve_heads()) as server:
        assert send(server, "/health")[0] == 200
        [worker] = psutil.Process(server.process.pid).children()
        worker.kill()
        wait_until(lambda: send(server, "/health")[0] == 503)
        assert f"rank 1 {WAS_KILLED}" in server.log


def test_the_server_answers_on_two_ranks_and_takes_them_with_it():
    body = {"model": "m", "prompt": ids(9), "max_tokens": 10, "temperature": 0, "ignore_eos": True}
    with start("--tensor-parallel-size", 2, "--device", "cpu", model=twelve_heads()) as server:
        status, answer = send(server, COMPLETIONS, body)
        [worker] = psutil.Process(server.process.pid).children()
    assert not is_running(worker)
    with make_ranks(1, device="cpu") as llm:
        assert (status, answer["choices"][0]["text"]) == (200, complete(llm, ids(9), greedy()).text)
