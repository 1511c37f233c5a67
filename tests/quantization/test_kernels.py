"""Each Triton product equals the product with the dequantised weight."""

import pytest
import torch

from minillm.course import DEVICE, HAS_GPU
from minillm.ops.norm_linear import norm_linear
from minillm.quantization.matrices import dequantize
from minillm.quantization.rounding import ROUNDINGS
from minillm.runner.shapes import QUANTIZED_TILE_TOKENS
from minillm_kernels.card import Card, card_of
from tests.quantization.forms import FORMS, random_weight
from tests.twins import DTYPES, assert_close, needs_triton, randn

pytestmark = needs_triton
H100 = Card((9, 0), 132, 227 * 1024)
A100 = Card((8, 0), 108, 163 * 1024)
RTX_4090 = Card((8, 9), 128, 99 * 1024)
HALVES = DTYPES[1:]
GATES = [None, "silu_and_mul", "gelu_and_mul"]
FP8_FORMS = ["fp8", "fp8 blocks", "fp8 g256"]
needs_fp8 = pytest.mark.skipif(HAS_GPU and not card_of(DEVICE).has_fp8, reason="needs FP8")
EVERY_FORM = [pytest.param(form, marks=[needs_fp8] * (form in FP8_FORMS)) for form in FORMS]


@pytest.fixture(params=["descriptors", "pointers"])
def either_load(request, monkeypatch):
    """The interpreter and Hopper can each load tiles in both ways."""
    monkeypatch.setattr(Card, "has_tma", request.param == "descriptors")


def layer(form, num_tokens, num_inputs, num_vectors, dtype, has_bias=True):
    """The keywords of `norm_linear` for the kernel, and for its definition."""
    weight, numbers = random_weight(form, num_vectors, num_inputs)
    common = {
        "x": randn(num_tokens, num_inputs, dtype=dtype),
        "residual": randn(num_tokens, num_inputs, dtype=dtype),
        "bias": randn(num_vectors, dtype=dtype) / 2 if has_bias else None,
        "norm_weight": randn(num_inputs, dtype=dtype),
        "eps": 1e-3,
    }
    return common | {"weight": weight}, common | {"weight": numbers.to(dtype)}


