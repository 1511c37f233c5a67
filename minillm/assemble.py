"""From a model's name and the options to a running engine."""

import dataclasses
import logging
import os
from pathlib import Path

import torch

from minillm.engine.engine import Engine
from minillm.engine.intake import Intake
from minillm.model.config import ModelConfig, read_config
from minillm.model.decoder import Decoder
from minillm.model.files import find_model
from minillm.model.loader import Loader
from minillm.model.weights import RandomWeights, Weights
from minillm.ops import Ops
from minillm.ops.attention import Attention
from minillm.ops.kv_cache import FP8
from minillm.ops.matrix import DenseMatrix
from minillm.ops.output_cache import OutputCache
from minillm.ops.packing import pack
from minillm.ops.table import TORCH_OPS, make_ops
from minillm.ops.triton_support import why_no_triton
from minillm.options import Options
from minillm.runner.memory import make_caches, settle_limits
from minillm.runner.rows import RequestRows
from minillm.runner.runner import Runner
from minillm.runner.step import Step
from minillm.runner.stepper import Stepper
from minillm.runner.transfer import running_on
from minillm.speculation.draft_checkpoint import DraftLoader, check_same_tokenizer
from minillm.speculation.draft_model import DraftModel
from minillm.speculation.drafter import Drafter
from minillm.speculation.lookup import PromptLookup
from minillm.text.tokenizer import Tokenizer
from minillm_kernels.card import card_of

logger = logging.getLogger("minillm")
CACHED_OUTPUT_ROWS = 512  # enough for any decode step of the default sizes


class Toolkit:
    """What will compute an engine's steps, decided from the options before weights are read."""

    def __init__(self, options: Options, config: ModelConfig) -> None:
        self.options = options
        self.device = device = options.pick_device()
        self.dtype = options.pick_dtype(device, overflows_float16=config.family.overflows_float16)
        self.cache_dtype = self.dtype if options.kv_cache_dtype == "auto" else FP8
        on_gpu = device.type == "cuda"

        self.use_triton = options.kernels == "triton" or (options.kernels == "auto" and on_gpu)
        if self.use_triton and (why := why_no_triton(device, self.dtype)):
            if options.kernels == "triton":
                raise ValueError(f"kernels='triton' cannot run here: {why}")
            logger.warning(f"Using PyTorch's operations, which are slower: {why}")
            self.use_triton = False
        self.fp8_in_torch = self.cache_dtype == FP8 and not card_of(device).has_fp8

        self.attention = Attention(options.attention_backend, allow_triton=self.use_triton)
        needed = frozenset(["prefix", "fp8_cache"] if self.cache_dtype == FP8 else ["prefix"])
        backend, declined = self.attention.choose(needed, device, self.dtype)
        if on_gpu and self.use_triton and "triton" in declined:
            logger.warning(f"Using PyTorch's attention, which is slower: {declined['triton']}")

        # PyTorch's twins read values on the host, which a graph cannot do. A user's op may too.
        can_capture = on_gpu and self.use_triton and backend == "triton"
        asked = options.enforce_eager is False
        self.use_graphs = can_capture and (asked or not (options.enforce_eager or options.ops))
        if asked and on_gpu and not can_capture:
            logger.warning("Running eagerly: graphs need Triton's kernels and its attention")

    def make_ops(self, config: ModelConfig) -> Ops:
        ops = TORCH_OPS
        if self.use_triton:
            from minillm.ops.triton_table import triton_ops

            ops = triton_ops(products=self.device.type == "cuda", cache_write=not self.fp8_in_torch)
        return make_ops(
            dataclasses.replace(ops, attention=self.attention),
            output_cache=OutputCache(CACHED_OUTPUT_ROWS) if self.options.cache_outputs else None,
            replaced=self.options.ops or {},
            gemma=config.family.gemma_norms,
        )

    def load(self, folder: Path, config: ModelConfig, target: ModelConfig) -> Decoder:
        source = RandomWeights if self.options.load_format == "dummy" else Weights
        weights = source(folder, self.device, self.dtype)
        packs = self.device.type == "cpu" and self.dtype == torch.float32
        packs = packs and not {"linear", "norm_linear"} & set(self.options.ops or {})
        loader = Loader(weights, pack if packs else DenseMatrix)
        if config.vocab_size != target.vocab_size:
            loader = DraftLoader(weights, loader.store, config.vocab_size)
            config = dataclasses.replace(config, vocab_size=target.vocab_size)
        return Decoder(loader, config, self.options.max_model_len or target.max_positions)

    def make_stepper(self, step: Step, widths: dict[int, int]) -> Stepper:
        stepper = Stepper(step, widths)
        if self.use_graphs:
            stepper.capture_graphs(decode_only=step.drafts_only)
            stepper.warm_up()
        return stepper


def assemble(model: str | os.PathLike[str], options: Options) -> Engine:
    options.pick_device()  # a wrong one should not wait for a download
    wants_weights = options.load_format != "dummy"
    folder = find_model(model, weights=wants_weights)
    config = read_config(folder)
    toolkit, speculation = Toolkit(options, config), options.speculation()
    if (options.max_model_len or 0) > config.max_positions:
        raise ValueError(
            f"max_model_len={options.max_model_len}, but the model has only "
            f"{config.max_positions} positions"
        )
    tokenizer = None if options.skip_tokenizer_init else Tokenizer(folder)
    checkpoints = [(folder, config)]
    if speculation and speculation.model:
        draft_folder = find_model(speculation.model, weights=wants_weights)
        draft_config = read_config(draft_folder)
        check_same_tokenizer(folder, draft_folder, config.vocab_size, draft_config.vocab_size)
        checkpoints.append((draft_folder, draft_config))

    with running_on(toolkit.device):
        models = [toolkit.load(*checkpoint, target=config) for checkpoint in checkpoints]
        limits = settle_limits(options, models, toolkit.cache_dtype)
        state = RequestRows(limits, config.vocab_size, toolkit.device)
        steps = [
            Step(
                m,
                toolkit.make_ops(m.config),
                make_caches(m, limits, toolkit.cache_dtype),
                state,
                options.gather_before_matmul,
            )
            for m in models
        ]
        widths, proposer = {1: limits.max_num_seqs}, options.proposer
        if speculation:
            drafting = min(speculation.disable_by_batch_size, limits.max_num_seqs)
            widths.setdefault(speculation.num_speculative_tokens + 1, drafting)
            if speculation.method == "ngram":
                proposer = PromptLookup(
                    speculation.prompt_lookup_max, speculation.prompt_lookup_min
                )
            elif speculation.method == "draft_model":
                steps[1].drafts_only = True
                stepper = toolkit.make_stepper(steps[1], {1: drafting, 2: drafting})
                proposer = DraftModel(stepper, limits)
        runner = Runner(toolkit.make_stepper(steps[0], widths))
    eos_ids = set(config.eos_token_ids) | (tokenizer.eos_ids if tokenizer else set())
    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=config.vocab_size,
        eos_ids=eos_ids,
        max_model_len=limits.max_model_len,
        seed=options.seed,
    )
    ahead = runner.is_gpu if options.async_scheduling is None else options.async_scheduling
    drafter = (
        Drafter(proposer, speculation, config.vocab_size) if speculation and proposer else None
    )
    return Engine(
        runner,
        intake,
        limits,
        runs_ahead=ahead,
        drafter=drafter,
        scheduler_cls=options.scheduler_cls,
        block_pool_cls=options.block_pool_cls,
    )
