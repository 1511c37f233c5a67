import pytest
import torch.nn.functional as F

from tests.twins import DTYPES, IMPLEMENTATIONS, assert_close, op, randn

pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
GATES = {"silu_and_mul": F.silu, "gelu_and_mul": lambda x: F.gelu(x, approximate="tanh")}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GATES)
def test_matches_float64(implementation, name, dtype):
    for x in (randn(3, 2100), randn(2, 3, 14), randn(4, 40)[:, 2:16], randn(14, 3).t(), randn(14)):
        x = (2 * x).to(dtype)
        gate, up = x.double().chunk(2, -1)
        assert_close(op(implementation, name)(x), GATES[name](gate) * up)


def test_an_odd_width_is_an_error(implementation):
    with pytest.raises(ValueError, match="even width"):
        op(implementation, "silu_and_mul")(randn(2, 7))
