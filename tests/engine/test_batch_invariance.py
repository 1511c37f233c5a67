"""With `batch_invariant=True`, nothing about scheduling changes a single bit of a logprob."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from minillm import LLM, SamplingParams
from minillm.course import tiny_model
from minillm.engine import Scheduler
from minillm.flags import DEFAULT_MODEL
from minillm.invariance import why_not_invariant
from minillm.model.config import read_config
from minillm.ops.norms import rms_norm
from minillm.options import Options
from minillm_kernels.card import Card
from tests.engine.test_invariant import AnyVictim, random_request
from tests.helpers import assert_clean, generate, greedy, ids, make_llm, replayed_shapes
from tests.twins import needs_triton

# Wide enough that products and attention sum over several tiles.
SHAPE = {"hidden_size": 384, "intermediate_size": 1056, "head_dim": 64, "vocab_size": 4104}
MODELS = {
    "llama": ({"family": "llama"}, {"dtype": "bfloat16"}),
    "biases": ({"family": "qwen2"}, {"dtype": "float16"}),
    "fp8 cache": ({"family": "qwen3"}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
    "window": ({"family": "gemma3_text", "sliding_window": 70}, {"dtype": "bfloat16"}),
    "experts": ({"family": "mixtral"}, {"dtype": "bfloat16"}),
}
CONTEXT = 512


def start(name, **options):
    config, own = MODELS[name]
    sizes = {"max_model_len": CONTEXT, "num_gpu_blocks_override": CONTEXT}
    return make_llm(
        tiny_model(**config | SHAPE), **{"batch_invariant": True} | own | sizes | options
    )


@cache
def one_at_a_time(name):
    return start(name, max_num_seqs=1, enforce_eager=True, enable_prefix_caching=False)


def random_engine(rng, name, proposer, **options):
    options |= {
        "num_gpu_blocks_override": rng.choice([32, 48, 512]),
        "max_num_batched_tokens": rng.choice([7, 50, 200, 4096]),
        "max_num_seqs": rng.choice([3, 8, 40]),
        "enable_prefix_caching": rng.random() < 0.7,
        "async_scheduling": rng.random() < 0.7,
        "gather_before_matmul": rng.random() < 0.8,
        "enforce_eager": rng.random() < 0.25 or None,
        "scheduler_cls": rng.choice([Scheduler, Scheduler, AnyVictim]),
    }
    rounds = {"num_speculative_tokens": rng.choice([1, 5])}
    if proposer == "ngram":
        options["speculative_config"] = rounds | {"method": "ngram", "prompt_lookup_min": 1}
    elif proposer == "draft":
        draft = tiny_model(**MODELS[name][0] | SHAPE, seed=rng.choice([0, 1]))
        options["speculative_config"] = rounds | {"model": draft}
    return start(name, **options)


def random_requests(rng):
    """Each has logprobs, and a prompt that may begin as others do."""
    requests = []
    for _ in range(24):
        prompt, params = random_request(rng)
        opening = ids(400, seed=rng.randrange(2))[: rng.choice([0, rng.randrange(400)])]
        requests.append((opening + prompt, replace(params, logprobs=3, seed=rng.getrandbits(32))))
    return requests


def run_with_arrivals(llm, requests, rng):
    arrivals = [rng.choice([0, rng.randrange(40)]) for _ in requests]
    results = {}
    step = 0
    while step <= max(arrivals) or llm.engine.has_unfinished_requests():
        for index, request in enumerate(requests):
            if arrivals[index] == step:
                llm.engine.add_request(str(index), *request)
        results |= {int(output.request_id): output.result for output in llm.engine.step()[1]}
        step += 1
    assert_clean(llm)
    return [results[index] for index in range(len(requests))]


def bits_of(result):
    """A Python float holds a float32 exactly, so == on these compares every bit."""
    return result.prompt_logprobs, result.outputs


def scored_again(llm, result, num_top):
    """What scoring gives for the positions that were generated, for each sample."""
    texts = [result.prompt_token_ids + output.token_ids for output in result.outputs]
    scored = generate(llm, texts, SamplingParams(max_tokens=0, prompt_logprobs=num_top))
    return [each.prompt_logprobs[len(result.prompt_token_ids) :] for each in scored]


@pytest.mark.gpu
@pytest.mark.parametrize("proposer", [None, "ngram", "draft"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_logprobs_have_the_same_bits_however_they_are_scheduled(seed, name, proposer):
    rng = random.Random(f"{seed} {name} {proposer}")
    requests = random_requests(rng)
    llm = random_engine(rng, name, proposer)
    for request, result in zip(requests, run_with_arrivals(llm, requests, rng), strict=True):
        [alone] = generate(one_at_a_time(name), *request)
        assert bits_of(result) == bits_of(alone)
        assert scored_again(llm, result, 3) == [output.logprobs for output in result.outputs]


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [True, False])
def test_one_run_meets_every_cause_and_only_the_option_keeps_the_bits(batch_invariant):
    rng = random.Random(0)
    requests = random_requests(rng)
    requests += [
        (ids(20, seed), greedy(200, logprobs=3)) for seed in range(5, 10)
    ]  # to fill the pool
    options = {"batch_invariant": batch_invariant}
    llm = start(
        "llama",
        **options,
        max_num_seqs=16,
        max_num_batched_tokens=100,
        num_gpu_blocks_override=40,
        speculative_config={"model": tiny_model("llama", **SHAPE), "disable_by_batch_size": 3},
    )
    replayed = replayed_shapes(llm)
    results = run_with_arrivals(llm, requests, rng)
    stats = llm.stats
    assert stats.preemptions and stats.prefix_hit_tokens and stats.accepted_tokens
    assert {shape.kind for shape in replayed} >= {"prefill", "decode"}
    solo = start("llama", **options, max_num_seqs=1, enforce_eager=True)
    alone = [bits_of(generate(solo, *request)[0]) for request in requests]
    assert (list(map(bits_of, results)) == alone) == batch_invariant


@pytest.mark.gpu
@pytest.mark.real_model
def test_the_real_model_answers_the_same_alone_in_a_batch_and_when_scored():
    llm = make_llm(
        DEFAULT_MODEL,
        dtype="bfloat16",
        batch_invariant=True,
        max_num_seqs=64,
        num_gpu_blocks_override=2048,
    )
    prompts = [f"In the year {1500 + 7 * index}, the people of the town" for index in range(64)]
    params = greedy(200, logprobs=1)
    together = generate(llm, prompts, params)
    for prompt, result in zip(prompts[::4], together[::4], strict=True):
        assert generate(llm, prompt, params)[0].outputs == result.outputs
        assert scored_again(llm, result, 1) == [result.outputs[0].logprobs]


@needs_triton
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_its_kernels_compute_the_model(family, monkeypatch):
    """The interpreter runs them too, though it promises nothing about the order of its sums."""
    monkeypatch.setattr("minillm.invariance.why_not_invariant", lambda *_: None)
    monkeypatch.setattr("minillm.invariance.why_attention_varies", lambda *_: None)
    kernels = {"kernels": "triton", "attention_backend": "triton", "batch_invariant": True}
    logprobs = []
    for options in (kernels | {"dtype": "float16"}, {}):
        llm = make_llm(tiny_model(family), **options, max_num_batched_tokens=8)
        [result] = generate(llm, ids(9), greedy(1, prompt_logprobs=0))
        logprobs.append([e.logprob for row in result.prompt_logprobs[1:] for e in row.values()])
        assert ("sum in one order" in llm.describe()) == bool(options)
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "needs a GPU"),
        ({"ops": {"rms_norm": rms_norm}}, "your own ops"),
        ({"kernels": "torch"}, "Triton's kernels"),
        ({"attention_backend": "loop"}, "attention_backend"),
        ({"batch_invariant": 1}, "True or False"),
    ],
)
def test_it_is_refused_where_it_cannot_be_honoured(options, message):
    with pytest.raises(ValueError, match=f"batch_invariant.*{message}"):
        LLM(tiny_model(), **{"batch_invariant": True} | options)


@pytest.mark.parametrize(
    ("capability", "dtype", "config", "message"),
    [
        ((9, 0), torch.bfloat16, {}, None),
        ((7, 5), torch.float16, {}, "capability 8.0"),
        ((9, 0), torch.float32, {}, "bfloat16"),
        ((9, 0), torch.float16, {"vocab_size": 321}, "vocabulary size is 321"),
        ((8, 0), torch.float16, {"intermediate_size": 100}, "intermediate size is 100"),
    ],
)
def test_what_it_asks_of_a_card_and_a_model(capability, dtype, config, message, monkeypatch):
    monkeypatch.setattr("minillm.invariance.card_of", lambda _: Card(capability, 100, 99 * 1024))
    configs = [read_config(tiny_model(**config))]
    why = why_not_invariant(Options(), torch.device("cuda"), dtype, configs)
    assert why is None if message is None else message in why


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("trial", "needed"), [("why_no_triton", "kernels"), ("why_attention_fails", "attention")]
)
def test_a_kernel_that_fails_its_trial_is_an_error_and_not_a_fallback(trial, needed, monkeypatch):
    monkeypatch.setattr(f"minillm.settings.{trial}", lambda *_, **__: "it broke")
    with pytest.raises(ValueError, match=f"batch_invariant=True needs Triton's {needed}: it broke"):
        LLM(tiny_model(), batch_invariant=True)


@pytest.mark.gpu
def test_the_trial_notices_a_decode_that_sums_in_another_order(monkeypatch):
    from minillm_kernels import attention

    usual = attention.invariant_decode_tiles
    monkeypatch.setattr(
        attention, "invariant_decode_tiles", lambda *sizes: usual(*sizes)._replace(block_n=32)
    )
    with pytest.raises(ValueError, match="sum in different orders"):
        start("llama")
