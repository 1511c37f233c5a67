"""The tensor-core product. The interpreter runs it too, once it is told that it is a Hopper."""

import pytest
import torch

from minillm.course import DEVICE
from minillm.ops import Ops
from minillm.ops.table import TORCH_OPS, triton_ops
from minillm.runner.stepper import PREFILL_TOKENS
from minillm_kernels.card import Card, card_of
from tests.twins import DTYPES, assert_close, needs_triton, randn

other_gpu = DEVICE.type == "cuda" and card_of(DEVICE).capability[0] != 9
pytestmark = [needs_triton, pytest.mark.skipif(other_gpu, reason="the kernel is for Hopper")]


@pytest.fixture
def launches(monkeypatch):
    """The rows in a tile, for each launch, on a card so small that programs take several tiles."""
    from minillm_kernels import matmul

    launched, launch = [], matmul.matmul

    def spy(x, weight, bias, gate, tiles):
        launched.append(tiles.rows)
        return launch(x, weight, bias, gate, tiles)

    monkeypatch.setattr(matmul, "card_of", lambda device: Card((9, 0), 5, 227 * 1024))
    monkeypatch.setattr(matmul, "matmul", spy)
    return launched


def engine_ops(**replaced):
    return Ops(None, triton_ops(matvec=True), replaced, None)


def layer_inputs(rows, inputs, outputs, dtype, has_bias=True):
    x, residual = randn(rows, inputs, dtype=dtype), randn(rows, inputs, dtype=dtype)
    weight = randn(outputs, inputs, dtype=dtype) / (2 * inputs**0.5)
    bias = randn(outputs, dtype=dtype) / 2 if has_bias else None
    return x, residual, randn(inputs, dtype=dtype), 1e-3, weight, bias


def assert_equals_its_parts(ops, *arguments, **form):
    ours, theirs = (f(*arguments, **form) for f in (ops.norm_linear, TORCH_OPS["norm_linear"]))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gate", "has_bias", "tile_rows"),
    [
        (3, 600, 200, None, True, 16),
        (16, 8, 320, None, False, 16),
        (5, 264, 144, "silu_and_mul", False, 16),
        (16, 264, 144, "gelu_and_mul", True, 16),
        (1024, 64, 256, "silu_and_mul", False, 128),
        (2200, 136, 560, "gelu_and_mul", True, 128),  # a second band, and every edge ragged
    ],
)
def test_the_kernel_equals_its_parts(
    launches, rows, inputs, outputs, gate, has_bias, tile_rows, dtype
):
    arguments = layer_inputs(rows, inputs, outputs, dtype, has_bias)
    assert_equals_its_parts(engine_ops(), *arguments, gate, gemma=gate == "gelu_and_mul")
    assert launches == [tile_rows]


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gate", "dtype"),
    [
        (4, 64, 64, None, torch.float32),
        (4, 60, 64, None, torch.float16),  # rows of x that begin off a 16-byte line
        (4, 64, 20, "silu_and_mul", torch.float16),  # and rows of the result
        (17, 64, 64, "silu_and_mul", torch.float16),
        (1023, 8, 16, "silu_and_mul", torch.float16),
        (1024, 8, 16, None, torch.float16),  # no gate to fold in
        (16, 8200, 8, None, torch.float16),  # too much of x for every program to read
        (4, 64, 384, None, torch.float16),  # more tiles than multiprocessors
    ],
)
def test_what_it_does_not_suit_goes_to_pytorch(launches, rows, inputs, outputs, gate, dtype):
    assert_equals_its_parts(engine_ops(), *layer_inputs(rows, inputs, outputs, dtype), gate)
    assert launches == []


def test_a_view_that_no_descriptor_can_describe_goes_to_pytorch(launches):
    numbers = randn(1024, dtype=torch.float16) / 3
    plain = numbers[:512].view(8, 64)
    views = numbers[1:513].view(8, 64), numbers.view(8, 128)[:, ::2]
    pairs = [(view, plain) for view in views] + [(plain, view) for view in views]
    for x, weight in [*pairs, (numbers.view(4, 8, 32), numbers.view(32, 32))]:
        assert_close(engine_ops().linear(x, weight, None), x.double() @ weight.double().T)
    assert launches == []


@pytest.mark.parametrize(("major", "is_chosen"), [(8, False), (9, True), (10, False)])
def test_only_hopper_gets_it(monkeypatch, major, is_chosen):
    from minillm_kernels import matmul

    monkeypatch.setattr(matmul, "card_of", lambda device: Card((major, 0), 5, 227 * 1024))
    x = randn(8, 64, dtype=torch.float16)
    assert (matmul.choose_tiles(x, x, None) is not None) == is_chosen


def test_the_start_has_a_step_long_enough_to_compile_it():
    from minillm_kernels.matmul import FEWEST_ROWS_FOR_TALL

    assert max(PREFILL_TOKENS) >= FEWEST_ROWS_FOR_TALL


def test_a_gate_of_the_users_own_is_not_folded_away(launches):
    ops = engine_ops(silu_and_mul=lambda x: torch.zeros_like(x[:, ::2]))
    result, _ = ops.norm_linear(*layer_inputs(4, 64, 64, torch.float16), "silu_and_mul")
    assert result.shape == (4, 32)
    assert not result.any()
