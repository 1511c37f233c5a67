import warnings

import pytest

from minillm.course.server_process import is_idle, wait_for_health
from tests.helpers import make_llm
from tests.server.servers import client_of, start


@pytest.fixture(autouse=True)
def _completions_are_wanted():
    """The official client warns that OpenAI itself is retiring /v1/completions."""
    warnings.filterwarnings("ignore", "^deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def _server():
    with start() as server:
        yield server


@pytest.fixture
def server(_server):
    """Shared. Each test has to leave it empty, and with nothing in its log."""
    log = _server.url and _server.log
    yield _server
    wait_for_health(_server.url, is_idle)
    assert _server.log == log


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="package")
def offline():
    with make_llm(max_num_seqs=32, max_model_len=256, num_gpu_blocks_override=256) as llm:
        yield llm
