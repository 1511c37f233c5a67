"""Solutions to the exercises of lesson 09.

Exercise 1. Greedy rows now pay for noise that is multiplied by 0. A Triton kernel avoids that,
since its `if` is taken on the GPU, at each replay.

Exercise 2. The number of graphs grows as log(most) / log(1 + slack). The engine allows more slack
in small batches, where reading the weights is the cost and a padded row is nearly free.
"""

from typing import Any

import torch
from torch import Tensor

from minillm.ops.noise import gumbel, random_bits


def sample(
    scores: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    positions: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
) -> Tensor:
    noise = gumbel(random_bits(seeds[rows], positions, scores.shape[1]))
    noisy = scores + temperatures[rows, None] * noise
    return noisy.masked_fill(scores < cutoffs[:, None], -torch.inf).argmax(-1)


def choose_sizes(most: int, slack: float) -> list[int]:
    sizes = [0]
    while sizes[-1] < most:
        smallest_batch = sizes[-1] + 1
        sizes.append(min(int(smallest_batch * (1 + slack)), most))
    return sizes[1:]


def ahead_until_eos(device: Any, max_tokens: int, eos: int) -> list[int]:
    tokens: list[int] = []
    in_flight = device.launch()
    while in_flight is not None and eos not in tokens[-1:]:
        following = device.launch() if len(tokens) + 1 < max_tokens else None
        tokens.append(in_flight.result())
        in_flight = following
    return tokens