def assert_equals_definition(ours, theirs, **options):
    from minillm_kernels.quantized import linear as kernels

    actual = kernels.norm_linear(**ours, **options)
    expected = norm_linear(**theirs, **options)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    product = kernels.linear(ours["x"], ours["weight"], ours["bias"])
    assert_close(product, torch.nn.functional.linear(ours["x"], theirs["weight"], ours["bias"]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("num_inputs", [8, 200, 576])
def test_the_definition_reads_the_layout(form, num_inputs):
    weight, numbers = random_weight(form, 5, num_inputs)
    assert torch.equal(dequantize(weight), numbers)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ROUNDINGS)
def test_a_gpu_rounds_weights_as_a_cpu_does(option):
    weight = torch.randn(512, 1024).bfloat16()  # short numbers often lie halfway between levels
    on_a_cpu = dequantize(ROUNDINGS[option](weight))
    assert torch.equal(dequantize(ROUNDINGS[option](weight.to(DEVICE))).cpu(), on_a_cpu)


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_dequantising_kernel_gives_the_same_bits(form, dtype):
    from minillm_kernels.quantized.dequantize import dequantize as kernel

    weight, numbers = random_weight(form, 3, 4200)  # two blocks of strips, and a part of a strip
    assert torch.equal(kernel(weight, dtype), numbers.to(dtype))


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("dtype", DTYPES)
# 600 inputs are no multiple of 16, and so never go by tensor descriptor.
@pytest.mark.parametrize(("num_tokens", "num_inputs"), [(1, 600), (5, 600), (5, 592)])
def test_few_tokens(form, dtype, num_tokens, num_inputs, monkeypatch):
    monkeypatch.setattr(Card, "has_tma", True)
    ours, theirs = layer(form, num_tokens, num_inputs, 2 * 21, dtype)
    assert_equals_definition(ours, theirs, gate="silu_and_mul")


@pytest.mark.parametrize("num_tokens", [1, 70, 513])
@pytest.mark.parametrize("gate", GATES)
def test_a_first_layer_of_gemma_without_a_bias(num_tokens, gate):
    ours, theirs = layer("int4 g64 zeros", num_tokens, 192, 144, torch.float16, has_bias=False)
    no_residual = {"residual": None}
    assert_equals_definition(ours | no_residual, theirs | no_residual, gate=gate, gemma=True)


@pytest.mark.parametrize("num_splits", [1, 3, 8])  # there are too few blocks for eight
@pytest.mark.parametrize("gate", GATES[:2])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_tile_in_any_number_of_splits(num_splits, gate, dtype, either_load):
    from minillm_kernels.quantized import matmul
    from minillm_kernels.quantized.tiles import (
        HOPPER_FOUR_BITS,
        HOPPER_WEIGHT_ONLY,
        OTHER_WEIGHT_ONLY,
    )

    is_hopper = not HAS_GPU or card_of(DEVICE).capability[0] == 9
    for tiles in (HOPPER_FOUR_BITS, *HOPPER_WEIGHT_ONLY) if is_hopper else OTHER_WEIGHT_ONLY:
        ours, theirs = layer("int4 g128", tiles.block_m + 3, 640, 140, dtype)
        x, bias = ours["x"], ours["bias"]
        actual = matmul.matmul_in_splits(x, ours["weight"], bias, gate, tiles, num_splits)
        assert_close(actual, gated(x @ theirs["weight"].T + bias, gate))


@pytest.mark.parametrize("form", ["int8", "int4 zeros", "int4 g96 zeros"])
def test_splits_of_one_group_and_of_groups_that_straddle_them(form):
    from minillm_kernels.quantized.matmul import matmul_in_splits
    from minillm_kernels.quantized.tiles import OTHER_WEIGHT_ONLY

    weight, numbers = random_weight(form, 40, 1280)
    x = randn(3, 1280, dtype=torch.float16)
    actual = matmul_in_splits(x, weight, None, None, OTHER_WEIGHT_ONLY[0], most_splits=16)
    assert_close(actual, x.float() @ numbers.T)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4 g128", "int8", pytest.param("fp8", marks=needs_fp8)])
@pytest.mark.parametrize("num_tokens", [16, 128, 512])
def test_a_product_that_fills_the_card_gives_the_same_bits_every_time(form, num_tokens):
    """A race between unpacking and the tensor cores shows only in long, busy products."""
    from minillm_kernels.quantized.matmul import matmul

    weight, numbers = random_weight(form, 8192, 4096)
    x = randn(num_tokens, 4096, dtype=torch.bfloat16)
    first = matmul(x, weight, None)
    assert_close(first, x.float() @ numbers.T)
    assert all(torch.equal(matmul(x, weight, None), first) for _ in range(50))


def test_one_token_may_have_any_stride_between_tokens(either_load):
    from minillm_kernels.quantized.matmul import matmul

    weight, numbers = random_weight("int8", 40, 128)
    x = randn(1, 131, dtype=torch.float16)[:, :128]
    assert_close(matmul(x, weight, None), x.float() @ numbers.T)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4 g128", "int8"])
def test_a_graph_pads_the_tokens_of_each_replay(form):
    from minillm_kernels.quantized.matmul import matmul

    weight, numbers = random_weight(form, 4096, 4096)
    x = randn(96, 4096, dtype=torch.bfloat16)  # On Hopper, these are copied into a whole tile.
    matmul(x, weight, None)  # A kernel cannot be compiled during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = matmul(x, weight, None)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(product, x.float() @ numbers.T)


def gated(y, gate):
    from minillm.ops import activations

    return y if gate is None else getattr(activations, gate)(y)


def test_no_tokens_and_the_wrong_width():
    from minillm_kernels.quantized.linear import linear

    weight, _ = random_weight("int8", 40, 200)
    assert linear(randn(0, 200), weight, None).shape == (0, 40)
    with pytest.raises(ValueError, match="200 inputs"):
        linear(randn(2, 100), weight, None)


@needs_fp8
def test_a_scale_that_float16_cannot_hold():
    from minillm_kernels.quantized.linear import linear

    weight, _ = random_weight("fp8 blocks", 40, 256)
    weight.scales.fill_(1e-7)
    x = 1000 * randn(2, 256, dtype=torch.float16)
    assert_close(linear(x, weight, None), x.float() @ dequantize(weight).T)


def test_a_token_of_rubbish_spoils_no_other():
    from minillm_kernels.quantized.linear import linear

    weight, _ = random_weight("int4 g128", 40, 200)
    x = randn(4, 200, dtype=torch.float16)
    clean = linear(x, weight, None)
    x[1:3] = torch.nan
    assert torch.equal(linear(x, weight, None)[::3], clean[::3])


@needs_fp8
@pytest.mark.parametrize("form", FP8_FORMS)
@pytest.mark.parametrize("gate", GATES[:2])
@pytest.mark.parametrize("dtype", HALVES)
def test_the_product_of_fp8_tokens(form, gate, dtype, either_load):
    from minillm_kernels.quantized import fp8_matmul as kernels
    from minillm_kernels.quantized.fp8_tokens import Fp8Tokens
    from minillm_kernels.quantized.tiles import HOPPER_FP8, OTHER_FP8

    weight, numbers = random_weight(form, 2 * 136, 400)
    tokens, x = random_weight("fp8", 150, 400)
    bias = randn(2 * 136, dtype=dtype) / 2
    rounded = Fp8Tokens(tokens.data, tokens.scales * 20, dtype)
    expected = gated((20 * x @ numbers.T + bias).to(dtype), gate)
    is_hopper = not HAS_GPU or card_of(DEVICE).capability[0] == 9
    for tiles in (OTHER_FP8, *HOPPER_FP8) if is_hopper else (OTHER_FP8,):
        assert_close(kernels.fp8_matmul(rounded, weight, bias, gate=gate, tiles=tiles), expected)


@needs_fp8
@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
@pytest.mark.parametrize("form", FP8_FORMS)
@pytest.mark.parametrize("gate", GATES[:2])
@pytest.mark.parametrize("dtype", HALVES)
def test_many_tokens_are_each_rounded_to_fp8_alone(form, gate, dtype):
    from minillm_kernels.quantized import linear as kernels

    ours, theirs = layer(form, 300, 1040, 2 * 144, dtype)
    actual, residual = kernels.norm_linear(**ours, gate=gate)
    expected, expected_residual = norm_linear(**theirs, gate=gate)
    assert torch.equal(residual, expected_residual)
    # FP8 has 3 bits after the point, so rounding moves a number by 2.7% in the root mean square.
    assert (actual - expected).float().norm() < 0.05 * expected.float().norm()

    x = ours["x"]
    clean = kernels.linear(x, ours["weight"], None)
    x[1] *= 1000
    x[2] = 0
    x[3, 5] = torch.nan
    product = kernels.linear(x, ours["weight"], None)
    assert torch.equal(product[4:], clean[4:])
    assert product[1].isfinite().all() and not product[2].any() and product[3].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", EVERY_FORM)
def test_with_a_fixed_order_a_token_has_the_same_bits_in_any_batch(form):
    from minillm_kernels.quantized.matmul import matmul

    weight, _ = random_weight(form, 512, 4096)
    x = randn(600, 4096, dtype=torch.float16)
    bias = randn(512, dtype=torch.float16)
    whole = matmul(x, weight, bias, gate="silu_and_mul", fixed_order=True)
    for num_tokens in (1, 17, 40, 100):
        part = matmul(x[:num_tokens], weight, bias, gate="silu_and_mul", fixed_order=True)
        assert torch.equal(part, whole[:num_tokens])


@pytest.mark.parametrize(
    ("form", "card", "dtype", "products"),
    [
        ("fp8", H100, torch.bfloat16, "matvec weight-only fp8 fp8"),
        ("fp8 blocks", H100, torch.bfloat16, "matvec weight-only fp8 fp8"),
        ("fp8", RTX_4090, torch.bfloat16, "matvec weight-only fp8 fp8"),
        ("fp8", H100, torch.float32, "matvec weight-only weight-only dequantised"),
        ("int4 g128", H100, torch.bfloat16, "matvec weight-only weight-only dequantised"),
        ("int8", A100, torch.float16, "matvec weight-only weight-only dequantised"),
    ],
)
def test_which_product_is_chosen(form, card, dtype, products):
    from minillm_kernels.quantized.linear import choose_product

    weight, _ = random_weight(form, 64, 256)
    chosen = [choose_product(n, weight, dtype, card) for n in (1, 16, 17, 4096)]
    assert chosen == products.split()


@pytest.mark.parametrize("form", ["fp8", "fp8 blocks", "int8", "int4 g128"])
@pytest.mark.parametrize("num_vectors", [576, 1024, 2048, 3072, 4096, 6144, 16_384, 28_672])
def test_the_warm_up_meets_every_tile(form, num_vectors):
    """A draft model has no graphs for prefills, so nothing else compiles these in time."""
    from minillm_kernels.quantized import tiles
    from minillm_kernels.quantized.linear import choose_product

    weight, _ = random_weight(form, 1, 2048)
    weight = weight._replace(data=weight.data.expand(num_vectors, -1))

    def kernel_for(num_tokens):
        product = choose_product(num_tokens, weight, torch.bfloat16, H100)
        if product == "fp8":
            return tiles.fp8_tiles(num_tokens, weight, H100)
        if product == "weight-only":
            chosen = tiles.weight_only_tiles(num_tokens, weight, H100, torch.bfloat16, False)
            return chosen, tiles.choose_splits(num_tokens, weight, chosen, H100) > 1
        return product

    assert set(map(kernel_for, range(2, 8193))) == set(map(kernel_for, QUANTIZED_TILE_TOKENS))
