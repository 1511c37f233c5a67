import pytest
import torch

from minillm import SamplingParams, course
from minillm.course.checkers import triton_rmsnorm as checkers
from tests.course.lessons import solutions
from tests.twins import needs_triton

SOLVED = solutions("triton_rmsnorm")


@pytest.mark.parametrize(
    "family, op, name",
    [
        ("llama", "add_rms_norm", "add_norm"),
        ("gemma3_text", "add_rms_norm", "add_norm"),
        pytest.param("llama", "rms_norm", "tiled_norm", marks=needs_triton),
    ],
)
def test_solution_runs_in_the_engine(family, op, name):
    model, params = course.tiny_model(family), SamplingParams(temperature=0, max_tokens=4)
    with course.load(7, model, ops={op: getattr(SOLVED, name)}) as llm:
        [result] = llm.generate([5, 6, 7], params, use_tqdm=False)
    course.Reference(model).assert_tokens([5, 6, 7], result.outputs[0].token_ids)


def rounds_only_once(x, residual, weight, eps, **form):
    results = SOLVED.add_norm(x.float(), residual.float(), weight.float(), eps, **form)
    return tuple(result.to(x.dtype) for result in results)


def adds_in_place(x, residual, weight, eps, **form):
    results = SOLVED.add_norm(x, residual, weight, eps, **form)
    x.float().add_(residual)
    return results


def scales_x(x, residual, weight, eps, **form):
    return SOLVED.add_norm(residual, x, weight, eps, **form)


def divides_by_the_block(x, weight, eps):
    block = 1 << (x.shape[1] - 1).bit_length()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / block + eps) * weight


def norms_each_tile(x, weight, eps):
    tiles = [t * torch.rsqrt(t.square().mean(-1, keepdim=True) + eps) for t in x.split(4096, 1)]
    return torch.cat(tiles, 1) * weight


@pytest.mark.parametrize(
    "checker, wrong, hint",
    [
        (checkers.add_norm, rounds_only_once, "look at the casts"),
        (checkers.add_norm, adds_in_place, "does not copy"),
        (checkers.add_norm, scales_x, "not x"),
        (checkers.tiled_norm, divides_by_the_block, "divide by the width"),
        (checkers.tiled_norm, norms_each_tile, "all tiles"),
    ],
)
def test_wrong_answer(checker, wrong, hint):
    with pytest.raises(course.Mistake) as mistake:
        checker(wrong)
    assert hint in mistake.value.hint
