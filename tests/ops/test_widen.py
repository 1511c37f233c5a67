import pytest
import torch
import torch.nn.functional as F

from minillm.course import DEVICE
from tests.twins import DTYPES, needs_triton, randn

pytestmark = needs_triton


def assert_equals_pytorch(logits):
    from minillm_kernels.widen import PART_SIZE, widen

    scores, faults = widen(logits)
    assert scores.is_contiguous()
    torch.testing.assert_close(scores, logits.float(), rtol=0, atol=0, equal_nan=True)
    is_fault = logits.isnan() | logits.isposinf()
    padded = F.pad(is_fault, (0, -logits.shape[1] % PART_SIZE))
    expected = padded.unflatten(1, (-1, PART_SIZE)).any(-1)
    assert torch.equal(faults != 0, expected)
    return scores, faults


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 4096), (2, 4097), (2, 50_257), (0, 100)])
def test_it_makes_an_exact_copy(shape, dtype):
    logits = randn(*shape, dtype=dtype)
    scores, faults = assert_equals_pytorch(logits)
    assert not faults.any()
    scores.fill_(torch.nan)
    assert not logits.isnan().any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_plus_infinity_are_faults_of_their_own_part(dtype):
    logits = randn(4, 9001, dtype=dtype)
    logits[0, 4095] = torch.nan
    logits[1, 4096] = torch.inf
    logits[1, 9000] = torch.nan
    logits[2] = -torch.inf
    logits[3, 0] = torch.finfo(dtype).max
    _, faults = assert_equals_pytorch(logits)
    assert faults.tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0], [0, 0, 0]]


def test_it_reads_nothing_beyond_a_view():
    padded = torch.full((3, 5000), torch.nan, device=DEVICE)
    padded[:, :4999] = randn(3, 4999)
    _, faults = assert_equals_pytorch(padded[:, :4999])
    assert not faults.any()


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    from minillm_kernels.widen import widen

    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free memory")
    logits = torch.zeros(14_200, 151_936, dtype=torch.bfloat16, device=DEVICE)
    logits[-1, -1] = torch.inf
    scores, faults = widen(logits)
    assert torch.equal(scores[-1], logits[-1].float())
    assert faults.sum() == faults[-1, -1] == 1
