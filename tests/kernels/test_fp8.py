import pytest
import torch

from minillm.course import DEVICE
from minillm.ops.kv_cache import FP8, to_fp8
from minillm_kernels.card import card_of
from tests.twins import floats, needs_triton


@needs_triton
@pytest.mark.gpu  # The interpreter casts to FP8 wrongly.
def test_an_fp8_store_saturates_and_keeps_a_nan():
    if not card_of(DEVICE).has_fp8:
        pytest.skip("needs compute capability 8.9")
    from minillm_kernels.launch import FP_FUSION
    from tests.kernels.probes import store_scaled_kernel

    x = floats([torch.nan, torch.inf, -torch.inf, 1e4, -1e4, 3, -0.5, 0])
    out = torch.empty_like(x, dtype=FP8)
    store_scaled_kernel[(1,)](x, out, 2.0, SIZE=8, enable_fp_fusion=FP_FUSION)
    expected = to_fp8(x, 2.0).float()
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0, equal_nan=True)
