"""Tile sizes for the attention kernels: as large as a card's shared memory allows."""

from functools import cache
from typing import NamedTuple

from minillm_kernels.card import Card

MAX_SPLITS = 32


class Tiles(NamedTuple):
    rows: int  # queries times the heads of a group; tl.dot wants at least 16
    keys: int
    warps: int
    stages: int  # of software pipelining: later tiles load while this one is used
    registers: int | None = None  # a cap for each thread, so that two programs fit side by side

    @property
    def launch_options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def padded_rows(rows: int) -> int:
    return max(16, 1 << (rows - 1).bit_length())


def vector_bytes(card: Card, dim: int, element_bytes: int) -> int:
    """Before compute capability 8, Triton uses no tensor cores and widens operands to float32."""
    return dim * (element_bytes if card.capability >= (8, 0) else 4)


@cache
def decode_tiles(
    card: Card, rows: int, dim: int, element_bytes: int, cache_bytes: int
) -> Tiles | None:
    vector = vector_bytes(card, dim, element_bytes)
    if padded_rows(rows) > max(16, min(64, card.shared_bytes // (4 * vector))):
        return None
    if element_bytes == 4 or card.capability < (8, 0):
        return Tiles(padded_rows(rows), 32 if vector <= 512 else 16, 4, 1)
    keys = (128 if vector <= 256 else 64) // cache_bytes
    return Tiles(padded_rows(rows), keys, 4, 3 if cache_bytes == 1 else 2)


@cache
def prefill_tiles(card: Card, group: int, dim: int, element_bytes: int) -> Tiles:
    vector = vector_bytes(card, dim, element_bytes)
    if element_bytes == 4 or card.capability < (8, 0):
        tiles = Tiles(32, 32, 4, 1) if vector <= 512 else Tiles(16, 16, 4, 1)
    elif vector <= 256 and card.shared_bytes >= 200 * 1024:
        tiles = Tiles(128, 64, 8, 3, 128)  # one program's softmax overlaps the other's products
    else:
        tiles = Tiles(64, 64 if vector <= 256 else 32, 4, 3)
    return tiles._replace(rows=max(tiles.rows, padded_rows(group)))


def num_splits(card: Card, programs: int, per_multiprocessor: int = 3) -> int:
    """Enough to give each multiprocessor a few programs. A graph fixes it, so lengths cannot."""
    return max(1, min(MAX_SPLITS, per_multiprocessor * card.multiprocessors // programs))
