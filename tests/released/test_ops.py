"""The operations that a user may replace: docs/extending.md."""

from functools import cache
from importlib import import_module

import pytest
import torch

from minillm import SamplingParams
from minillm.course import Reference, tiny_model
from minillm.ops import activations, norms
from minillm.speculation import Proposer
from tests.released import user_ops
from tests.released.common import PROMPT, assert_right_tokens, assert_still_takes, greedy, load

# Each operation's module in minillm.ops, and its released parameters.
DEFINITIONS = {
    "linear": ("linear", lambda x, weight, bias: ...),
    "rms_norm": ("norms", lambda x, weight, eps, *, gemma=False, out=None: ...),
    "add_rms_norm": ("norms", lambda x, residual, weight, eps, *, out=None: ...),
    "silu_and_mul": ("activations", lambda x, *, out=None: ...),
    "gelu_and_mul": ("activations", lambda x, *, out=None: ...),
    "norm_linear": ("norm_linear", lambda x, residual, norm_weight, eps, weight, bias, gate: ...),
    "rope": ("kv_cache", lambda x, rotation: ...),
    "write_kv": ("kv_cache", lambda key, value, cache, slots: ...),
    "rope_and_cache": (
        "kv_cache",
        lambda query, key, value, rotation, cache, slots, norm_weights, eps: ...,
    ),
    "bincount": ("penalties", lambda rows, tokens, prompt_lens, lengths, prompt_mask, counts: ...),
    "apply_penalties": (
        "penalties",
        lambda scores, rows, positions, penalties, prompt_mask, counts, tokens, lengths: ...,
    ),
    "find_cutoffs": ("sampling", lambda scores, rows, temperatures, filters: ...),
    "sample": ("sampling", lambda scores, cutoffs, rows, positions, temperatures, seeds: ...),
    "read_tokens": ("tokens", lambda tokens, block_tables, rows, positions, block_size: ...),
    "commit": ("tokens", lambda sampled, logit_starts, seq_rows, tokens, lengths, counts: ...),
}
NAMES = [*DEFINITIONS, "attention"]  # attention's definition is in test_attention.py
WITH_A_NORM = {"rms_norm", "add_rms_norm", "norm_linear", "rope_and_cache"}

# Between them these have biases, both gates, norms of heads and a window. They are wide enough
# for the engine to pack their matrices, which a user's function must never see.
CONFIGS = {
    "qwen2": {"intermediate_size": 1024},
    "gemma3_text": {"intermediate_size": 1024, "sliding_window": 8, "tie_word_embeddings": False},
}
UNUSED = [("qwen2", "gelu_and_mul"), ("gemma3_text", "silu_and_mul")]
CASES = [(family, name) for family in CONFIGS for name in NAMES if (family, name) not in UNUSED]

# Token 31 is the sign bit of a word of the prompt's mask.
PROMPTS = [list(range(20, 39)), [31, 6, 7]]
EVERY_FEATURE = SamplingParams(
    temperature=0.8,
    seed=3,
    min_p=0.05,
    top_k=20,
    top_p=0.8,
    repetition_penalty=0.5,
    frequency_penalty=0.7,
    presence_penalty=-0.4,
    max_tokens=8,
    ignore_eos=True,
    logprobs=0,
)


@cache
def reference_of(family):
    return Reference(tiny_model(family, **CONFIGS[family]))


def definition_of(name):
    module, _ = DEFINITIONS[name]
    return getattr(import_module(f"minillm.ops.{module}"), name)


def run_with(family, ops, **options):
    """With a prompt in chunks, a step that mixes it with another, and several blocks to each."""
    reference = reference_of(family)
    llm = load(reference.name, ops=ops, block_size=4, max_num_batched_tokens=12, **options)
    return llm, assert_right_tokens(llm, reference, PROMPTS, EVERY_FEATURE)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_is_in_its_module_with_the_released_parameters(name):
    _, released = DEFINITIONS[name]
    assert_still_takes(definition_of(name), released)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_users_function_gets_exactly_the_released_arguments(family, name):
    function = getattr(user_ops, name)
    keywords = {"gemma": True} if family == "gemma3_text" and name in WITH_A_NORM else {}
    calls = []

    def watched(*args, **kwargs):
        calls.append(kwargs)
        return function(*args, **kwargs)

    run_with(family, {name: watched})
    assert calls
    assert all(call == keywords for call in calls)


@pytest.mark.parametrize(("family", "name"), [case for case in CASES if case[1] in DEFINITIONS])
def test_a_users_function_may_hand_its_arguments_to_the_definition(family, name):
    run_with(family, {name: lambda *args, **kwargs: definition_of(name)(*args, **kwargs)})


def test_every_plain_operation_may_be_replaced_at_once():
    fusions = {"add_rms_norm", "norm_linear", "rope_and_cache"}
    run_with("gemma3_text", {name: getattr(user_ops, name) for name in set(NAMES) - fusions})


@pytest.mark.parametrize(
    "name", ["read_tokens", "attention", "apply_penalties", "sample", "commit"]
)
def test_a_users_function_sees_drafts_as_it_did(name):
    _, results = run_with("qwen2", {})
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]

    class RightThenWrong(Proposer):
        def propose(self, token_ids, limit):
            text = next(text for text in texts if text[0] == token_ids[0])
            return [*text[len(token_ids) :][:2], 0][:limit]

    llm, _ = run_with("qwen2", {name: getattr(user_ops, name)}, proposer=RightThenWrong())
    assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens


@pytest.mark.parametrize(
    ("name", "calls_in_a_step"),
    [("rms_norm", 5), ("linear", 9), ("silu_and_mul", 2), ("rope", 4), ("write_kv", 2)],
)
def test_replacing_an_operation_turns_off_the_fusions_that_hold_it(name, calls_in_a_step):
    calls = []

    def counted(*args):
        calls.append(name)
        return getattr(user_ops, name)(*args)

    load(ops={name: counted}).generate([PROMPT], greedy(1))
    assert len(calls) == calls_in_a_step  # for two layers and the LM head


def test_a_replacement_belongs_to_one_engine_and_its_error_leaves_that_engine_usable(reference):
    faults = [ZeroDivisionError()]

    def fails_once(x, weight, eps):
        if faults:
            raise faults.pop()
        return user_ops.rms_norm(x, weight, eps)

    llm = load(ops={"rms_norm": fails_once})
    assert_right_tokens(load(), reference)
    with pytest.raises(ZeroDivisionError):
        llm.generate([PROMPT], greedy())
    assert_right_tokens(llm, reference)


def test_the_definitions_of_norms_and_gates_write_into_out():
    x = torch.randn(3, 8)
    weight = torch.randn(8)
    out = torch.empty(3, 8)
    norms.rms_norm(x, weight, 1e-5, gemma=True, out=out)
    torch.testing.assert_close(out, user_ops.rms_norm(x, weight, 1e-5, gemma=True))

    pair = torch.empty(3, 8), torch.empty(3, 8)
    norms.add_rms_norm(x, x, weight, 1e-5, out=pair)
    torch.testing.assert_close(pair, user_ops.add_rms_norm(x, x, weight, 1e-5))

    half = torch.empty(3, 4)
    activations.silu_and_mul(x, out=half)
    torch.testing.assert_close(half, user_ops.silu_and_mul(x))
    activations.gelu_and_mul(x, out=half)
    torch.testing.assert_close(half, user_ops.gelu_and_mul(x))
