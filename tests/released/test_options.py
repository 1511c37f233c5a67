"""The options of `LLM`, with their values and defaults: docs/api.md and docs/models.md."""

import shutil

import pytest
import torch

from minillm import LLM, SamplingParams
from minillm.course import Reference, tiny_model
from minillm.ops.attention.loop import loop_attention
from tests.released.common import ONLY_NOISE, PROMPT, assert_right_tokens, complete, greedy, load
from tests.twins import needs_triton

SAME_TOKENS = [
    ("seed", None),
    ("max_num_seqs", 1),
    ("max_num_batched_tokens", 1),
    ("block_size", 1),
    ("block_size", 64),
    ("gpu_memory_utilization", 0.5),
    ("enable_prefix_caching", True),
    ("enforce_eager", True),
    ("enforce_eager", False),
    ("async_scheduling", True),
    ("async_scheduling", False),
    ("load_format", "auto"),
    ("load_format", "safetensors"),
    ("skip_tokenizer_init", False),
    ("attention_backend", "auto"),
    ("attention_backend", "batched"),
    ("attention_backend", "loop"),
    ("attention_backend", "padded"),
    ("kernels", "auto"),
    ("kernels", "torch"),
    ("gather_before_matmul", True),
    ("cache_outputs", True),
    ("cache_outputs", False),
    ("speculative_config", None),
    ("ops", None),
    ("proposer", None),
]


def seen_by_attention(**options):
    """The query and the cache of a step, which show what the engine computes and stores in."""
    seen = []

    def attention(query, key, value, cache, batch, spec):
        seen.append((query, cache))
        return loop_attention(query, key, value, cache, batch, spec)

    complete(load(ops={"attention": attention}, **options), PROMPT, greedy(1))
    return seen[-1]


def first_plan(llm, prompts):
    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, greedy())
    return llm.engine.step()[0]


@pytest.mark.parametrize(("name", "value"), SAME_TOKENS)
def test_this_value_of_an_option_gives_the_right_tokens(reference, name, value):
    assert_right_tokens(load(**{name: value}), reference, [PROMPT, [9, 10]])


@needs_triton
@pytest.mark.parametrize("name", ["kernels", "attention_backend"])
def test_triton_can_be_asked_for_by_name(reference, name):
    # On the default device, since a machine with a GPU does not turn on Triton's interpreter.
    llm = load(device="auto", dtype="float32", enforce_eager=True, **{name: "triton"})
    assert_right_tokens(llm, reference, params=greedy(1))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_this_device_is_a_gpu(device):
    query, _ = seen_by_attention(device=device, dtype="float32", kernels="torch")
    assert query.is_cuda


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("auto", torch.float32),
        ("float32", torch.float32),
        ("float", torch.float32),
        ("float16", torch.float16),
        ("half", torch.float16),
        ("bfloat16", torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
    ],
)
def test_this_spelling_of_dtype_keeps_its_meaning(spelling, dtype):
    query, cache = seen_by_attention(dtype=spelling)
    assert query.dtype == dtype
    assert cache.keys.dtype == dtype


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("auto", torch.float32), ("fp8", torch.float8_e4m3fn), ("fp8_e4m3", torch.float8_e4m3fn)],
)
def test_this_spelling_of_kv_cache_dtype_keeps_its_meaning(spelling, dtype):
    _, cache = seen_by_attention(kv_cache_dtype=spelling)
    assert cache.keys.dtype == dtype
    assert cache.values.dtype == dtype


def test_the_default_seed_is_0_and_none_differs_on_each_run():
    def tokens(**options):
        return complete(load(**options), PROMPT, SamplingParams(**ONLY_NOISE)).token_ids

    assert tokens() == tokens(seed=0)
    assert tokens() != tokens(seed=1)
    assert tokens(seed=None) != tokens(seed=None)


def test_max_model_len_bounds_the_prompt_and_the_output_together():
    assert len(complete(load(max_model_len=10), PROMPT, greedy(None)).token_ids) == 6


def test_max_model_len_shrinks_to_the_pool_unless_it_was_asked_for(caplog):
    llm = load(num_gpu_blocks_override=1)
    assert "max_model_len" in caplog.text
    assert len(complete(llm, PROMPT, greedy(None)).token_ids) == 12  # a block holds 16 by default
    with pytest.raises(ValueError):
        load(num_gpu_blocks_override=1, max_model_len=17)


def test_the_pool_never_exceeds_max_num_seqs_full_contexts():
    assert LLM(tiny_model(), device="cpu", max_num_seqs=3, max_model_len=32).stats.total_blocks == 6


def test_a_cpu_runs_64_sequences_at_once_by_default():
    prompts = [[5]] * 70
    assert len(first_plan(load(num_gpu_blocks_override=70), prompts).chunks) == 64
    assert len(first_plan(load(max_num_seqs=3), prompts).chunks) == 3


def test_a_step_on_a_cpu_has_1024_tokens_by_default():
    assert first_plan(load(num_gpu_blocks_override=70), [[5] * 1100]).num_tokens == 1024
    assert first_plan(load(max_num_batched_tokens=3), [PROMPT]).num_tokens == 3


def test_prefix_caching_can_be_turned_off():
    llm = load(enable_prefix_caching=False)
    llm.generate([list(range(3, 23))] * 2, greedy())
    assert llm.stats.prefix_hit_tokens == 0


def test_without_the_gather_every_row_reaches_the_lm_head(reference):
    llm = load(gather_before_matmul=False)
    assert_right_tokens(llm, reference, params=greedy(1))
    assert llm.stats.lm_head_rows == 4


def test_an_engine_that_runs_ahead_returns_the_outputs_of_the_step_before():
    llm = load(async_scheduling=True)
    llm.engine.add_request("a", PROMPT, greedy())
    assert llm.engine.step()[1] == []
    assert len(llm.engine.step()[1]) == 1


def test_dummy_weights_and_no_tokenizer_need_only_the_config(tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    llm = load(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    output = complete(llm, PROMPT, greedy())
    assert len(output.token_ids) == 6
    assert output.text == ""


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
def test_this_family_of_models_loads(family):
    model = tiny_model(family)
    assert_right_tokens(load(model), Reference(model), params=greedy(logprobs=0))


def test_an_unknown_option_is_a_type_error_and_a_bad_value_a_value_error():
    with pytest.raises(TypeError, match="no_such_option"):
        load(no_such_option=1)
    with pytest.raises(ValueError, match="block_size"):
        load(block_size=0)
