"""A copy of a model with other weights, so that a lesson has a draft without a second download."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from minillm.model.files import SMALL_FILES, find_model, weight_files


def save_altered(
    model: str | os.PathLike[str], folder: str | os.PathLike[str], alter: Callable[[Tensor], Tensor]
) -> None:
    """Save `model` to an empty `folder` in bfloat16, with `alter` applied to each matrix."""
    source, copy = find_model(model, weights=True), Path(folder)
    if any(copy.iterdir()):
        raise ValueError(f"{copy} is not empty, and a checkpoint in it would be overwritten")
    for pattern in SMALL_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, copy / path.name)
    for path in weight_files(source):
        weights = {
            name: (alter(weight.float()) if weight.ndim == 2 else weight).bfloat16()
            for name, weight in load_file(path).items()
        }
        save_file(weights, copy / path.name, metadata={"format": "pt"})
