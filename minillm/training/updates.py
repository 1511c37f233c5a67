"""New weights for a decoder that is already running, as a trainer sends them."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from minillm.engine.engine import Engine
from minillm.model.decoder import Decoder
from minillm.model.loader import EMBEDDINGS, LM_HEAD
from minillm.model.weights import NamedWeights, is_finite
from minillm.model.wrappers import is_for_images, text_name
from minillm.runner.runner import Runner
from minillm.training.device import wait_for_device
from minillm.validation import refuse

ShapeOf = Callable[[str], tuple[int, ...]]  # of a weight in the checkpoint, by its name
WANTED = "(name, tensor) pairs, such as model.named_parameters()"


def load_weights(engine: Engine[Runner], given: NamedWeights) -> None:
    runner = engine.runner
    weights = checked_weights(runner.step.model, given, runner.weight_shape)

    def copy() -> None:
        with runner.on_device():
            wait_for_device(runner)  # the trainer may be writing the weights on another stream
            engine.half_loaded.update(weights)  # which stays so, if Ctrl-C cuts the copy short
            runner.copy_weights(weights)
            engine.half_loaded.difference_update(weights)
            wait_for_device(runner)  # and it may write them again as soon as we return

    engine.while_idle("load_weights", copy)


def checked_weights(model: Decoder, given: NamedWeights, shape_of: ShapeOf) -> dict[str, Tensor]:
    """The tensors by name. Raises ValueError unless every one of them can be copied in."""
    if model.config.quantization:
        raise ValueError(
            "load_weights cannot update a quantised checkpoint, since it could not quantise as "
            "that checkpoint's tool did. Start from the 16-bit model, with quantization="
        )
    pairs: Any = given.items() if isinstance(given, Mapping) else given
    if not isinstance(pairs, Iterable):
        refuse("weights", WANTED, type(given).__name__)
    weights: dict[str, Tensor] = {}
    has_images = False
    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                if model.config.is_wrapped and is_for_images(name):
                    has_images = True
                    continue
                name = text_name(name)
                if name in weights:
                    raise ValueError(f"weights has {name} twice")
                weights[name] = tensor.detach()
            case _:
                refuse("weights", WANTED, pair)
    if has_images and not weights:
        raise ValueError("weights has only those of the vision encoder, which minillm does not run")
    if not weights:
        raise ValueError("weights is empty. If it is a generator, it may have been used up")
    for name, tensor in weights.items():
        check_weight(model, name, tensor, shape_of)
    if model.config.untied_by_adapter and EMBEDDINGS in weights and LM_HEAD not in weights:
        raise ValueError(
            f"the model's adapter untied {LM_HEAD} from {EMBEDDINGS}, so new embeddings alone "
            "would leave the old head. Give both: state_dict() has them, even in a tied model"
        )
    is_tied = model.named_weights[LM_HEAD] is model.named_weights[EMBEDDINGS]
    has_both = is_tied and {EMBEDDINGS, LM_HEAD} <= weights.keys()
    if has_both and not weights.pop(LM_HEAD).to(weights[EMBEDDINGS]).equal(weights[EMBEDDINGS]):
        raise ValueError(f"the model ties {LM_HEAD} to {EMBEDDINGS}, but the two differ")
    return weights


def check_weight(model: Decoder, name: str, tensor: Tensor, shape_of: ShapeOf) -> None:
    if name not in model.named_weights:
        close = get_close_matches(name, model.named_weights, n=1)
        hint = f". Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"the model has no weight named {name!r}{hint}")
    shape = shape_of(name)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the model's has {shape}")
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise ValueError(f"{name} is {tensor.dtype}, but must be floats of 16 bits or more")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} must hold all of its numbers, and not be meta, sparse or sharded")
    extremes = torch.stack(tensor.aminmax())
    if is_finite(extremes.to(model.dtype)):
        return
    if is_finite(extremes):
        raise ValueError(f"{name} has numbers too large for {model.dtype}")
    raise ValueError(f"{name} has NaN or infinity")
