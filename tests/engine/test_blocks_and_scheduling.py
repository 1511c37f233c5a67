import pytest

from minillm import SamplingParams
from minillm.course import tiny_model
from tests.helpers import (
    assert_baseline,
    assert_clean,
    complete,
    drain,
    generate,
    greedy,
    ids,
    lines_run,
    make_llm,
)

ahead = pytest.mark.parametrize("ahead", [False, True])


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16)])
def test_a_repeated_prompt_hits_its_full_blocks_but_computes_a_token(length, cached, reference):
    in_turn, together = make_llm(), make_llm()
    for results in (
        [generate(in_turn, ids(length), greedy())[0] for _ in range(2)],
        generate(together, [ids(length)] * 2, greedy()),
    ):
        assert_baseline(reference, results, greedy())
        assert [result.num_cached_tokens for result in results] == [0, cached]
    assert in_turn.stats.prefix_hit_tokens == cached


def test_equal_blocks_after_different_prefixes_are_not_shared(reference):
    results = generate(make_llm(), [ids(16, seed) + ids(20) for seed in (1, 2)], greedy())
    assert_baseline(reference, results, greedy())
    assert results[1].num_cached_tokens == 0


@ahead
def test_the_next_turn_hits_the_last_output(ahead):
    llm = make_llm(async_scheduling=ahead)
    output = complete(llm, ids(10), greedy(23))
    assert generate(llm, ids(10) + output.token_ids + ids(3), greedy())[0].num_cached_tokens == 32


@ahead
def test_only_written_blocks_are_hits_after_an_abort(ahead, reference):
    llm = make_llm(max_num_batched_tokens=16, async_scheduling=ahead)
    llm.engine.add_request("first", ids(100), greedy())
    llm.engine.step()
    llm.engine.abort("first")
    results = generate(llm, ids(100), greedy())
    assert_baseline(reference, results, greedy())
    assert results[0].num_cached_tokens == 16


def test_eviction_forgets_hashes():
    llm = make_llm(num_gpu_blocks_override=6)
    first = complete(llm, ids(40), greedy())
    generate(llm, [ids(20, seed) for seed in range(1, 201)], greedy(1))
    [again] = generate(llm, ids(40), greedy())
    assert again.outputs[0].token_ids == first.token_ids and again.num_cached_tokens == 0
    assert len(llm.engine.pool.block_of_hash) == len(llm.engine.pool.hash_of_block) <= 6


def test_eviction_takes_the_least_recently_used():
    llm = make_llm(num_gpu_blocks_override=4)
    hits = [
        generate(llm, ids(17, s), greedy(1))[0].num_cached_tokens for s in (1, 2, 3, 1, 4, 1, 2)
    ]
    assert hits == [0, 0, 0, 16, 0, 16, 0]


@ahead
def test_preempted_requests_resume(ahead, reference):
    llm = make_llm(num_gpu_blocks_override=8, async_scheduling=ahead)
    results = generate(llm, [ids(20, seed) for seed in range(4)], greedy(60))
    assert_baseline(reference, results, greedy(60))
    assert llm.stats.preemptions > 0
    assert [result.num_cached_tokens for result in results] == [0] * 4
    assert_clean(llm)


@ahead
def test_the_newest_is_preempted_and_resumes_before_the_queue(ahead):
    llm = make_llm(num_gpu_blocks_override=5, max_num_seqs=2, async_scheduling=ahead)
    for name, prompt in (("old", ids(30)), ("new", ids(20, 1)), ("queued", ids(2))):
        llm.engine.add_request(name, prompt, greedy(25))
    events = []
    while llm.engine.has_unfinished_requests():
        plan, outputs = llm.engine.step()
        assert not (plan.preempted and plan.admitted)
        assert all(output.result.num_cached_tokens == 0 for output in outputs)
        events += [f"-{request.request_id}" for request in plan.preempted]
        events += [f"+{chunk.request.request_id}" for chunk in plan.admitted]
    assert events[:5] == ["+old", "+new", "-new", "+new", "+queued"]
    assert llm.stats.prefix_hit_tokens > 0  # it resumed on its own blocks


