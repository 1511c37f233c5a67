"""`speculative_config` and proposers: docs/speculation.md and docs/extending.md."""

import pytest
import torch

from minillm.course import tiny_model
from minillm.engine import Plan
from minillm.speculation import PromptLookup, Proposer, rejection_sample
from tests.released.common import (
    PROMPT,
    assert_right_tokens,
    assert_still_takes,
    complete,
    greedy,
    load,
)


class Repeat(Proposer):
    """Like many a user's, its `__init__` does not call that of the base class."""

    def __init__(self):
        self.calls = []

    def propose(self, token_ids, limit):
        self.calls.append((token_ids.copy(), limit))
        return token_ids[-1:] * limit


def test_a_draft_model_guesses_as_many_tokens_as_asked(reference):
    # The model is its own draft, so every guess is right.
    llm = load(speculative_config={"model": str(tiny_model()), "num_speculative_tokens": 3})
    assert_right_tokens(llm, reference, params=greedy(9))
    assert llm.stats.steps == 3
    assert llm.stats.draft_tokens == 6
    assert llm.stats.accepted_tokens == 6


@pytest.mark.parametrize(
    ("keys", "finds_a_guess"),
    [({}, False), ({"prompt_lookup_min": 1, "prompt_lookup_max": 3}, True)],
)
def test_ngram_looks_up_endings_of_two_tokens_or_more_by_default(reference, keys, finds_a_guess):
    # Whatever token comes next has been seen, and a pair with it only if it continues the count.
    prompt = list(range(320))
    llm = load(speculative_config={"method": "ngram"} | keys)
    assert_right_tokens(llm, reference, [prompt], greedy(3))
    assert (llm.stats.draft_tokens > 0) == finds_a_guess


@pytest.mark.parametrize(("config", "limit"), [(None, 4), ({"num_speculative_tokens": 3}, 3)])
def test_a_proposer_gets_the_tokens_so_far_and_a_limit(reference, config, limit):
    proposer = Repeat()
    llm = load(proposer=proposer, speculative_config=config)
    [result] = assert_right_tokens(llm, reference, params=greedy(10))
    assert proposer.calls[0] == (PROMPT + result.outputs[0].token_ids[:1], limit)
    assert llm.stats.draft_tokens > llm.stats.accepted_tokens


@pytest.mark.parametrize(("config", "most"), [({}, 8), ({"disable_by_batch_size": 2}, 2)])
def test_nothing_is_drafted_above_disable_by_batch_size(config, most):
    llm = load(proposer=Repeat(), speculative_config=config)
    llm.generate([PROMPT] * (most + 1), greedy())
    assert llm.stats.draft_tokens == 0
    llm.generate([PROMPT] * most, greedy())
    assert llm.stats.draft_tokens > 0


def test_a_proposer_may_guess_nothing_and_hears_of_each_step_and_of_the_end():
    events = []

    class Listener(Proposer):
        def propose(self, token_ids, limit):
            return []

        def before_step(self, plan):
            assert isinstance(plan, Plan)
            events.append(plan.num_tokens)

        def close(self):
            events.append("closed")

    with load(proposer=Listener()) as llm:
        complete(llm, PROMPT, greedy(3))
    assert events == [4, 1, 1, "closed"]


def test_prompt_lookup_guesses_what_followed_the_latest_copy_of_the_longest_ending():
    assert_still_takes(PromptLookup, lambda longest=4, shortest=2: ...)
    assert_still_takes(PromptLookup().propose, lambda token_ids, limit: ...)
    assert isinstance(PromptLookup(), Proposer)
    token_ids = [1, 2, 3, 4, 5, 2, 3, 6, 7, 1, 2, 3]
    assert PromptLookup().propose(token_ids, 2) == [4, 5]
    assert PromptLookup(longest=2).propose(token_ids, 2) == [6, 7]
    assert PromptLookup(shortest=4).propose(token_ids, 2) == []


def test_rejection_sample_keeps_drafts_up_to_the_first_miss_and_adds_one_token():
    assert_still_takes(
        rejection_sample, lambda drafts, draft_probs, target_probs, generator=None: ...
    )
    certain_of = torch.eye(4)
    assert rejection_sample([0, 1], certain_of[[0, 1]], certain_of[[0, 1, 3]]) == [0, 1, 3]
    assert rejection_sample([0, 1], certain_of[[0, 1]], certain_of[[0, 2, 3]]) == [0, 2]
