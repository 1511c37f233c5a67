import pytest

from tests.twins import DTYPES, assert_close, needs_triton, op, randn

pytestmark = [needs_triton, pytest.mark.parametrize("dtype", DTYPES)]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("has_residual", "has_bias", "gate", "gemma"),
    [
        (False, True, None, False),
        (True, False, "silu_and_mul", False),
        (True, True, "gelu_and_mul", True),
    ],
)
def test_the_fusion_equals_its_parts(rows, has_residual, has_bias, gate, gemma, dtype):
    x, residual = randn(2, rows, 600, dtype=dtype)
    weight, bias = randn(70, 600, dtype=dtype) / 40, randn(70, dtype=dtype) / 2
    arguments = x, residual if has_residual else None, randn(600, dtype=dtype), 1e-3
    arguments += weight, bias if has_bias else None, gate
    ours, theirs = (
        op(name, "norm_linear")(*arguments, gemma=gemma) for name in ("triton", "torch")
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 14_336), (2, 33), (3, 64), (1, 20_000)])
def test_linear(rows, inputs, dtype):
    x, weight = (
        randn(rows, inputs + 1, dtype=dtype)[:, 1:],
        randn(5, inputs, dtype=dtype) / inputs**0.5,
    )
    assert_close(op("triton", "linear")(x, weight, None), x.double() @ weight.double().T)
