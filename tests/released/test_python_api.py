"""`LLM`, its results, and stepping its engine: docs/api.md."""

import pytest

from minillm import LLM, CompletionOutput, RequestOutput, SamplingParams
from minillm.course import tiny_model
from minillm.engine import Plan
from tests.released.common import (
    HELLO,
    HELLO_AS_TEXT,
    PROMPT,
    TEXT,
    assert_right_tokens,
    assert_still_takes,
    complete,
    greedy,
    load,
)


def test_the_methods_of_llm_take_the_released_arguments(llm):
    assert_still_takes(LLM, lambda model: ...)
    assert_still_takes(llm.generate, lambda prompts, sampling_params=None, use_tqdm=True: ...)
    assert_still_takes(
        llm.chat,
        lambda messages, sampling_params=None, use_tqdm=True, *, chat_template_kwargs=None: ...,
    )
    assert_still_takes(llm.stream, lambda prompt, sampling_params=None: ...)


def test_a_model_is_a_path_or_a_string(reference):
    assert_right_tokens(load(tiny_model()), reference)
    assert_right_tokens(load(str(tiny_model())), reference)


def test_a_prompt_has_four_forms_and_may_come_alone_or_in_a_list(llm, reference):
    token_ids = llm.get_tokenizer().encode(TEXT)
    forms = [TEXT, token_ids, {"prompt": TEXT}, {"prompt_token_ids": token_ids}]
    alone = [llm.generate(form, greedy())[0] for form in forms]
    together = llm.generate(forms, greedy())
    for results in (alone, together):
        assert [result.prompt for result in results] == [TEXT, None, TEXT, None]
        for result in results:
            assert result.prompt_token_ids == token_ids
            reference.assert_tokens(token_ids, result.outputs[0].token_ids)


def test_results_come_in_input_order_with_parameters_for_each_prompt(llm):
    results = llm.generate([[5], [6], [7]], [greedy(3), greedy(1), greedy(2)])
    assert isinstance(results, list)
    assert [result.prompt_token_ids for result in results] == [[5], [6], [7]]
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 1, 2]


def test_omitted_sampling_parameters_are_the_default_ones():
    assert complete(load(), PROMPT, None) == complete(load(), PROMPT, SamplingParams())


def test_a_result_has_the_released_fields(llm):
    [result] = llm.generate([PROMPT], greedy())
    assert isinstance(result, RequestOutput)
    assert isinstance(result.request_id, str)
    assert result.prompt is None
    assert result.prompt_token_ids == [5, 6, 7, 8]
    assert result.prompt_logprobs is None
    assert result.num_cached_tokens == 0
    assert result.finished is True
    [output] = result.outputs
    assert isinstance(output, CompletionOutput)
    assert output.index == 0
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    assert isinstance(output.token_ids, list)
    assert output.logprobs is None
    assert output.finish_reason == "length"
    assert output.stop_reason is None


def test_chat_takes_one_conversation_or_several(llm, reference):
    results = llm.chat(HELLO, greedy()) + llm.chat([HELLO, HELLO], greedy())
    assert [result.prompt for result in results] == [HELLO_AS_TEXT] * 3
    for result in results:
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)


def test_chat_template_kwargs_reach_the_template_of_the_tokenizer(llm):
    llm.get_tokenizer().chat_template = "{{ opening }} {{ messages[0].content }}"
    [result] = llm.chat(HELLO, greedy(), chat_template_kwargs={"opening": "Well"})
    assert result.prompt == "Well Hello"


def test_a_stream_joins_to_the_text_of_a_prompt_or_a_conversation(llm):
    assert "".join(llm.stream(TEXT, greedy())) == complete(llm, TEXT, greedy()).text
    assert "".join(llm.stream(HELLO, greedy())) == complete(llm, HELLO_AS_TEXT, greedy()).text


def test_several_streams_may_be_open_at_once(llm):
    first = llm.stream(TEXT, greedy())
    second = llm.stream(PROMPT, greedy())
    opening = next(first)
    assert "".join(second) == complete(llm, PROMPT, greedy()).text
    assert opening + "".join(first) == complete(llm, TEXT, greedy()).text


