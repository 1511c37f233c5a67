"""The few facts about a GPU that choose tile sizes."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one program may have.

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        # This is the interpreter. It gets small tiles, and no FP8, which it gets wrong.
        return Card(capability=(0, 0), multiprocessors=4, shared_bytes=64 * 1024)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Card(
        capability=(gpu.major, gpu.minor),
        multiprocessors=gpu.multi_processor_count,
        shared_bytes=gpu.shared_memory_per_block_optin,
    )
