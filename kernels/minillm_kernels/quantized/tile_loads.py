"""Loading a matrix product's tiles: by tensor descriptor (TMA) where it can be, else by pointers.

Triton accepts descriptors on older cards too, but there it then loads one number at a time.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minillm_kernels.card import Card
from minillm_kernels.matmul import MatmulTiles
from minillm_kernels.quantized.edges import vectors_of
from minillm_kernels.quantized.layout import QuantizedWeight
from minillm_kernels.quantized.reading import load_words, strip_shape

MOST_MISSING_TOKENS = 16  # A last tile that lacks more tokens than this is padded by a copy.


def with_whole_tiles(x: Tensor, block_m: int) -> Tensor:
    """A descriptor fills in missing tokens with zeros so slowly that a copy can be faster."""
    num_missing = -len(x) % block_m
    if num_missing <= MOST_MISSING_TOKENS:
        return x
    padded = x.new_empty(len(x) + num_missing, x.shape[1])  # The padding's results are not stored.
    padded[: len(x)] = x
    return padded


def tile_arguments(
    x: Tensor, weight: QuantizedWeight, gate: str | None, tiles: MatmulTiles, card: Card
) -> dict[str, object]:
    """The keywords with which a product takes its two sides and their tiles."""
    # A descriptor needs each vector to begin on a multiple of 16 bytes.
    use_tma = card.has_tma and weight.num_inputs % 16 == 0 and x.data_ptr() % 16 == 0
    x_source: Tensor | TensorDescriptor = x
    data_source: Tensor | TensorDescriptor = weight.data
    if use_tma:
        num_halves = 1 if gate is None else 2
        halves = weight.data.unflatten(0, (num_halves, -1))  # [halves, outputs, words]
        num_planes, _ = strip_shape(weight)
        data_tile = [num_halves, tiles.block_n // num_halves, tiles.block_k // num_planes]
        x = with_whole_tiles(x, tiles.block_m)
        # With one token, x counts as contiguous even if x.stride(0) is one that a descriptor
        # would refuse. So we give the strides ourselves.
        strides = [weight.num_inputs, 1]
        x_source = TensorDescriptor(x, list(x.shape), strides, [tiles.block_m, tiles.block_k])
        data_source = TensorDescriptor.from_tensor(halves, data_tile)
    return {
        "x_source": x_source,
        "data_source": data_source,
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_K": tiles.block_k,
        "USE_TMA": use_tma,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
    }


@triton.jit
def load_token_tile(
    x_source,
    tile_m,
    block,
    num_tokens,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
):
    """One block of inputs of a tile of tokens, [BLOCK_M, BLOCK_K], with zeros beyond INPUTS."""
    if USE_TMA:
        x = x_source.load([tile_m * BLOCK_M, block * BLOCK_K])
    else:
        tokens = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        inputs = block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        mask = (tokens < num_tokens) & (inputs < INPUTS)
        x = tl.load(x_source + tokens.to(tl.int64) * INPUTS + inputs, mask=mask, other=0.0)
    return x


@triton.jit
def load_word_tile(
    data_source,
    tile_n,
    block,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
):
    """The words that hold one block of inputs of a tile of weight vectors."""
    BLOCK_WORDS: tl.constexpr = BLOCK_K // PLANES
    if USE_TMA:
        BLOCK_OUT: tl.constexpr = data_source.block_shape[1]
        words = data_source.load([0, tile_n * BLOCK_OUT, block * BLOCK_WORDS])
        words = words.reshape(BLOCK_N, BLOCK_WORDS)
    else:
        vectors = vectors_of(tile_n, OUTPUTS, GATE, BLOCK_N)[:, None]
        places = block * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[None, :]
        words = load_words(data_source, vectors, places, INPUTS, PLANES, WIDTH)
    return words
