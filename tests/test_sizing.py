"""How the free memory is shared between a step and the pool."""

import gc
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm import LLM
from minillm.bench.shapes import write_shape
from minillm.engine import Limits
from minillm.options import Options
from minillm.runner.memory import PeakMeter, largest_plan
from minillm.sizing import Memory, settle_limits
from tests.helpers import generate, greedy, ids, make_llm
from tests.stand_ins import StandInCard

MIB = 2**20
GIB = 2**30


def needs(limits):
    return 100 * MIB + limits.max_num_seqs * 3 * MIB + limits.max_num_batched_tokens * 50_000


def card(free_bytes):
    def working_bytes(limits):
        return needs(limits) if needs(limits) <= free_bytes else None

    return Memory(on_gpu=True, free_bytes=free_bytes, block_bytes=MIB, working_bytes=working_bytes)


@pytest.mark.parametrize(
    ("free_gib", "num_seqs", "num_tokens"), [(70, 256, 8192), (2, 128, 4096), (0.2, 8, 256)]
)
def test_defaults_shrink_with_the_card(free_gib, num_seqs, num_tokens, caplog):
    limits, _ = settle_limits(Options(), card(int(free_gib * GIB)), max_positions=8192)
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (num_seqs, num_tokens)
    assert caplog.text.count(f"takes steps of {num_seqs} sequences") == (num_seqs < 256)


def maybe(values):
    return st.none() | values


@settings(max_examples=300, deadline=None)
@given(
    free_bytes=st.integers(0, 2 * GIB) | st.integers(0, 80 * GIB),
    share=st.sampled_from([0.3, 0.9, 1]),
    max_num_seqs=maybe(st.integers(1, 600)),
    max_num_batched_tokens=maybe(st.integers(1, 20_000)),
    max_model_len=maybe(st.integers(1, 32_768)),
    num_gpu_blocks_override=maybe(st.integers(1, 3000)),
)
def test_an_engine_fits_and_obeys_or_is_refused_for_cause(free_bytes, share, **asked):
    options = Options(gpu_memory_utilization=share, **asked)
    allowed = free_bytes * (1 if options.num_gpu_blocks_override else share)
    try:
        limits, _ = settle_limits(options, card(free_bytes), max_positions=32_768)
    except ValueError:
        context_blocks = -(-(options.max_model_len or 1) // 16)
        num_blocks = options.num_gpu_blocks_override or context_blocks
        num_seqs = options.max_num_seqs or 8
        fewest_tokens = min(n for n in (256, 512, 1024, 2048, 4096) if n >= 4 * num_seqs)
        smallest = Options(
            max_num_seqs=num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens or fewest_tokens,
        )
        assert needs(smallest) + num_blocks * MIB > allowed or num_blocks < context_blocks
        return
    assert needs(limits) + limits.num_blocks * MIB <= allowed
    assert limits.max_model_len <= limits.num_blocks * limits.block_size
    got = vars(limits) | {"num_gpu_blocks_override": limits.num_blocks}
    assert all(value in (None, got[name]) for name, value in asked.items())


def test_the_figures_of_a_refusal_add_up():
    with pytest.raises(ValueError, match="no room") as refusal:
        settle_limits(Options(num_gpu_blocks_override=900), card(1000 * MIB), 8192)
    pattern = r"(\d+) blocks of (\d+) bytes.* may take (\d+);.* need (\d+), which leaves (\d+)"
    figures = re.search(pattern, re.sub(r"(?<=\d),(?=\d)", "", str(refusal.value))).groups()
    num_blocks, block_bytes, allowed, needed, left = map(int, figures)
    assert allowed - needed == left < num_blocks * block_bytes / MIB


@given(st.integers(1, 300), st.integers(1, 9000), st.integers(1, 9000))
def test_the_rehearsed_step_is_as_large_as_the_limits_allow(num_seqs, budget, context):
    limits = Limits(
        num_blocks=1,
        block_size=16,
        max_model_len=context,
        max_num_seqs=num_seqs,
        max_num_batched_tokens=budget,
    )
    plan = largest_plan(limits, num_scored=128)
    assert plan.num_tokens == min(budget, num_seqs * context)
    assert len(plan.chunks) == min(num_seqs, budget)
    assert all(0 <= chunk.start < chunk.end <= context for chunk in plan.chunks)


def test_a_rehearsal_calls_no_op_of_the_users(monkeypatch):
    def rope(x, rotation):
        raise AssertionError("called with made-up tokens")

    stand_in = StandInCard(total_bytes=GIB)
    stand_in.as_the_gpu(monkeypatch)
    with stand_in:
        llm = make_llm(device="cpu", ops={"rope": rope}, max_num_batched_tokens=64)
    assert "64 tokens need" in " ".join(llm.describe().split())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "quantization", "free_gib"),
    [
        ("qwen3-0.6b", None, 4),
        ("llama-3.2-1b", None, 5.5),
        ("llama-3.1-8b", "int4", 8),
        ("llama-3.1-8b-w4a16", None, 8),
    ],
)
def test_default_options_run_on_a_small_card(shape, quantization, free_gib, tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    spare = torch.cuda.mem_get_info()[0] - int(free_gib * GIB)
    if spare < 0:
        pytest.skip(f"needs {free_gib} GiB free")
    rest_of_the_card = torch.empty(spare, dtype=torch.uint8, device="cuda")
    try:
        options = {"load_format": "dummy", "skip_tokenizer_init": True}
        with LLM(write_shape(shape, tmp_path), quantization=quantization, **options) as llm:
            print(llm.describe())
            params = greedy(32, logprobs=5, prompt_logprobs=1)
            results = generate(llm, [ids(700, seed) for seed in range(64)], params)
    finally:
        del rest_of_the_card
        torch.cuda.empty_cache()
    assert [len(result.outputs[0].logprobs) for result in results] == [32] * 64
    assert [len(result.prompt_logprobs) for result in results] == [700] * 64


@pytest.mark.gpu
def test_ten_engines_leave_no_more_memory_than_one():
    left = []
    for _ in range(10):
        with make_llm() as llm:
            generate(llm, [ids(5), ids(40)], greedy(logprobs=1))
        left.append(torch.cuda.memory_reserved())
    print(f"reserved after each engine: {left}")
    assert max(left) == left[0]


@pytest.mark.parametrize(
    ("others_took_mib", "expected_mib"), [(0, 530), (-5000, 500), (5000, 500 + 384)]
)
def test_other_processes_hardly_move_the_measured_peak(others_took_mib, expected_mib):
    stand_in = StandInCard(total_bytes=20 * GIB)
    with stand_in.answering_for_cuda():
        meter = PeakMeter(torch.device("cuda"))
        stand_in.peak_bytes = 500 * MIB
        stand_in.total_bytes -= (30 + others_took_mib) * MIB  # 30 are the driver's
        assert meter.peak_bytes() == expected_mib * MIB
