import pytest
import torch

from minillm import LLM, devices
from minillm.course import HAS_GPU, Reference, tiny_model  # turns on Triton's interpreter on a CPU
from minillm.flags import DEFAULT_MODEL


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real", "real_reference"} & {*getattr(item, "fixturenames", ())}:  # a cell has none
            item.add_marker("real_model")
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    return Reference(tiny_model())


@pytest.fixture(scope="session")
def real_reference():
    return Reference(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def _real():
    with LLM(DEFAULT_MODEL, dtype="float32", max_model_len=2048, max_num_seqs=8) as llm:
        yield llm


@pytest.fixture
def real(_real):
    """SmolLM2-135M-Instruct in float32, with an empty prefix cache."""
    _real.engine.reset()
    return _real


@pytest.fixture
def unusable_gpu(monkeypatch):
    """A card that PyTorch sees, but has no kernels for."""
    ones = torch.ones

    def ones_unless_on_the_gpu(*shape, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")
        return ones(*shape, device=device, **options)

    def forget():
        devices.auto_device.cache_clear()
        devices.why_unusable.cache_clear()

    monkeypatch.setattr(torch, "ones", ones_unless_on_the_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GTX 1080")
    forget()
    yield
    forget()
