import gc
import subprocess
import sys
import weakref
from collections import Counter
from itertools import cycle

import numpy as np
import pytest
import torch

from minillm import LLM, SamplingParams
from minillm.course import HAS_GPU, tiny_model
from minillm.engine import BlockPool, Scheduler
from minillm.ops import OP_NAMES
from minillm.ops.table import TORCH_OPS
from tests.helpers import (
    assert_baseline,
    assert_clean,
    complete,
    drain,
    generate,
    greedy,
    ids,
    make_llm,
)

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    return make_llm()


def test_every_form_of_prompt(llm):
    token_ids = llm.get_tokenizer().encode("the cache")
    forms = ["the cache", {"prompt": "the cache"}, token_ids, {"prompt_token_ids": token_ids}]
    forms.append(list(np.array(token_ids)))
    results = generate(llm, forms, greedy()) + [generate(llm, form, greedy())[0] for form in forms]
    assert {tuple(result.prompt_token_ids) for result in results} == {tuple(token_ids)}
    assert len({result.outputs[0].text for result in results}) == 1
    assert generate(llm, [], greedy()) == []


def test_results_come_in_input_order(llm):
    lengths = [9, 1, 5, 12, 2, 3, 1, 8, 2, 4, 1, 6]
    results = generate(llm, [ids(3, n) for n in lengths], [greedy(n) for n in lengths])
    assert [len(result.outputs[0].token_ids) for result in results] == lengths


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", None, "prompt 1: the prompt is empty"),
        ([], None, "empty"),
        ([5, -1], None, "prompt_token_ids has id -1"),
        ([320], None, r"id 320, outside the vocabulary \(0 to 319\)"),
        ([1.0], None, "must be integers"),
        (None, None, "a string or a list of token ids"),
        (b"bytes", None, "a string or a list of token ids"),
        ({"prompt": "a", "multi_modal_data": 1}, None, "multi_modal_data"),
        ("\ud800", None, "not valid Unicode"),
        ("a", greedy(stop_token_ids=[320]), "stop_token_ids has id 320"),
        ("a", greedy(logprobs=321), "logprobs must be at most"),
        ("a", {"max_tokens": 1}, "must be a SamplingParams"),
    ],
)
def test_a_bad_request_stops_the_call_before_any_starts(llm, prompt, params, message):
    steps = llm.stats.steps
    with pytest.raises(ValueError, match=message):
        generate(llm, ["fine", prompt], [greedy(), params])
    assert llm.stats.steps == steps
    assert_clean(llm)
    assert len(complete(llm, "fine", greedy()).token_ids) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 3}, "block_size must be a power of two"),
        ({"max_num_batched_tokens": 0}, "max_num_batched_tokens must be at least 1"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "PyTorch sees"),
        ({"max_model_len": 9000}, "only 8192 positions"),
        ({"num_gpu_blocks_override": 10**12}, "no room for a KV cache"),
        ({"gpu_memory_utilization": 1e-12}, "no room for a KV cache"),
        ({"attention_backend": "fused"}, "attention_backend must be one of"),
        ({"ops": {"rope_and_cache": print, "rope": print}}, "replace only one"),
        ({"max_num_seqs": 10**9, "device": "cpu"}, "no room"),
        ({"ops": {"rmsnorm": print}}, "each name in ops must be one of"),
        ({"ops": {"attention": print}, "attention_backend": "loop"}, "not both"),
        ({"scheduler_cls": dict}, "subclass of minillm.engine.Scheduler"),
        ({"proposer": print}, "proposer must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_model(), **options)


def test_unknown_options_are_refused():
    with pytest.raises(TypeError, match="no option 'pooler_config'"):
        LLM(tiny_model(), pooler_config={})
    with pytest.raises(TypeError, match="Did you mean 'max_num_seqs'"):
        LLM(tiny_model(), max_num_seq=2)


def test_chat_applies_the_template(llm):
    [one] = llm.chat(HELLO, greedy(), use_tqdm=False)
    assert one.prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    two = llm.chat([HELLO, HELLO], greedy(), use_tqdm=False)
    assert [result.outputs[0].text for result in two] == [one.outputs[0].text] * 2
    assert "".join(llm.stream(HELLO, greedy())) == one.outputs[0].text
    for bad in ([], "Hello", [{"role": "user"}], ["Hello"]):
        with pytest.raises(ValueError, match="messages must be"):
            llm.chat(bad)


def test_streams_may_interleave_with_each_other_and_with_generate(llm):
    expected = [complete(llm, prompt, greedy(20)).text for prompt in "ab"]
    streams = [llm.stream(prompt, greedy(20)) for prompt in "ab"]
    texts = [next(stream) for stream in streams]
    complete(llm, "c", greedy(5))
    assert [text + "".join(rest) for text, rest in zip(texts, streams, strict=True)] == expected


def test_leaving_a_stream_aborts_it(llm):
    for _ in llm.stream("a", greedy(500)):
        assert llm.engine.has_unfinished_requests()
        break
    assert_clean(llm)


def test_generate_does_not_swallow_the_outputs_of_add_request(llm):
    llm.engine.add_request("mine", "a", greedy())
    with pytest.raises(RuntimeError, match="add_request"):
        complete(llm, "b", greedy())
    with pytest.raises(ValueError, match="request_id"):
        llm.engine.add_request("mine", "b")
    assert drain(llm)["mine"].finished


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("ahead", [False, True])
def test_a_failed_step_leaves_the_engine_clean_and_the_prefix_cache_empty(error, ahead, reference):
    failures = [error]

    def write_kv(*arguments):
        if failures:
            raise failures.pop()
        TORCH_OPS.write_kv(*arguments)

    llm = make_llm(ops={"write_kv": write_kv}, async_scheduling=ahead)
    with pytest.raises(error):
        complete(llm, ids(40), greedy())
    assert_clean(llm)
    assert_baseline(reference, generate(llm, ids(40), greedy()), greedy())


@pytest.mark.parametrize("name", OP_NAMES)
def test_a_swapped_op_is_called(name):
    families = {"gelu_and_mul": "gemma3_text", "route": "qwen3_moe", "experts": "qwen3_moe"}
    model = tiny_model(families.get(name, "qwen3"))
    calls, params = [], SamplingParams(seed=1, top_k=9, repetition_penalty=1.3, ignore_eos=True)

    def spy(*arguments, **options):
        calls.append(options)
        return getattr(TORCH_OPS, name)(*arguments, **options)

    swapped = complete(make_llm(model, ops={name: spy}), ids(9), params)
    assert (
        swapped.token_ids == complete(make_llm(model, enforce_eager=True), ids(9), params).token_ids
    )
    assert calls and not any(calls), "a user's function gets no keyword that it may not know"
    if name == "rms_norm":  # the fusions that contain it are off
        assert len(calls) == 16 * (2 * 4 + 1)


def test_swapped_classes_are_called_and_touch_no_other_engine(llm):
    calls = Counter()

    class OneAtATime(Scheduler):
        def may_admit(self, plan):
            return not self.running

    class CountingPool(BlockPool):
        def evict(self):
            calls["evict"] += 1
            return super().evict()

    own = make_llm(scheduler_cls=OneAtATime, block_pool_cls=CountingPool)
    for engine in (own, llm):
        generate(engine, [ids(3), ids(20, 1)], greedy(4))
    assert own.stats.steps == 8 and calls["evict"] == 3


def test_a_scheduler_that_never_admits_is_an_error_and_no_hang():
    class Closed(Scheduler):
        def may_admit(self, plan):
            return False

    with pytest.raises(RuntimeError, match="planned nothing"):
        complete(make_llm(scheduler_cls=Closed), "a", greedy())


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_memory_goes_back_without_the_garbage_collector(how):
    complete(make_llm(), "a", greedy())  # cuBLAS keeps workspaces of its own
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_reserved() if HAS_GPU else 0
        llm = make_llm(num_gpu_blocks_override=100_000)  # 0.8 GB
        complete(llm, "a", greedy(logprobs=1))
        llm.engine.add_request("left running", "a", greedy(logprobs=1))
        llm.engine.step()
        pool = weakref.ref(llm.engine.runner.step.caches[0].keys)
        if how == "close":
            kept = llm.engine.runner, llm.engine.runner.step.caches  # as a traceback would
            llm.close()
            assert kept[1] == []
        elif how == "with":
            with llm:
                assert pool() is not None
        else:
            del llm
        assert pool() is None
        assert not HAS_GPU or torch.cuda.memory_reserved() < before + 0.2e9
    finally:
        gc.enable()
    if how != "drop":
        with pytest.raises(RuntimeError, match="closed"):
            llm.generate("a")


def test_the_progress_bar_counts_prompts_and_tokens(llm, capsys):
    llm.generate(["a", "b"], greedy(40))
    shown = capsys.readouterr().err
    assert "2/2" in shown and "tokens/s" in shown


def test_the_engine_runs_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "from minillm import LLM\n"
        "print(len(LLM(sys.argv[1], max_num_seqs=1).generate('a')[0].outputs[0].token_ids))\n"
        "try: LLM(sys.argv[1], kernels='triton')\n"
        "except ValueError as error: print(error, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny_model()], capture_output=True, text=True
    )
    assert done.returncode == 0 and int(done.stdout) > 0, done.stderr
    assert "kernels='triton' cannot run here: Triton is not installed" in done.stderr
    assert done.stderr.count("slower: Triton is not installed") == HAS_GPU


