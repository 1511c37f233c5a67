"""Where the decoder's tensors come from: safetensors files, or a random generator."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minillm.model.files import weight_files
from minillm.model.wrappers import is_for_images, text_name

NamedWeights = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]  # as a trainer has them
NOT_DESCRIBED = (
    "so it is quantised. minillm runs that only in a layer's projections, and only if config.json "
    "has a quantization_config, which older tools put in quantize_config.json or quant_config.json"
)


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet. Its file closes when nothing refers to it any more."""

    file: safe_open
    key: str
    path: Path

    @property
    def shape(self) -> list[int]:
        return self.file.get_slice(self.key).get_shape()

    @property
    def dtype(self) -> str:
        """As safetensors names it, such as "BF16"."""
        return self.file.get_slice(self.key).get_dtype()

    def read(self) -> Tensor:
        return self.file.get_tensor(self.key)


def open_tensors(path: Path, prefix: str = "") -> dict[str, Stored]:
    """A file's tensors by name. It is opened only once, because its header may list thousands."""
    if not path.exists():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        # With the default, a memory map, all that was read would stay in this process's memory.
        file = safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    keys = file.keys()
    # torch.compile wraps a module, and the wrapper adds a part to the names of its weights.
    names = {key: key.replace("_orig_mod.", "").removeprefix(prefix) for key in keys}
    tensors = {text_name(name): Stored(file, key, path) for key, name in names.items()}
    if len(tensors) < len(keys):
        raise ValueError(f"{path} has the same weight with and without _orig_mod. in its name")
    return {name: stored for name, stored in tensors.items() if not is_for_images(name)}


class Weights:
    """A checkpoint. The decoder takes tensors by name, and `finish` checks that none is left."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder = folder
        self.device = device
        self.dtype = dtype
        self.untaken: dict[str, Stored] = {}
        for path in weight_files(folder):
            self.untaken |= open_tensors(path)
        if self.has("embed_tokens.weight"):  # the decoder was saved without the model around it
            self.untaken = {
                name if name.startswith("lm_head.") else f"model.{name}": stored
                for name, stored in self.untaken.items()
            }

    def has(self, name: str) -> bool:
        return name in self.untaken

    def take(self, name: str, *shape: int) -> Tensor:
        for packed in (name.removesuffix("weight") + "qweight", f"{name}_packed"):
            if self.has(packed):
                raise ValueError(f"the checkpoint has {packed}, {NOT_DESCRIBED}")
        tensor = self.take_as_stored(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{name} is {tensor.dtype}, {NOT_DESCRIBED}")
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        weight = tensor.to(self.device, self.dtype, copy=True)  # PyTorch aligns its own memory
        if is_finite(weight):
            return weight
        if is_finite(tensor):
            raise ValueError(f"{name} has numbers too large for {self.dtype}: try another dtype")
        raise ValueError(f"the checkpoint in {self.folder} has NaN or infinity in {name}")

    def take_as_stored(self, name: str) -> Tensor:
        if not self.has(name):
            raise ValueError(f"the checkpoint in {self.folder} is missing the weight {name}")
        return self._read(name)

    def take_scale(self, name: str) -> float:
        """A scale for the FP8 cache, which few checkpoints have."""
        stored = self._read(name) if self.has(name) else torch.ones(())
        if stored.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(stored.shape)}, but must be a single number")
        scale = float(stored)
        if not math.isfinite(scale):
            raise ValueError(f"the checkpoint in {self.folder} has NaN or infinity in {name}")
        return scale

    def finish(self) -> None:
        left = sorted(name for name in self.untaken if not self._changes_nothing(name))
        if left:
            raise ValueError(
                f"the checkpoint in {self.folder} has {len(left)} left-over weights that its "
                f"config.json has no place for: {', '.join(left[:4])}"
            )

    def _changes_nothing(self, name: str) -> bool:
        if name.endswith("_proj.bias"):  # AutoGPTQ gives every projection one, of zeros
            return not self.untaken[name].read().any()
        return name.endswith("rotary_emb.inv_freq")  # RoPE's frequencies follow from the config

    def _read(self, name: str) -> Tensor:
        return self.untaken.pop(name).read()


def is_finite(tensor: Tensor) -> bool:
    """The extremes show it, NaN included, and finding them takes no copy."""
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


class RandomWeights(Weights):
    """For measuring speed with no download. Not zeros, on which a GPU runs too fast."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder = folder
        self.device = device
        self.dtype = dtype
        self.untaken = {}
        self.generator = torch.Generator(device).manual_seed(0)
        self.embedding_spread = 0.02

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        spread = self.embedding_spread if "embed_tokens" in name else 0.02
        return tensor.normal_(1.0 if "norm" in name else 0.0, spread, generator=self.generator)
