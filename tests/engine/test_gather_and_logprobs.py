import pytest
import torch.nn.functional as F

from minillm import LLM, SamplingParams
from minillm.engine import Scheduler
from minillm.flags import DEFAULT_MODEL
from minillm.runner.logprobs import POSITIONS_AT_ONCE
from tests.helpers import (
    PARIS_IDS,
    assert_clean,
    assert_logprobs,
    drain,
    generate,
    greedy,
    ids,
    make_llm,
)

SCORE = [*PARIS_IDS, 7042]
SCORE_LOGPROBS = [-10.7231, -1.0515, -1.9759, -1.2674, -0.7565]


@pytest.mark.parametrize(
    ("chunk", "num_tokens", "unscored", "scored", "sampled"),
    [
        ((0, 6), 6, range(0), [], [5]),
        ((0, 4), 6, range(0), [], []),
        ((0, 4), 6, range(5), [0, 1, 2, 3], []),
        ((4, 6), 6, range(4, 5), [4], [5]),
        ((0, 8), 8, range(3, 5), [3, 4], [7]),  # resumed, with part of the prompt scored
        ((5, 9), 6, range(0), [], [5, 6, 7, 8]),  # three drafts
        ((5, 6), 6, range(0), [], [5]),  # drafts, but room for one token
    ],
)
def test_pick_rows(chunk, num_tokens, unscored, scored, sampled):
    assert [list(rows) for rows in Scheduler.pick_rows(*chunk, num_tokens, unscored)] == [
        scored,
        sampled,
    ]


@pytest.mark.real_model
@pytest.mark.parametrize("budget", [1, 2, 5, 6])
def test_known_prompt_logprobs_across_chunks_and_cached_prefixes(budget):
    llm = make_llm(DEFAULT_MODEL, max_num_batched_tokens=budget, block_size=1, enforce_eager=True)
    for max_tokens in (1, 0):
        [result] = generate(llm, SCORE, greedy(max_tokens, prompt_logprobs=0))
        first, *rest = result.prompt_logprobs
        values = [entries[token].logprob for entries, token in zip(rest, SCORE[1:], strict=True)]
        assert first is None and values == pytest.approx(SCORE_LOGPROBS, abs=1e-3)
        assert rest[-1][7042].decoded_token == " Paris"


def test_real_logprobs_are_of_the_raw_logits(real, real_reference):
    params = SamplingParams(seed=1, temperature=2, top_k=5, repetition_penalty=2, logprobs=3)
    [result] = generate(real, PARIS_IDS, params)
    tokens = PARIS_IDS + result.outputs[0].token_ids
    assert_logprobs(real_reference, tokens, 5, result.outputs[0].logprobs, 3)


@pytest.mark.parametrize("ahead", [False, True])
def test_scoring_survives_a_preemption_in_mid_prompt(ahead, reference):
    sizes = {"block_size": 4, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 4}
    llm = make_llm(**sizes, async_scheduling=ahead)
    llm.engine.add_request("older", ids(3), greedy(20))
    llm.engine.add_request("scored", ids(40, 1), greedy(2, prompt_logprobs=2))
    while not (preempted := llm.engine.step()[0].preempted):
        assert llm.engine.has_unfinished_requests()
    assert 0 < preempted[0].unscored.start < 39
    assert_logprobs(reference, ids(40, 1), 1, drain(llm)["scored"].prompt_logprobs[1:], 2)


@pytest.mark.parametrize("length", [1, 2, 64])
def test_max_tokens_0_scores_without_generating(length, reference):
    llm = make_llm(max_model_len=64)
    [result] = generate(llm, ids(length), greedy(0, prompt_logprobs=1, logprobs=1))
    output = result.outputs[0]
    assert (output.token_ids, output.text, output.finish_reason) == ([], "", "length")
    assert_logprobs(reference, ids(length), 1, result.prompt_logprobs[1:], 1)
    assert llm.stats.lm_head_rows == length - 1
    assert_clean(llm)


def spying_llm(**options):
    """An engine, and the number of rows in each of its products with the LM head."""
    head_rows = []

    def linear(x, weight, bias):
        head_rows.extend([len(x)] * (len(weight) == 320))
        return F.linear(x, weight, bias)

    return make_llm(ops={"linear": linear}, **options), head_rows


def test_mid_prompt_chunks_send_no_row_to_the_head():
    llm, head_rows = spying_llm(max_num_batched_tokens=8)
    generate(llm, ids(30), greedy(2))
    assert head_rows == [1, 1] and llm.stats.steps == 5


def test_without_the_gather_every_row_goes_and_the_results_are_the_same(reference):
    prompts = [ids(10), ids(7, 1)]
    params = [
        SamplingParams(n=3, seed=1, max_tokens=4, ignore_eos=True),
        greedy(4, prompt_logprobs=1),
    ]
    results = []
    for gather, rows in ((True, 3 * 4 + 4 + 6), (False, 3 * 13 + 10)):
        llm, head_rows = spying_llm(gather_before_matmul=gather)
        results.append(generate(llm, prompts, params))
        assert llm.stats.lm_head_rows == sum(head_rows) == rows
        assert_logprobs(reference, prompts[1], 1, results[-1][1].prompt_logprobs[1:], 1)
    reference.assert_same(*results, params)


def test_a_long_prompt_is_scored_in_slices(reference):
    llm, head_rows = spying_llm()
    [result] = generate(llm, ids(1000), greedy(0, prompt_logprobs=1))
    assert sum(head_rows) == 999 and max(head_rows) == POSITIONS_AT_ONCE
    assert_logprobs(reference, ids(1000), 1, result.prompt_logprobs[1:], 1)


@pytest.mark.gpu
def test_scoring_4000_tokens_of_a_large_vocabulary_takes_little_memory():
    import torch

    from minillm.course import tiny_model

    llm = LLM(tiny_model(vocab_size=150_000), dtype="float32", max_num_seqs=1, enforce_eager=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    generate(llm, ids(4000), greedy(0, prompt_logprobs=1))
    assert torch.cuda.max_memory_allocated() - before < 0.4e9  # all the logits are 2.4 GB
