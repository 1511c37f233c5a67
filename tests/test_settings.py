"""What an engine chooses on each kind of card, and what it says about that."""

import pytest
import torch

from minillm import devices, settings
from minillm.course import tiny_model
from minillm.model.config import read_config
from minillm.ops import packing, triton_support
from minillm.ops.attention import dispatch, paged
from minillm.ops.norms import rms_norm
from minillm.options import Options
from tests.helpers import make_llm, needs_x86
from tests.twins import needs_triton

GPU = torch.device("cuda", 0)


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Chooses settings for a card whose trials all pass, unless a test says otherwise."""
    monkeypatch.setattr(settings, "why_no_triton", lambda *_: None)
    monkeypatch.setattr(dispatch, "why_no_triton", lambda *_: None)
    monkeypatch.setattr(settings, "why_attention_fails", lambda *_, **__: None)

    def choose(**options):
        configs = [read_config(tiny_model())]
        return settings.choose_settings(Options(dtype="bfloat16", **options), GPU, configs)

    return choose


def turned_on(chosen):
    return {name for name, value in vars(chosen).items() if getattr(value, "is_on", False)}


FAST = {"triton_kernels", "triton_attention", "graphs", "running_ahead"}


@pytest.mark.parametrize(
    ("options", "turned_off"),
    [
        ({}, set()),
        ({"enforce_eager": True}, {"graphs"}),
        ({"async_scheduling": False}, {"running_ahead"}),
        ({"ops": {"rms_norm": rms_norm}}, {"graphs"}),
        ({"ops": {"rms_norm": rms_norm}, "enforce_eager": False}, set()),
        ({"attention_backend": "loop"}, {"triton_attention", "graphs"}),
        ({"kernels": "torch"}, {"triton_kernels", "triton_attention", "graphs"}),
    ],
)
def test_each_option_turns_off_only_what_it_must(on_a_gpu, options, turned_off, caplog):
    assert turned_on(on_a_gpu(**options)) == FAST - turned_off
    assert caplog.text == ""


@needs_triton
def test_an_eager_engine_has_the_same_products(on_a_gpu):
    from minillm.ops.table import TORCH_OPS

    for enforce_eager in (None, True):
        kernels = on_a_gpu(enforce_eager=enforce_eager).kernels()
        assert kernels.linear is not TORCH_OPS.linear
        assert kernels.norm_linear is not TORCH_OPS.norm_linear


def test_kernels_that_cannot_run_are_an_error_if_named_and_else_one_warning(
    on_a_gpu, monkeypatch, caplog
):
    monkeypatch.setattr(settings, "why_no_triton", lambda *_: "the card is too old")
    with pytest.raises(ValueError, match="the card is too old"):
        on_a_gpu(kernels="triton")
    assert turned_on(on_a_gpu()) == {"running_ahead"}
    assert len(caplog.records) == 1
    assert "the card is too old" in caplog.text


def test_where_only_attention_fails_the_other_kernels_stay(on_a_gpu, monkeypatch, caplog):
    monkeypatch.setattr(settings, "why_attention_fails", lambda *_, **__: "out of shared memory")
    with pytest.raises(ValueError, match="out of shared memory"):
        on_a_gpu(attention_backend="triton")
    assert turned_on(on_a_gpu()) == {"triton_kernels", "running_ahead"}
    assert len(caplog.records) == 1
    assert "out of shared memory" in caplog.text


@needs_triton
@pytest.mark.parametrize("launcher", ["attend_decodes", "launch_prefill"])
def test_the_trial_of_attention_runs_both_kernels(launcher, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("out of shared memory")

    def trial():
        shape = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16, "block_size": 16}
        uncached = paged.why_attention_fails.__wrapped__
        return uncached(devices.pick_device(), torch.float32, torch.float32, **shape, window=None)

    assert trial() is None
    monkeypatch.setattr(f"minillm_kernels.attention.{launcher}", fail)
    assert "out of shared memory" in trial()


@needs_triton
def test_a_rocm_build_gets_pytorchs_operations(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in triton_support.why_no_triton.__wrapped__(GPU, torch.float16)


def test_auto_passes_over_a_card_that_pytorch_cannot_run(unusable_gpu, caplog):
    assert devices.pick_device() == devices.pick_device() == torch.device("cpu")
    assert caplog.text.count("cannot run on the GTX 1080 (CUDA error: no kernel image") == 1
    with pytest.raises(ValueError, match=r"device='cuda'.*GTX 1080"):
        devices.pick_device("cuda")


def described(llm):
    return " ".join(llm.describe().split())


@needs_x86
def test_describe_says_how_a_cpu_packed_its_weights():
    wide = tiny_model(hidden_size=256, intermediate_size=256)
    said = described(make_llm(wide, device="cpu"))
    assert "kernels PyTorch (there is no GPU)" in said
    assert "packed in 32 bits by oneDNN" in said
    assert "pool 64 blocks of 16 tokens" in said
    said = described(make_llm(wide, device="cpu", ops={"linear": torch.nn.functional.linear}))
    assert "packing off (your own product gets plain matrices)" in said
    assert "unfused, since a part is your own: norm_linear" in said
    assert "oneDNN" not in said


def test_a_build_that_cannot_pack_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(packing, "why_unusable", lambda layout: "no such operator")
    settings.warn_once.cache_clear()
    make_llm(device="cpu")
    assert "packing off (not packed in 16 bits" in described(make_llm(device="cpu"))
    assert caplog.text.count("Products are slower") == 1


@pytest.mark.gpu
def test_describe_names_the_product_for_each_size():
    said = described(make_llm(dtype="float16"))
    assert "kernels Triton" in said
    assert "gate_up_proj: matvec, matvec, " in said
    assert "captured" in said