@pytest.mark.parametrize("method", ["add", "release"])
def test_ctrl_c_while_queueing_or_cleaning_up_leaves_the_engine_usable(method, monkeypatch):
    interrupts = [KeyboardInterrupt]

    def interrupted(self, request):
        if interrupts and request.request_id == "1":
            raise interrupts.pop()
        getattr(Scheduler, method)(self, request)

    llm = make_llm(scheduler_cls=type("Interrupted", (Scheduler,), {method: interrupted}))

    def read_one_then_interrupt(outputs):
        next(outputs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("minillm.llm.results_of", read_one_then_interrupt)
        generate(llm, ["a"] * 9, greedy())
    assert not interrupts
    assert_clean(llm)
    assert len(complete(llm, "a", greedy()).token_ids) == 10


def test_a_request_added_under_a_stream_is_not_lost(llm):
    stream = llm.stream("a", greedy(50))
    next(stream)
    llm.engine.add_request("mine", "b", greedy())
    with pytest.raises(RuntimeError, match="add_request"):
        list(stream)
    assert len(drain(llm)["mine"].outputs[0].token_ids) == 10
    with pytest.raises(ValueError, match="n=1"):
        llm.stream("a", SamplingParams(n=2))


def test_template_options_reach_the_template(llm):
    options = {"add_generation_prompt": False}
    [result] = llm.chat(HELLO, greedy(), use_tqdm=False, chat_template_kwargs=options)
    assert result.prompt.endswith("<|im_end|>\n")


def says(*token_ids, model=None):
    """An engine whose sampler, which returns int64 as argmax would, gives these tokens."""
    script = cycle(token_ids)
    ops = {"sample": lambda scores, *_: scores.argmax(-1).fill_(next(script))}
    return make_llm(model, ops=ops, async_scheduling=False, seed=np.int64(1))


def test_special_tokens_and_unfinished_characters_in_the_text(llm):
    a, half = llm.get_tokenizer().encode("a")[0], llm.get_tokenizer().encode("é")[0]
    assert complete(says(a, 1, half), "a", greedy(3)).text == "a\ufffd"
    kept = complete(says(a, 1, half), "a", greedy(3, skip_special_tokens=False))
    assert kept.text == "a<|im_start|>\ufffd"


def test_the_tokenizers_eos_stops_as_well_as_the_configs():
    for eos in (2, 9):
        output = complete(says(50, eos, model=tiny_model(eos_token_id=9)), "a", SamplingParams())
        assert (output.token_ids, output.finish_reason) == ([50, eos], "stop")


def test_gemma_is_refused_in_float16():
    with pytest.raises(ValueError, match="overflow float16"):
        LLM(tiny_model("gemma3_text"), dtype=torch.float16)


def test_a_plain_call_imports_no_feature():
    program = (
        "import sys\n"
        "from minillm import LLM\n"
        "LLM(sys.argv[1], max_num_seqs=1).generate('a', use_tqdm=False)\n"
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('minillm.')})"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny_model()], capture_output=True, text=True, check=True
    )
    imported = set(done.stdout.split())
    assert "engine" in imported
    assert not imported & {"speculation", "constraints", "experts", "quantization", "parallel"}
    assert not imported & {"training", "invariance", "server", "bench", "course"}
