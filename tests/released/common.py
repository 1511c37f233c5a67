"""What the pins share. It reaches the engine only as a user can."""

import inspect
from inspect import Parameter

import pytest

from minillm import LLM, SamplingParams
from minillm.course import tiny_model

PROMPT = [5, 6, 7, 8]
TEXT = "The engine"
HELLO = [{"role": "user", "content": "Hello"}]
HELLO_AS_TEXT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
# So hot that the weights have no say, and the tokens after PROMPT follow from the seed alone.
ONLY_NOISE = {"temperature": 1e6, "max_tokens": 6, "ignore_eos": True}
NOISE_OF_SEED_1 = [78, 52, 309, 106, 26, 44]
NOISE_OF_SEED_2 = [212, 249, 27, 157, 79, 117]


def load(model=None, **options):
    """On the CPU, so that defaults and counts are the same on every machine."""
    defaults = {"device": "cpu", "num_gpu_blocks_override": 32}
    return LLM(model or tiny_model(), **defaults | options)


def greedy(max_tokens=6, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **fields)


def complete(llm, prompt, params):
    [result] = llm.generate([prompt], params, use_tqdm=False)
    return result.outputs[0]


def assert_right_tokens(llm, reference, prompts=(PROMPT,), params=None):
    """The engine gives as many tokens as asked for, and they are those of transformers."""
    params = params or greedy()
    results = llm.generate(list(prompts), params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        assert len(output.token_ids) == params.max_tokens
        reference.assert_tokens(prompt, output.token_ids, params)
        if params.logprobs is not None:  # a small error moves these, though it changes no token
            chosen = zip(output.token_ids, output.logprobs, strict=True)
            actual = [entries[token].logprob for token, entries in chosen]
            expected = logprobs_of(reference, prompt + output.token_ids)[len(prompt) - 1 :]
            assert actual == pytest.approx(expected, abs=1e-3)
    return results


def logprobs_of(reference, token_ids):
    """Of each token but the first, by transformers."""
    rows = reference.logits(token_ids).log_softmax(-1)
    return [float(rows[position, token]) for position, token in enumerate(token_ids[1:])]


def assert_still_takes(function, released):
    """Every call that suits the parameters of `released` means the same to `function`."""
    now = inspect.signature(function).parameters
    then = inspect.signature(released).parameters
    positional = [name for name in then if then[name].kind is Parameter.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    for name, parameter in then.items():
        assert now[name].kind in (parameter.kind, Parameter.POSITIONAL_OR_KEYWORD), name
        if parameter.default is not Parameter.empty:
            assert now[name].default == parameter.default, name
    for name in now.keys() - then.keys():
        collects_the_rest = now[name].kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        assert collects_the_rest or now[name].default is not Parameter.empty, f"{name} is required"
