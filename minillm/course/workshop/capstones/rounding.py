"""The rounding project: how much perplexity a way of choosing 4-bit codes costs.

The text is Python's own documentation, which every installation carries.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from minillm.course.my_engine.quantization import dequantize, round_in_groups
from minillm.course.setup import fetch_model
from minillm.course.workshop.capstones.project import judge, keeping_tracebacks, load

TARGET = 0.6
GROUP_SIZE = 32
NUM_PASSAGES = 16  # to calibrate, and as many others to score
PASSAGE_LENGTH = 256

Rounded = tuple[Tensor, Tensor, Tensor]


def passages(tokenizer: Any, seed: int) -> tuple[Tensor, Tensor]:
    """To calibrate and to score. The topics quote each other, so a paragraph is taken only once."""
    parts = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in parts)
    ids = torch.tensor(tokenizer.encode(" ".join(paragraphs), verbose=False))
    whole = list(ids.split(PASSAGE_LENGTH)[:-1])
    chosen = torch.stack(random.Random(seed).sample(whole, 2 * NUM_PASSAGES))
    return chosen[:NUM_PASSAGES], chosen[NUM_PASSAGES:]


def loss_of(model: Any, text: Tensor) -> float:
    """The logarithm of the perplexity."""
    return sum(float(model(ids[None], labels=ids[None]).loss) for ids in text) / len(text)


def calibrate(model: Any, layers: dict[str, nn.Linear], text: Tensor) -> dict[str, Tensor]:
    """X.T @ X for each matrix, where X [tokens, inputs] is what it gets in the unrounded model."""
    grams = {name: torch.zeros(each.in_features, each.in_features) for name, each in layers.items()}

    def add(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, 1)
        grams[name].addmm_(x.T, x)

    hooks = [each.register_forward_pre_hook(partial(add, name)) for name, each in layers.items()]
    for ids in text:
        model.base_model(ids[None])
    for hook in hooks:
        hook.remove()
    return grams


def restored(rounded: Any, weight: Tensor) -> Tensor:
    """The weights that a result stands for, if it keeps to the format."""
    is_sequence = isinstance(rounded, tuple | list)
    if not is_sequence or [isinstance(each, Tensor) for each in rounded] != [True] * 3:
        raise ValueError("`quantize` must return three tensors: codes, scales and zeros")
    groups = (len(weight), weight.shape[1] // GROUP_SIZE)
    forms = {
        "codes": (tuple(weight.shape), torch.uint8),
        "scales": (groups, torch.float32),
        "zeros": (groups, torch.uint8),
    }
    for tensor, (name, form) in zip(rounded, forms.items(), strict=True):
        if (actual := (tuple(tensor.shape), tensor.dtype)) != form:
            raise ValueError(f"`quantize` returned {name} of {actual}, and not of {form}")
        if not (tensor.isfinite() if name == "scales" else tensor <= 15).all():
            raise ValueError(f"`quantize` returned {name} that are not finite, or are above 15")
    return dequantize(*rounded)


@torch.no_grad()
def measure(file: Path | None, seed: int) -> bool:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    quantize = load(file, "quantize") if file else None
    folder = fetch_model()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    calibration, text = passages(AutoTokenizer.from_pretrained(folder), seed)
    modules = model.base_model.named_modules()  # which leaves out the LM head
    layers = {name: each for name, each in modules if isinstance(each, nn.Linear)}
    weights = {name: each.weight.data for name, each in layers.items()}
    grams = calibrate(model, layers, calibration) if quantize else {}

    def loss_with(method: Callable[[str], Rounded]) -> float:
        for name, layer in layers.items():
            layer.weight.data = restored(method(name), weights[name])
        return loss_of(model, text)

    exact = loss_of(model, text)
    print(f"Unrounded, the perplexity is {math.exp(exact):.2f}.", flush=True)
    baseline = loss_with(lambda name: round_in_groups(weights[name], GROUP_SIZE))
    print(f"With the baseline it is {math.exp(baseline):.2f}.", flush=True)
    if quantize is None:
        return True

    def own_method(name: str) -> Rounded:
        with keeping_tracebacks():
            return quantize(weights[name].clone(), grams.pop(name), GROUP_SIZE)

    own = loss_with(own_method)
    print(f"With {file} it is {math.exp(own):.2f}.")
    if baseline <= exact:
        raise ValueError("the baseline costs this model nothing, so use a trained one")
    return judge((baseline - own) / (baseline - exact), TARGET, "added loss")
