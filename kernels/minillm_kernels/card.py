"""The few facts about a GPU that choose tile sizes."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: small tiles, and no FP8, which it gets wrong
        return Card((0, 0), 4, 64 * 1024)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Card(
        (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    )
