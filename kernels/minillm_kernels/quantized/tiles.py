"""The tile sizes of the two quantised matrix products. Hopper's were timed on an H100."""

import torch

from minillm_kernels.card import Card
from minillm_kernels.launch import cdiv
from minillm_kernels.matmul import MatmulTiles
from minillm_kernels.quantized.layout import FP8_BLOCK, QuantizedWeight

HOPPER_WEIGHT_ONLY = (
    MatmulTiles(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3),
    MatmulTiles(block_m=32, block_n=64, block_k=128, num_warps=4, num_stages=4),
    MatmulTiles(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=4),
    MatmulTiles(block_m=128, block_n=64, block_k=128, num_warps=4, num_stages=3),
)
OTHER_WEIGHT_ONLY = (
    MatmulTiles(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3),
    MatmulTiles(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=2),
)
# With 4 bits and the fewest tokens, a block of 128 is too little work for a turn of the loop.
HOPPER_FOUR_BITS = HOPPER_WEIGHT_ONLY[0]._replace(block_k=256)
LEAST_INPUTS_PER_SPLIT = 512
MAX_SPLITS = 8

HOPPER_FP8 = (
    MatmulTiles(block_m=128, block_n=256, block_k=FP8_BLOCK, num_warps=8, num_stages=4),
    MatmulTiles(block_m=128, block_n=128, block_k=FP8_BLOCK, num_warps=8, num_stages=6),
    MatmulTiles(block_m=64, block_n=128, block_k=FP8_BLOCK, num_warps=4, num_stages=8),
    MatmulTiles(block_m=64, block_n=64, block_k=FP8_BLOCK, num_warps=4, num_stages=8),
    MatmulTiles(block_m=64, block_n=32, block_k=FP8_BLOCK, num_warps=4, num_stages=8),
)
OTHER_FP8 = MatmulTiles(block_m=64, block_n=128, block_k=FP8_BLOCK, num_warps=4, num_stages=3)
# An engine captures steps up to this long as it starts. Beyond, a new tile would compile too late.
MAX_TOKENS_WITH_A_CHOICE = 768


def count_tiles(num_tokens: int, weight: QuantizedWeight, tiles: MatmulTiles) -> int:
    return cdiv(num_tokens, tiles.block_m) * cdiv(weight.shape[0], tiles.block_n)


def weight_only_tiles(
    num_tokens: int, weight: QuantizedWeight, card: Card, dtype: torch.dtype, fixed_order: bool
) -> MatmulTiles:
    """The smallest that holds all the tokens, so that each weight is unpacked only once."""
    if dtype == torch.float32:
        return OTHER_WEIGHT_ONLY[0]  # A larger one would not fit in every card's shared memory.
    if card.capability[0] == 9:
        if weight.bits == 4 and num_tokens <= HOPPER_FOUR_BITS.block_m:
            return HOPPER_FOUR_BITS
        choices: tuple[MatmulTiles, ...] = HOPPER_WEIGHT_ONLY
    else:
        # Other cards may multiply different tiles with different instructions.
        choices = OTHER_WEIGHT_ONLY[-1:] if fixed_order else OTHER_WEIGHT_ONLY
    return next((each for each in choices if num_tokens <= each.block_m), choices[-1])


def choose_splits(num_tokens: int, weight: QuantizedWeight, tiles: MatmulTiles, card: Card) -> int:
    """The largest power of 2 that still lets all the programs run at once."""
    # Small tiles take so little shared memory that a third program fits beside two.
    programs_at_once = card.multiprocessors * (3 if tiles.block_m <= 32 else 2)
    most = min(
        programs_at_once // count_tiles(num_tokens, weight, tiles),
        weight.num_inputs // LEAST_INPUTS_PER_SPLIT,
        MAX_SPLITS,
    )
    return 1 << (max(most, 1).bit_length() - 1)


def fp8_tiles(num_tokens: int, weight: QuantizedWeight, card: Card) -> MatmulTiles:
    """The one with which the busiest multiprocessor loads the fewest bytes."""
    if card.capability[0] != 9:
        return OTHER_FP8
    # Groups need a second accumulator, for which the widest tile leaves no registers.
    choices = HOPPER_FP8 if weight.group_size >= weight.num_inputs else HOPPER_FP8[1:]
    if num_tokens > MAX_TOKENS_WITH_A_CHOICE:
        return choices[0]

    def vectors_loaded(tiles: MatmulTiles) -> int:
        num_waves = cdiv(count_tiles(num_tokens, weight, tiles), card.multiprocessors)
        return num_waves * (tiles.block_m + tiles.block_n)

    return min(choices, key=vectors_loaded)
