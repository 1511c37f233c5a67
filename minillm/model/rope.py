"""The angles of rotary position embeddings (RoFormer: Su et al., 2021)."""

import math
from typing import Any

import torch
from torch import Tensor

from minillm.validation import check_choice, check_number


def check_rope(parameters: dict[str, Any]) -> None:
    check_choice("the RoPE type", parameters["rope_type"], ["default", "linear", "llama3"])
    check_number("rope_theta", parameters.get("rope_theta"), 1, math.inf)
    if parameters["rope_type"] != "default":
        check_number("RoPE's factor", parameters.get("factor"), 0, math.inf, open_low=True)
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("it sets partial_rotary_factor, which minillm does not support")


def frequencies(parameters: dict[str, Any], head_dim: int) -> Tensor:
    """Radians per position for each pair of features: [head_dim / 2]."""
    plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    if parameters["rope_type"] == "default":
        return plain
    slowed = plain / parameters["factor"]
    if parameters["rope_type"] == "linear":
        return slowed
    # llama3 slows the pairs that turned few times in the training context, and blends between.
    turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    few = parameters["low_freq_factor"]
    many = parameters["high_freq_factor"]
    return torch.lerp(slowed, plain, ((turns - few) / (many - few)).clamp(0, 1))


def rope_table(parameters: dict[str, Any], head_dim: int, num_positions: int) -> Tensor:
    """Cosines and signed sines, as `ops.rope` takes them: [2, positions, 1, dim]."""
    angles = torch.outer(torch.arange(num_positions).float(), frequencies(parameters, head_dim))
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).unsqueeze(2)
