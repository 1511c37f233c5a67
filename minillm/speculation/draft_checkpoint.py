"""Making sure that a draft's token ids mean what the target's do."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from minillm.model.weights import Weights
from minillm.text.tokenizer import Tokenizer, has_tokenizer


def check_same_tokenizer(target: Path, draft: Path, target_size: int, draft_size: int) -> None:
    if has_tokenizer(target) and has_tokenizer(draft):
        ours, theirs = Tokenizer(target).hf.get_vocab(), Tokenizer(draft).hf.get_vocab()
        if differing := {token for token, _ in ours.items() ^ theirs.items()}:
            raise ValueError(
                f"the draft in {draft} has another tokenizer than the model: {len(differing)} "
                f"tokens are missing from one or have other ids, such as {min(differing)!r}"
            )
    elif target_size != draft_size:
        raise ValueError(
            f"the draft has a vocabulary of {draft_size} and the model one of {target_size}, "
            "and without both tokenizers there is no telling whether their ids agree"
        )


class ResizedVocabulary(Weights):
    """A draft's weights, with its vocabulary's padding cut or extended to match the target's."""

    def __init__(self, weights: Weights, stored_size: int) -> None:
        vars(self).update(vars(weights))
        self.weights, self.stored_size = weights, stored_size

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in ("model.embed_tokens.weight", "lm_head.weight"):
            return self.weights.take(name, *shape)
        stored = self.weights.take(name, self.stored_size, shape[1])
        return F.pad(stored, (0, 0, 0, shape[0] - self.stored_size))
