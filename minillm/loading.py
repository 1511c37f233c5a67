"""From a model's name to its decoder and tokenizer. Each feature is imported only if it is used."""

import os
from dataclasses import replace
from functools import partial

from minillm.model.checkpoint import Checkpoint, find_checkpoint
from minillm.model.config import ModelConfig
from minillm.model.decoder import Decoder
from minillm.model.files import find_tokenizer
from minillm.model.loader import Loader
from minillm.model.weights import RandomWeights, Weights
from minillm.ops.matrix import DenseMatrix
from minillm.ops.packing import pack
from minillm.options import Options
from minillm.settings import Settings
from minillm.text.tokenizer import Tokenizer


def find_config(model: str | os.PathLike[str], options: Options) -> ModelConfig:
    """Without the weights, so that an option can be refused before the long download."""
    checkpoint = find_checkpoint(
        model, weights=False, revision=options.revision, cache_dir=options.download_dir
    )
    return checkpoint.config


def find_checkpoints(model: str | os.PathLike[str], options: Options) -> list[Checkpoint]:
    """The model's, and then that of any draft model."""
    weights = options.load_format != "dummy"
    find = partial(find_checkpoint, weights=weights, cache_dir=options.download_dir)
    if options.quantization:
        from minillm.quantization.checks import check_option

        check_option(options.quantization, find_config(model, options))
    target = find(model, revision=options.revision)
    if options.names_a_tokenizer:
        name = model if options.tokenizer is None else options.tokenizer
        revision = options.tokenizer_revision or (options.revision if name == model else None)
        folder = find_tokenizer(name, revision, options.download_dir)
        target = target._replace(tokenizer_folder=folder)
    if (options.max_model_len or 0) > target.config.max_positions:
        raise ValueError(
            f"max_model_len={options.max_model_len}, but the model has only "
            f"{target.config.max_positions} positions"
        )
    speculation = options.speculation()
    if not (speculation and speculation.model):
        return [target]
    from minillm.speculation.draft_checkpoint import check_same_tokenizer

    draft = find(speculation.model)
    check_same_tokenizer(
        target.tokenizer_folder,
        draft.tokenizer_folder,
        target.config.vocab_size,
        draft.config.vocab_size,
    )
    return [target, draft]


def load(checkpoint: Checkpoint, settings: Settings) -> Decoder:
    weights = open_weights(checkpoint, settings)
    loader = make_loader(weights, checkpoint.config, settings, settings.options.quantization)
    return make_decoder(loader, checkpoint.config)


def load_draft(checkpoint: Checkpoint, target_vocab_size: int, settings: Settings) -> Decoder:
    """A draft model gets the target's size of vocabulary, and `quantization=` is not for it."""
    from minillm.speculation.draft_checkpoint import DraftLoader

    config = checkpoint.config
    loader = make_loader(open_weights(checkpoint, settings), config, settings, quantization=None)
    if config.vocab_size != target_vocab_size:
        loader = DraftLoader(loader, stored_vocab_size=config.vocab_size)
        config = replace(config, vocab_size=target_vocab_size)
    return make_decoder(loader, config)


def open_weights(checkpoint: Checkpoint, settings: Settings) -> Weights:
    """Where the tensors come from. None of them is read yet."""
    if settings.options.load_format != "dummy":
        return checkpoint.open_weights(settings.device, settings.dtype)
    weights = RandomWeights(checkpoint.folder, settings.device, settings.dtype)
    if checkpoint.config.experts:
        # If attention's output drowned the embeddings, all of a text would go to a few experts.
        weights.embedding_spread = 1.0
    return weights


def make_loader(
    weights: Weights, config: ModelConfig, settings: Settings, quantization: str | None
) -> Loader:
    """How the matrices are stored: as they are, packed for a CPU, or quantised."""
    store = pack if settings.packing else DenseMatrix
    if not (quantization or config.quantization):
        return Loader(weights, store)
    from minillm.quantization.loader import quantizing_loader

    for_cpu_products = settings.device.type == "cpu" and not settings.options.has_own_product
    return quantizing_loader(weights, store, config, quantization, for_cpu_products)


def make_decoder(loader: Loader, config: ModelConfig) -> Decoder:
    if config.experts is None:
        return Decoder(loader, config)
    from minillm.experts.block import experts_or_mlp

    return Decoder(loader, config, experts_or_mlp)


def load_tokenizer(checkpoint: Checkpoint, options: Options) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    return Tokenizer(checkpoint.tokenizer_folder, options.trust_special_tokens)
