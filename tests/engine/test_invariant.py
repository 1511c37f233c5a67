"""Whatever the engine's sizes, and whenever requests come and go, their tokens are the same."""

import random

import pytest

from minillm import SamplingParams
from minillm.course import HAS_GPU, tiny_model
from minillm.speculation import Proposer
from tests.helpers import assert_baseline, assert_clean, assert_logprobs, ids, make_llm


class OftenRight(Proposer):
    """The reference's own greedy tokens with errors mixed in, so that rounds end at any depth."""

    def __init__(self, reference, rng):
        self.reference, self.rng = reference, rng

    def propose(self, token_ids, limit):
        guess = []
        for _ in range(self.rng.randint(0, limit)):
            best = int(self.reference.logits(token_ids + guess)[-1].argmax())
            guess.append(best if self.rng.random() < 0.8 else 7)
        return guess


def random_engine(rng, proposer, reference):
    block_size = rng.choice([1, 4, 16] if HAS_GPU else [1, 2, 4, 16, 32])  # each is a compilation
    options = {
        "block_size": block_size,
        "num_gpu_blocks_override": rng.choice([64, 96, 512]) // block_size,
        "max_model_len": 64,
        "max_num_batched_tokens": rng.choice([1, 2, 3, 7, 16, 256]),
        "max_num_seqs": rng.choice([1, 3, 8]),
        "enable_prefix_caching": rng.random() < 0.7,
        "async_scheduling": rng.random() < 0.6,
        "gather_before_matmul": rng.random() < 0.8,
        "cache_outputs": rng.random() < 0.8,
        "attention_backend": rng.choice(["auto", "auto", "auto", "loop", "padded"]),
    }
    rounds = {"num_speculative_tokens": rng.choice([1, 2, 5])}
    rounds["disable_by_batch_size"] = rng.choice([1, 2, 8])
    if proposer == "ngram":
        options["speculative_config"] = rounds | {"method": "ngram", "prompt_lookup_min": 1}
    elif proposer == "draft":
        options["speculative_config"] = rounds | {"model": tiny_model(seed=rng.choice([0, 0, 1]))}
    elif proposer == "own":
        options |= {"speculative_config": rounds, "proposer": OftenRight(reference, rng)}
    return make_llm(**options)


def random_request(rng):
    prompt = ids(32, seed=rng.randrange(2))[: rng.randint(0, 32)]  # shared with other requests
    prompt += ids(rng.randint(0 if prompt else 1, 8), seed=rng.random())
    options = {"temperature": 0, "max_tokens": rng.randint(1, 24)}
    for share, more in (
        (0.4, {"temperature": 0.8, "seed": rng.getrandbits(64), "n": rng.choice([1, 1, 3])}),
        (0.3, {"top_k": rng.choice([0, 5]), "top_p": 0.9, "min_p": rng.choice([0, 0.1])}),
        (0.3, {"repetition_penalty": 0.6, "frequency_penalty": -0.5, "presence_penalty": 0.3}),
        (0.3, {"stop_token_ids": list(range(10, 40))}),
        (0.3, {"logprobs": rng.randint(0, 3)}),
        (0.3, {"prompt_logprobs": rng.randint(0, 3)}),
        (0.1, {"prompt_logprobs": 1, "max_tokens": 0, "n": 1}),
    ):
        options |= more if rng.random() < share else {}
    return prompt, SamplingParams(**options)


@pytest.mark.parametrize("proposer", [None, "ngram", "draft", "own"])
@pytest.mark.parametrize("seed", range(25))
def test_tokens_do_not_depend_on_scheduling(seed, proposer, reference):
    rng = random.Random(f"{seed} {proposer}")
    llm = random_engine(rng, proposer, reference)
    engine, limits = llm.engine, llm.engine.limits
    requests = {str(index): random_request(rng) for index in range(10)}
    arrivals = {name: rng.choice([0, rng.randrange(40)]) for name in requests}
    aborts = {name: arrivals[name] + rng.randrange(20) for name in rng.sample(list(requests), 2)}
    results, streamed = {}, {}

    for step in range(5000):
        for name, request in requests.items():
            if arrivals[name] == step:
                engine.add_request(name, *request)
            if aborts.get(name) == step:
                engine.abort(name)
        plan, outputs = engine.step()
        assert sum(chunk.num_tokens for chunk in plan.chunks) <= limits.max_num_batched_tokens
        held = [block for request in engine.scheduler.running for block in request.blocks]
        assert engine.pool.ref_counts == [held.count(block) for block in range(limits.num_blocks)]
        for output in outputs:
            assert step < aborts.get(output.request_id, step + 1)
            results[output.request_id] = output.result
            streamed.setdefault((output.request_id, output.index), []).append(output)
        if step > 60 and not engine.has_unfinished_requests():
            break

    assert_clean(llm)
    for name in requests.keys() - aborts.keys():
        (prompt, params), result = requests[name], results[name]
        assert result.finished
        assert_baseline(reference, [result], params)
        if params.prompt_logprobs is not None:
            assert_logprobs(
                reference, prompt, 1, result.prompt_logprobs[1:], params.prompt_logprobs
            )
        for output in result.outputs:
            pieces = streamed[name, output.index]
            assert "".join(piece.text for piece in pieces) == output.text
            assert [token for piece in pieces for token in piece.token_ids] == output.token_ids
            assert not {2, *(params.stop_token_ids or ())} & set(output.token_ids[:-1])
            if params.logprobs is not None:
                tokens = prompt + output.token_ids
                assert_logprobs(reference, tokens, len(prompt), output.logprobs, params.logprobs)


def test_the_check_refuses_a_wrong_token(reference):
    best, second = reference.logits(ids(5))[-1].topk(2).indices.tolist()
    reference.assert_tokens(ids(5), [best])
    with pytest.raises(AssertionError, match=f"token 0 is {second}"):
        reference.assert_tokens(ids(5), [second])