def test_leaving_a_stream_aborts_its_request(llm):
    for _ in llm.stream(TEXT, greedy(100)):
        assert llm.engine.has_unfinished_requests()
        break
    assert not llm.engine.has_unfinished_requests()
    assert llm.stats.free_blocks == 32


def test_stats_has_the_released_counts(llm):
    prompt = list(range(3, 23))
    llm.generate([prompt], greedy(3))
    [again] = llm.generate([prompt], greedy(3))
    assert again.num_cached_tokens == 16
    assert llm.stats.steps == 6
    assert llm.stats.preemptions == 0
    assert llm.stats.prefix_hit_tokens == 16
    assert llm.stats.lm_head_rows == 6
    assert llm.stats.draft_tokens == 0
    assert llm.stats.accepted_tokens == 0
    assert llm.stats.free_blocks == 32
    assert llm.stats.total_blocks == 32


def test_close_and_the_end_of_a_with_block_both_end_an_engine():
    closed = load()
    closed.close()
    with load() as left:
        complete(left, PROMPT, greedy())
    for llm in (closed, left):
        with pytest.raises(RuntimeError):
            llm.generate([PROMPT])


def test_a_request_that_could_never_run_is_refused_before_any_starts(llm, reference):
    with pytest.raises(ValueError):
        llm.generate([PROMPT, [5] * 600], greedy())
    assert llm.stats.steps == 0
    assert_right_tokens(llm, reference)


def test_the_methods_of_the_engine_take_the_released_arguments(llm):
    assert_still_takes(llm.engine.add_request, lambda request_id, prompt, params=None: ...)
    assert_still_takes(llm.engine.abort, lambda request_id: ...)


def test_a_step_returns_its_plan_and_what_it_added(llm):
    llm.engine.add_request("a", PROMPT, greedy(2, logprobs=0))
    plan, [first] = llm.engine.step()
    assert isinstance(plan, Plan)
    assert [(c.request.request_id, c.start, c.end) for c in plan.chunks] == [("a", 0, 4)]
    assert plan.admitted == plan.chunks
    assert plan.preempted == []
    assert plan.num_tokens == 4
    assert first.request_id == "a"
    assert first.index == 0
    assert first.finish_reason is None
    assert list(first.logprobs[0]) == first.token_ids
    assert not first.result.finished

    plan, [second] = llm.engine.step()
    assert [(chunk.start, chunk.end) for chunk in plan.chunks] == [(4, 5)]
    assert plan.admitted == []
    assert second.finish_reason == "length"
    assert isinstance(second.result, RequestOutput)
    assert second.result.outputs[0].token_ids == first.token_ids + second.token_ids
    assert second.result.outputs[0].text == first.text + second.text
    assert not llm.engine.has_unfinished_requests()


def test_a_plan_names_the_newest_request_as_preempted():
    llm = load(block_size=4, num_gpu_blocks_override=2)
    llm.engine.add_request("old", [5, 6, 7, 8], greedy(3))
    llm.engine.add_request("new", [9, 10, 11, 12], greedy(3))
    llm.engine.step()
    plan, _ = llm.engine.step()
    assert [request.request_id for request in plan.preempted] == ["new"]
    assert llm.stats.preemptions == 1


def test_abort_drops_one_request(llm):
    llm.engine.add_request("a", PROMPT, greedy())
    llm.engine.add_request("b", TEXT, greedy())
    llm.engine.step()
    llm.engine.abort("a")
    _, outputs = llm.engine.step()
    assert [output.request_id for output in outputs] == ["b"]


def test_reset_drops_every_request_and_empties_the_prefix_cache(llm):
    prompt = list(range(3, 23))
    llm.engine.add_request("a", prompt, greedy())
    llm.engine.step()
    with pytest.raises(RuntimeError, match="finish or abort the requests"):
        llm.generate([prompt], greedy())
    llm.engine.reset()
    [result] = llm.generate([prompt], greedy())
    assert result.num_cached_tokens == 0
