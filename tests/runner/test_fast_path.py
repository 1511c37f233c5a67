"""Triton's kernels, graphs and running ahead, inside the engine."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM

from minillm import SamplingParams
from minillm.course import DEVICE, HAS_GPU, Reference, tiny_model
from minillm.flags import DEFAULT_MODEL
from minillm.ops.attention.interface import without_cudnn
from minillm.ops.norms import rms_norm
from minillm.runner.inputs import GraphShape, pack_inputs
from minillm.runner.transfer import upload
from tests.helpers import assert_baseline, complete, drain, generate, greedy, ids, make_llm
from tests.twins import needs_triton

TRITON = {"kernels": "triton", "attention_backend": "triton"}
EAGER_LOOP = {"kernels": "torch", "attention_backend": "loop", "async_scheduling": False}
EVERY_OPTION = {"seed": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}


@needs_triton
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_an_engine_of_kernels_equals_transformers(family):
    model = tiny_model(family, **{"sliding_window": 8} if family != "llama" else {})
    speculation = {"model": model, "num_speculative_tokens": 2} if family == "llama" else None
    llm = make_llm(model, **TRITON, max_num_batched_tokens=16, speculative_config=speculation)
    params = [greedy(4), SamplingParams(**EVERY_OPTION, frequency_penalty=0.5, max_tokens=4)]
    assert_baseline(Reference(model), generate(llm, [ids(5), ids(20, 1)], params), params)


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding computes on unwritten memory
@pytest.mark.parametrize("shape", [GraphShape(4, 1), GraphShape(4, 3), GraphShape(4, 1, 64)])
def test_padding_writes_to_no_live_block_or_row(shape, reference):
    llm = make_llm(**TRITON, enforce_eager=True)
    stepper, prompts = llm.engine.runner.stepper, [ids(3 + i, i) for i in range(3)]
    step, state = stepper.step, stepper.step.state

    def run_padded(spans, shared_len):
        inputs = pack_inputs(spans, shape.width, state.spare_row, shape)
        return step(inputs, inputs.unpack(upload(inputs.packed, DEVICE)))

    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, greedy(2))
    llm.engine.step()
    stepper.run = run_padded
    results = drain(llm)
    assert_baseline(reference, list(results.values()), greedy(2))
    written = ~step.caches[0].keys[:-1, 0, :, 0].isnan()
    assert written.sum() == sum(len(prompt) + 1 for prompt in prompts)
    assert state.lengths.tolist() == [5, 6, 7, 0, 0]


@pytest.mark.gpu
def test_the_fast_path_is_the_default_and_a_swapped_op_turns_graphs_off():
    def has_graphs(**options):
        return bool(make_llm(**options).engine.runner.stepper.graphs)

    assert has_graphs() and make_llm().engine.runs_ahead
    assert not has_graphs(enforce_eager=True) and not has_graphs(attention_backend="loop")
    assert not has_graphs(ops={"rms_norm": rms_norm})
    assert has_graphs(ops={"rms_norm": rms_norm}, enforce_eager=False)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"ops": {"rms_norm": rms_norm}, "enforce_eager": False}])
def test_graphs_and_running_ahead_equal_the_eager_loop(options, reference):
    """Decode padded from 3 to 4, a prefill too long for the cached outputs, and decode again."""
    params = [greedy(30), SamplingParams(**EVERY_OPTION, max_tokens=30), greedy(30), greedy(5)]
    runs = []
    for llm in (make_llm(**options), make_llm(**EAGER_LOOP)):
        for index in range(3):
            llm.engine.add_request(str(index), ids(10, index), params[index])
        for _ in range(8):
            llm.engine.step()
        llm.engine.add_request("3", ids(700, 3), params[3])
        runs.append([result for _, result in sorted(drain(llm).items())])
    reference.assert_same(*runs, params)


@pytest.mark.gpu
def test_a_request_joins_a_large_batch_in_a_graph(reference):
    llm = make_llm(max_num_seqs=48, num_gpu_blocks_override=200)
    llm.engine.runner.stepper.run_eagerly = None
    for index in range(44):
        llm.engine.add_request(str(index), ids(5 + index % 16, index), greedy(8))
        if index >= 40:
            llm.engine.step()
    assert_baseline(reference, list(drain(llm).values()), greedy(8))


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [False, True])
def test_a_step_waits_for_the_device_once_and_launches_no_kernel_itself(draft, monkeypatch):
    import triton

    llm = make_llm(speculative_config={"model": tiny_model(seed=1)} if draft else None)
    llm.engine.add_request("a", ids(9), SamplingParams(**EVERY_OPTION, logprobs=2, max_tokens=99))
    waits, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    torch.cuda.set_sync_debug_mode("error")  # any other wait, such as .item(), now raises
    try:
        for _ in range(3):
            llm.engine.step()
        waits.clear()
        monkeypatch.setattr(triton.JITFunction, "run", None)
        for _ in range(5):
            llm.engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 5 and (llm.stats.draft_tokens > 0) == draft


@pytest.mark.gpu
@pytest.mark.real_model
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("batch", "shared"), [(1, 0), (16, 0), (256, 0), (256, 600)])
@torch.no_grad()
def test_16_bit_logprobs_are_as_near_float32_as_transformers_own(dtype, batch, shared):
    sizes = {"max_num_seqs": batch, "num_gpu_blocks_override": 4096}
    llm = make_llm(DEFAULT_MODEL, dtype=dtype, **sizes)
    opening = llm.get_tokenizer().encode(topics["types"][:6000])[:shared]
    prompts = [
        opening + llm.get_tokenizer().encode(f"In {1700 + i}, a") for i in range(max(batch, 8))
    ]
    params = SamplingParams(seed=1, max_tokens=100, logprobs=0, ignore_eos=True)
    wide = Reference(DEFAULT_MODEL).model.to(DEVICE)
    narrow = AutoModelForCausalLM.from_pretrained(wide.name_or_path, dtype=dtype).to(DEVICE)
    ours = theirs = 0
    for result in generate(llm, prompts, params)[:: len(prompts) // 8]:
        output = result.outputs[0]
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids], device=DEVICE)
        with without_cudnn(DEVICE):
            exact, rough = (
                model(tokens)
                .logits[0, -101:-1]
                .float()
                .log_softmax(-1)[range(100), tokens[0, -100:]]
                .cpu()
                for model in (wide, narrow)
            )
        logprobs = torch.tensor([next(iter(row.values())).logprob for row in output.logprobs])
        ours += (logprobs - exact).abs().mean() / 8
        theirs += (rough - exact).abs().mean() / 8
    print(f"mean error, {dtype}, batch {batch}, shared {shared}: {ours:.4f} against {theirs:.4f}")
    assert ours < 1.5 * theirs


def test_an_fp8_cache_stays_near_the_exact_one():
    logprobs = []
    for cache_dtype in ("auto", "fp8"):
        llm = make_llm(kv_cache_dtype=cache_dtype)
        [result] = generate(llm, ids(60), greedy(3, prompt_logprobs=0))
        logprobs.append([e.logprob for row in result.prompt_logprobs[1:] for e in row.values()])
    assert llm.engine.runner.caches[0].keys.element_size() == 1
    assert 1e-3 < (torch.tensor(logprobs[0]) - torch.tensor(logprobs[1])).abs().mean() < 0.25


def test_kernels_that_cannot_run_are_an_error_if_named_and_a_warning_if_not(monkeypatch, caplog):
    monkeypatch.setattr("minillm.assemble.why_no_triton", lambda *_: "the card is too old")
    with pytest.raises(ValueError, match="the card is too old"):
        make_llm(kernels="triton")
    assert len(complete(make_llm(max_model_len=64), "a", greedy()).token_ids) == 10
    assert caplog.text.count("the card is too old") == HAS_GPU


@pytest.mark.parametrize(
    ("num_requests", "odd_one_out", "expected"), [(19, False, 528), (15, False, 0), (19, True, 0)]
)
def test_a_prefix_that_all_share_is_read_once(num_requests, odd_one_out, expected, reference):
    llm, seen = make_llm(max_num_seqs=24, num_gpu_blocks_override=200), []
    stepper = llm.engine.runner.stepper
    run = stepper.run
    stepper.run = lambda spans, shared_len: seen.append(shared_len) or run(spans, shared_len)
    prompts = [ids(530) + ids(1 + index, index) for index in range(num_requests)]
    if odd_one_out:
        prompts[7] = ids(100) + ids(500, 1)
    assert_baseline(reference, generate(llm, prompts, greedy(4)), greedy(4))
    assert seen[0] == 0 and seen[-1] == expected
