from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minillm import SamplingParams, course
from minillm.course.checkers import naive_attention as checkers
from minillm.ops.attention.loop import loop_attention
from tests.course.lessons import solutions

SOLVED = solutions("naive_attention")
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def assert_engine_runs_on(attend, model):
    prompts = [list(range(10, 40)), [7, 8, 9]]
    ops = {"attention": partial(loop_attention, attend=attend)}
    with course.load(1, model, ops=ops, max_num_batched_tokens=12) as llm:
        results = llm.generate(prompts, GREEDY, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        course.Reference(model).assert_tokens(prompt, result.outputs[0].token_ids)


def test_the_engine_runs_on_my_attend():
    assert_engine_runs_on(SOLVED.my_attend, course.tiny_model())


def test_the_engine_runs_on_window_mask():
    def attend(query, keys, values, spec):
        mask = SOLVED.window_mask(query.shape[1], keys.shape[1], spec.window).to(query.device)
        return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)

    assert_engine_runs_on(attend, course.tiny_model("mistral", sliding_window=8))


def top_left(query, keys, values, spec):
    return F.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)


def heads_in_turn(query, keys, values, spec):
    times = len(query) // len(keys), 1, 1
    return SOLVED.my_attend(query, keys.repeat(times), values.repeat(times), spec)


def usual_scale(query, keys, values, spec):
    return SOLVED.my_attend(query, keys, values, spec._replace(scale=query.shape[-1] ** -0.5))


def finite_penalty(query, keys, values, spec):
    new, total = query.shape[1], keys.shape[1]
    bias = torch.full((new, total), -1e4).triu(total - new + 1)
    return F.scaled_dot_product_attention(
        query, keys, values, bias, scale=spec.scale, enable_gqa=True
    )


@pytest.mark.parametrize(
    ("checker", "answer", "hint"),
    [
        (checkers.my_attend, top_left, "position prefix + i"),
        (checkers.my_attend, heads_in_turn, "repeat_interleave"),
        (checkers.my_attend, usual_scale, "spec.scale"),
        (checkers.my_attend, finite_penalty, "-inf"),
        (checkers.my_attend, lambda *_: None, "not a tensor"),
        (checkers.window_mask, lambda n, t, w: SOLVED.window_mask(n, t, w + 1), "own token"),
        (checkers.window_mask, lambda n, t, w: SOLVED.window_mask(t, t, w)[:n], "total - new + i"),
        (checkers.window_mask, lambda n, t, w: ~SOLVED.window_mask(n, t, w), "True means visible"),
        (checkers.window_mask, lambda n, t, w: SOLVED.window_mask(n, t, w).float(), "of floats"),
        (checkers.batch_to_reach, lambda i, f, shared, own: i * shared / f, "n * own_bytes"),
        (
            checkers.batch_to_reach,
            lambda i, f, shared, own: i * shared // (f - i * own),
            "round up",
        ),
        (checkers.batch_to_reach, lambda *given: SOLVED.batch_to_reach(*given) or 1, "stays below"),
    ],
)
def test_a_wrong_answer_gets_its_hint(checker, answer, hint, capsys):
    assert not course.check(checker, answer)
    assert hint in capsys.readouterr().out
