import pytest
import torch

from minillm.ops import linear


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [2**-20, 2**-3, 2**20])  # below, inside and above float16's range
def test_a_packed_product_keeps_float32s_precision(saved_in, scale):
    weight, bias = torch.randn(300, 260).to(saved_in).float() * scale, torch.randn(300) * scale
    packed = linear.lay_out(weight)
    for x in (torch.randn(1, 260), torch.randn(37, 300)[:, :260]):
        exact = x.double() @ weight.double().T + bias
        assert (linear.linear(x, packed, bias) - exact).norm() < 1e-6 * exact.norm()


def test_a_build_without_the_private_entry_points_keeps_the_plain_matrix(monkeypatch):
    def missing(weight):
        raise AttributeError("no such operator")

    monkeypatch.setattr(linear, "pack_halves", missing)
    monkeypatch.setattr(linear, "pack_floats", missing)
    weight = torch.ones(300, 300)
    assert linear.lay_out(weight) is weight