def test_neither_running_ahead_nor_a_draft_preempts():
    llm = make_llm(num_gpu_blocks_override=2, async_scheduling=True)
    generate(llm, [ids(16), ids(8, 1)], [greedy(5), greedy(1)])
    assert llm.stats.preemptions == 0
    llm = make_llm(num_gpu_blocks_override=2, speculative_config={"model": tiny_model()})
    generate(llm, [ids(14), ids(8, 1)], [greedy(9), greedy(3)])
    assert llm.stats.preemptions == 0 and llm.stats.draft_tokens > 0


@ahead
def test_running_ahead_reports_a_step_late(ahead):
    engine = make_llm(async_scheduling=ahead).engine
    engine.add_request("a", ids(3), greedy(2))
    steps = [engine.step() for _ in range(3)]
    assert [plan.num_tokens for plan, _ in steps] == [3, 1, 0]
    assert [len(outputs) for _, outputs in steps] == ([0, 1, 1] if ahead else [1, 1, 0])
    engine.add_request("done at once", [5], greedy(0, prompt_logprobs=0))
    engine.abort("done at once")
    assert engine.step()[1] == []


def test_prefill_chunks_and_decodes_share_a_step():
    engine = make_llm(max_num_batched_tokens=8).engine
    engine.add_request("old", ids(3), greedy())
    engine.step()
    engine.add_request("new", ids(10, 1), greedy())
    plans = [engine.step()[0] for _ in range(2)]
    assert [[(c.request.request_id, c.start, c.end) for c in plan.chunks] for plan in plans] == [
        [("old", 3, 4), ("new", 0, 7)],
        [("old", 4, 5), ("new", 7, 10)],
    ]


def test_a_small_pool_limits_the_context(caplog):
    output = complete(make_llm(num_gpu_blocks_override=2), ids(30), greedy(10))
    assert (len(output.token_ids), output.finish_reason) == (2, "length")
    assert caplog.text.count("max_model_len is 32") == 1
    with pytest.raises(ValueError, match="max_model_len=64, but the pool holds 32 tokens"):
        make_llm(num_gpu_blocks_override=2, max_model_len=64)


@ahead
def test_the_context_limit(ahead):
    llm = make_llm(max_model_len=64, async_scheduling=ahead)
    for prompt, new, expected in ((48, 16, 16), (63, 1, 1), (60, 10, 4), (60, None, 4)):
        output = complete(llm, ids(prompt), greedy(new))
        assert (len(output.token_ids), output.finish_reason) == (expected, "length")
    with pytest.raises(ValueError, match=r"64 tokens.*max_model_len=64"):
        complete(llm, ids(64), greedy(1))


@ahead
@pytest.mark.parametrize("steps", range(8))
def test_abort_at_any_moment_and_twice(steps, ahead, reference):
    llm = make_llm(max_num_batched_tokens=16, async_scheduling=ahead)
    llm.engine.add_request("a", ids(40), greedy(3))
    for _ in range(steps):
        llm.engine.step()
    llm.engine.abort("a")
    llm.engine.abort("a")
    assert_clean(llm)
    llm.engine.add_request("a", ids(20, 1), greedy(5))  # the same id, with a step still in flight
    assert_baseline(reference, [drain(llm)["a"]], greedy(5))
    assert_clean(llm)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_share_their_prompts_blocks(prefix_caching):
    llm = make_llm(enable_prefix_caching=prefix_caching)
    llm.engine.add_request("a", ids(50), SamplingParams(n=3))
    plan, _ = llm.engine.step()
    assert llm.stats.total_blocks - llm.stats.free_blocks == 3 + 3
    assert plan.num_tokens == 50 + 2 + 2
    llm.engine.add_request("b", ids(50), SamplingParams(n=2))
    assert drain(llm)["b"].num_cached_tokens == (48 if prefix_caching else 0)


def test_a_steps_work_does_not_grow_with_the_queue():
    counts = []
    for queued in (20, 20, 2000):  # the first also warms PyTorch's own caches
        llm = make_llm()
        for index in range(queued):
            llm.engine.add_request(str(index), ids(4, index), greedy(2))
        counts.append(lines_run(lambda llm=llm: [llm.engine.step() for _ in range(6)]))
    assert counts[2] == pytest.approx(counts[1], rel=0.02)
