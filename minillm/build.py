"""From a model's name and the options to a running engine: choose, load, size, capture."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from minillm.devices import pick_device
from minillm.engine import Limits
from minillm.engine.engine import Engine
from minillm.engine.intake import Intake
from minillm.engine.interfaces import DrafterLike, EditorLike
from minillm.loading import find_checkpoints, load, load_draft, load_tokenizer
from minillm.model.config import ModelConfig
from minillm.model.decoder import Decoder
from minillm.ops import Ops
from minillm.options import Options
from minillm.runner import memory
from minillm.runner.graphs import Graphs
from minillm.runner.rows import RequestRows
from minillm.runner.runner import Runner
from minillm.runner.shapes import DecodeLimits, all_shapes
from minillm.runner.step import Step
from minillm.runner.transfer import running_on
from minillm.settings import Settings, choose_settings
from minillm.sizing import Memory, blocks_per_context, settle_limits
from minillm.text.tokenizer import Tokenizer

logger = logging.getLogger("minillm")


class Built(NamedTuple):
    engine: Engine[Runner]
    settings: Settings  # what was chosen for it
    memory_account: str  # in words, for `LLM.describe`


def build(model: str | os.PathLike[str], options: Options) -> Built:
    device = pick_device(options.device)  # a wrong one should not wait for a download
    checkpoints = find_checkpoints(model, options)
    target, *drafts = checkpoints  # there is a draft model only with speculation
    config = target.config
    settings = choose_settings(options, device, [each.config for each in checkpoints])
    tokenizer = load_tokenizer(target, options)

    with running_on(device):
        models = [load(target, settings)]
        models += [load_draft(draft, config.vocab_size, settings) for draft in drafts]
        limits, account = settle_limits(options, measure(models, settings), config.default_context)
        runner, drafter = make_runner(models, settings, limits)
    engine = make_engine(runner, drafter, tokenizer, settings, limits)
    return Built(engine, settings, account)


# The device's side.


def make_runner(
    models: list[Decoder],  # the model, and then any draft model
    settings: Settings,
    limits: Limits,
    ops_for: Callable[[ModelConfig], Ops] | None = None,  # if not the settings' own
) -> tuple[Runner, DrafterLike | None]:
    options = settings.options
    device = settings.device
    for model in models:
        model.set_context(limits.max_model_len)  # here, so that a rehearsal counts the tables
    vocab_size = models[0].config.vocab_size
    state = RequestRows(limits, vocab_size, device)
    most_logits = most_logits_for(options, limits)
    logits = torch.empty(most_logits, vocab_size, dtype=settings.dtype, device=device)

    def make_step(model: Decoder, step_class: Callable[..., Step]) -> Step:
        """Each model has ops and a KV cache of its own. They share the rows and the logits."""
        ops = (ops_for or settings.ops_for)(model.config)
        caches = memory.make_caches(model, limits, settings.cache_dtype)
        return step_class(model, ops, caches, state, logits, options.gather_before_matmul)

    step = make_step(models[0], step_class_for(settings))
    graphs = make_graphs(step, decode_limits_for(options, limits), settings, limits)
    runner = Runner(graphs, settings.finds_cohorts)
    speculation = options.speculation()
    if not speculation:
        return runner, None
    from minillm.speculation.drafter import make_drafter

    drafter = make_drafter(
        speculation,
        limits,
        state,
        proposer=options.proposer,
        make_draft_step=partial(make_step, models[-1]),
        with_graphs=settings.graphs.is_on,
        runs_ahead=settings.drafting_ahead.is_on,
    )
    return runner, drafter


def make_graphs(
    step: Step, decode_limits: DecodeLimits, settings: Settings, limits: Limits
) -> Graphs:
    """If graphs are off it captures none, and every step then runs eagerly."""
    graphs = Graphs(step, decode_limits, is_alone=settings.options.tensor_parallel_size == 1)
    if settings.graphs:
        budget = limits.max_num_batched_tokens
        shapes = all_shapes(decode_limits, budget, settings.prefill_sizes, settings.finds_cohorts)
        graphs.capture(shapes)
        graphs.warm_up(prompt_lens=[max(decode_limits) + 1])  # the shortest that is no decode
    return graphs


def most_logits_for(options: Options, limits: Limits) -> int:
    """The most tokens that one step samples."""
    most_logits = limits.max_num_seqs
    if speculation := options.speculation():
        most_drafting = speculation.most_drafting(limits.max_num_seqs)
        # Each draft has logits. Even with none, a draft model's graphs need two for a sequence.
        most_logits += most_drafting * max(speculation.num_speculative_tokens, 1)
    return most_logits


def decode_limits_for(options: Options, limits: Limits) -> DecodeLimits:
    """Every sequence may decode one token, and with speculation a few may verify drafts too."""
    decode_limits = {1: limits.max_num_seqs}
    if speculation := options.speculation():
        most_drafting = speculation.most_drafting(limits.max_num_seqs)
        decode_limits.setdefault(1 + speculation.num_speculative_tokens, most_drafting)
    return decode_limits


def step_class_for(settings: Settings) -> Callable[..., Step]:
    speculation = settings.options.speculation()
    if not (speculation and settings.drafting_ahead):
        return Step
    from minillm.speculation.ahead import StepAhead

    return partial(StepAhead, config=speculation)


# The host's side.


def make_engine(
    runner: Runner,
    drafter: DrafterLike | None,
    tokenizer: Tokenizer | None,
    settings: Settings,
    limits: Limits,
) -> Engine[Runner]:
    config = runner.config
    options = settings.options
    if any(rope.is_long_for(limits.max_model_len) for rope in config.ropes.values()):
        logger.warning(
            f"With max_model_len over {config.default_context}, every request gets LongRoPE's "
            "long factors, which suit short texts less well"
        )

    eos_ids = set(config.eos_token_ids) | (tokenizer.eos_ids if tokenizer else set())
    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=config.vocab_size,
        eos_ids=eos_ids,
        max_model_len=limits.max_model_len,
        seed=options.seed,
        make_editor=partial(make_editor, runner.step, tokenizer, eos_ids),
    )
    return Engine(
        runner,
        intake,
        limits,
        runs_ahead=settings.running_ahead.is_on,
        drafter=drafter,
        window=None if "full_attention" in config.layer_types else config.window,
        scheduler_cls=options.scheduler_cls,
        block_pool_cls=options.block_pool_cls,
    )


def make_editor(step: Step, tokenizer: Tokenizer | None, eos_ids: set[int]) -> EditorLike:
    from minillm.constraints.editor import Editor

    return Editor(step, tokenizer, eos_ids)


# What memory there is for the pool, and what the rest needs. sizing.py then shares it out.


def measure(models: list[Decoder], settings: Settings) -> Memory:
    measure_device = measure_gpu if settings.device.type == "cuda" else measure_cpu
    return measure_device(models, settings)


def measure_gpu(models: list[Decoder], settings: Settings) -> Memory:
    if not settings.graphs:
        # A rehearsal runs on made-up tokens, which a user's op expects only in a capture.
        with_own_ops = replace(settings.options, ops=None, attention_backend="auto")
        settings = replace(settings, options=with_own_ops)
    meter = memory.PeakMeter(settings.device)

    def working_bytes(limits: Limits) -> int | None:
        return memory.rehearse(partial(make_runner, models, settings, limits), limits, meter)

    return Memory(
        on_gpu=True,
        free_bytes=meter.free_at_start,
        block_bytes=block_bytes(models, settings),
        working_bytes=working_bytes,
    )


def measure_cpu(models: list[Decoder], settings: Settings) -> Memory:
    """A CPU's pool is small beside its memory, so only the requests' rows are counted."""

    def working_bytes(limits: Limits) -> int:
        row_length = models[0].config.vocab_size + limits.max_model_len + blocks_per_context(limits)
        return limits.max_num_seqs * row_length * torch.int32.itemsize

    return Memory(
        on_gpu=False,
        free_bytes=memory.free_bytes(settings.device),
        block_bytes=block_bytes(models, settings),
        working_bytes=working_bytes,
    )


def block_bytes(models: list[Decoder], settings: Settings) -> int:
    each = [memory.bytes_per_token(model.config, settings.cache_dtype) for model in models]
    return settings.options.block_size * sum(each)
