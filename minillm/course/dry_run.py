"""The engine without a model. Its scheduler and pool touch no tensors, so they need none."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import cast

import torch

from minillm.course.setup import LESSON_CONTEXT
from minillm.engine import BlockPool, Limits, Plan, Scheduler
from minillm.engine.engine import Engine
from minillm.options import Options
from minillm.runner.runner import Launched, Runner


class DryRunner:
    """Computes nothing, and samples token 0 wherever a token is due."""

    device = torch.device("cpu")
    config = SimpleNamespace(eos_token_ids=(), vocab_size=2**31)
    lm_head_rows = 0

    def on_device(self) -> AbstractContextManager[None]:
        return nullcontext()

    def launch(self, plan: Plan, proposer: object = None) -> Launched:
        token_ids = torch.zeros(sum(len(chunk.sampled) for chunk in plan.chunks), dtype=torch.int32)
        return Launched(plan.chunks, token_ids, iter(()), iter(()), None)


def dry_engine(
    *,
    num_blocks: int = 2048,
    block_size: int = 16,
    max_num_seqs: int = 32,
    max_num_batched_tokens: int = 8192,
    enable_prefix_caching: bool = True,
    scheduler_cls: type[Scheduler] = Scheduler,
    block_pool_cls: type[BlockPool] = BlockPool,
) -> Engine:
    """For prompts that are token ids. It makes the plans that an engine with a model would."""
    options = Options(  # which checks the arguments
        num_gpu_blocks_override=num_blocks,
        block_size=block_size,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        enable_prefix_caching=enable_prefix_caching,
        scheduler_cls=scheduler_cls,
        block_pool_cls=block_pool_cls,
    )
    limits = Limits(
        num_blocks=num_blocks,
        block_size=block_size,
        max_model_len=min(LESSON_CONTEXT, num_blocks * block_size),
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        enable_prefix_caching=enable_prefix_caching,
    )
    return Engine(options, limits, cast(Runner, DryRunner()), tokenizer=None, proposer=None)
