import itertools

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.twins import DTYPES, IMPLEMENTATIONS, assert_close, op, randn

pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
EPS = 1e-3  # large enough that leaving it out fails
LAYOUTS = {
    "rows": lambda dtype: randn(5, 72, dtype=dtype),
    "rank 1": lambda dtype: randn(33, dtype=dtype),
    "rank 4": lambda dtype: randn(2, 3, 2, 8, dtype=dtype),
    "wide": lambda dtype: randn(2, 5000, dtype=dtype),
    "strided rows": lambda dtype: randn(5, 100, dtype=dtype)[:, 3:43],
    "heads of a fused qkv": lambda dtype: randn(3, 8, 16, dtype=dtype)[:, 4:6],
    "transposed": lambda dtype: randn(24, 5, dtype=dtype).t(),
    "no rows": lambda dtype: randn(0, 16, dtype=dtype),
}


def exact_norm(x, weight, gemma, var_hidden_size):
    x, weight = x.double(), weight.double()
    variance = x[..., :var_hidden_size].square().mean(-1, keepdim=True)
    return x / (variance + EPS).sqrt() * (weight + gemma)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_combination_matches_float64(implementation, layout, dtype):
    x, residual = LAYOUTS[layout](dtype), LAYOUTS[layout](dtype)
    weight, before = randn(x.shape[-1], dtype=dtype), (x.clone(), residual.clone())
    # On a GPU each combination is a compilation, so the odd layouts get the plainest and fullest.
    forms = [(False, None), (True, 5)] + [(True, None), (False, 5)] * (layout == "rows")
    for (gemma, size), alpha in itertools.product(forms, (1.0, 0.3)):
        form = {"gemma": gemma, "var_hidden_size": size}
        normed = op(implementation, "rms_norm")(x, weight, EPS, **form)
        assert normed.dtype == dtype
        assert_close(normed, exact_norm(x, weight, gemma, size))
        add_norm = op(implementation, "add_rms_norm")
        normed, total = add_norm(x, residual, weight, EPS, residual_alpha=alpha, **form)
        assert normed.dtype == total.dtype == dtype
        assert_close(total, x.double() + alpha * residual.double())
        assert_close(normed, exact_norm(total, weight, gemma, size))
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("gemma", [False, True])
def test_rounds_where_transformers_does(implementation, gemma, dtype):
    """Rounding in another place changes about a quarter of the outputs by one step."""
    x, residual = randn(8, 256, dtype=dtype), randn(8, 256, dtype=dtype)
    module = (Gemma3RMSNorm if gemma else LlamaRMSNorm)(256, eps=EPS)
    module.weight.data = weight = randn(256, dtype=dtype)
    normed, total = op(implementation, "add_rms_norm")(x, residual, weight, EPS, gemma=gemma)
    assert torch.equal(total, x + residual)
    assert (normed != module(x + residual)).float().mean() < 0.01


def test_a_second_call_leaves_the_first_result(implementation):
    weight, norm = randn(16), op(implementation, "rms_norm")
    first = norm(randn(3, 16), weight, EPS)
    kept = first.clone()
    norm(randn(3, 16), weight, EPS)
    assert torch.equal(first, kept)


@pytest.mark.parametrize("gemma", [False, True])
def test_writes_to_out(implementation, gemma):
    x, residual, weight, out = randn(3, 16), randn(3, 16), randn(16), (randn(3, 16), randn(3, 16))
    op(implementation, "add_rms_norm")(x, residual, weight, EPS, gemma=gemma, out=out)
    assert_close(out[0], exact_norm(x + residual, weight, gemma, None))
    assert_close(out[1], x + residual)


def test_wrong_shapes_are_errors(implementation):
    norm, add_norm = op(implementation, "rms_norm"), op(implementation, "add_rms_norm")
    for width in (1, 15, 32):
        with pytest.raises(ValueError, match="width"):
            norm(randn(3, 16), randn(width), EPS)
    for size in (0, 17):
        with pytest.raises(ValueError, match="var_hidden_size"):
            norm(randn(3, 16), randn(16), EPS, var_hidden_size=size)
    with pytest.raises(ValueError, match="residual"):
        add_norm(randn(3, 16), randn(1, 16), randn(16), EPS)
    with pytest.raises(ValueError, match="out must"):
        norm(randn(3, 16), randn(16), EPS, out=randn(2, 16))
