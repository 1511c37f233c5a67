"""Ranks that torchrun has started, on one host or several. Each runs the user's whole script.

So each has an engine of its own, and is given the same requests. Scheduling is deterministic, so
they all make the same plans, and none need be sent.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import count

import torch
import torch.distributed as dist

from minillm.devices import pick_device
from minillm.engine import Limits, Plan
from minillm.engine.interfaces import Constrain
from minillm.model.config import ModelConfig
from minillm.options import Options
from minillm.parallel.meeting import Meeting
from minillm.parallel.runner import RankRunner
from minillm.parallel.watchdog import Watchdog
from minillm.runner.rows import float_params
from minillm.runner.runner import Launched
from minillm.settings import Settings
from minillm.sizing import Memory

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
SHARED_OPTIONS = (
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "num_gpu_blocks_override",
    "gpu_memory_utilization",
)
ENGINE_NUMBERS = count()  # so that a script's second engine does not read the keys of its first


def gives_the_ranks(options: Options) -> bool:
    if options.distributed_executor_backend is None:
        return dist.is_torchelastic_launched()
    return options.distributed_executor_backend == "external_launcher"


def check_launch(size: int) -> None:
    missing = [name for name in VARIABLES if name not in os.environ]
    if missing:
        raise ValueError(
            "distributed_executor_backend='external_launcher' needs a launcher such as torchrun, "
            f"but {', '.join(missing)} are not set"
        )
    world_size = int(os.environ["WORLD_SIZE"])
    if world_size % size != 0:
        raise ValueError(
            f"tensor_parallel_size={size}, but torchrun has started {world_size} ranks, which "
            "is no multiple of it"
        )


def own_device(asked: str | torch.device) -> torch.device:
    if str(asked) not in ("auto", "cuda") or not torch.cuda.is_available():
        return pick_device(asked)
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank >= torch.cuda.device_count():
        raise ValueError(
            f"this host's rank {local_rank} needs a GPU of its own, but PyTorch sees "
            f"{torch.cuda.device_count()}. Start fewer ranks here, or pass device='cpu'"
        )
    return pick_device(f"cuda:{local_rank}")


@cache
def launcher_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def meet(size: int, timeout: float) -> Meeting:
    """Each `size` neighbouring ranks make one replica of the model."""
    replica, rank = divmod(int(os.environ["RANK"]), size)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"minillm/{restart}/{next(ENGINE_NUMBERS)}/{replica}"
    return Meeting(dist.PrefixStore(prefix, launcher_store()), rank, size, Watchdog(timeout))


def check_all_are_alike(meeting: Meeting, settings: Settings, config: ModelConfig) -> None:
    """Raises ValueError if the ranks differ in an option that changes what they exchange."""
    own = {name: getattr(settings.options, name) for name in SHARED_OPTIONS}
    own["model"] = [config.num_layers, config.hidden_size, config.num_heads, config.vocab_size]
    own["device"] = settings.device.type
    own["dtype"] = str(settings.dtype)
    own["enforce_eager"] = not settings.graphs
    own["async_scheduling"] = settings.running_ahead.is_on
    everyones = meeting.gather(own)
    differing = [name for name in own if any(each[name] != own[name] for each in everyones)]
    if differing:
        raise ValueError(f"every rank must make the same LLM, but they differ in {differing[0]}")


def with_agreed_need(memory: Memory, meeting: Meeting) -> Memory:
    """Each rank rehearses, and all go by the one that needs most, so they settle on one size."""

    def working_bytes(limits: Limits) -> int | None:
        needs = meeting.gather(memory.working_bytes(limits))
        return None if None in needs else max(needs)

    return replace(memory, working_bytes=working_bytes)


class Peer(RankRunner):
    def launch(
        self,
        plan: Plan,
        before_step: Callable[[Plan], None] | None,
        constrain: Constrain | None = None,
    ) -> Launched:
        own = checksum(plan, self.config.vocab_size, is_constrained=constrain is not None)
        if not self.group.all_agree(own):
            raise ValueError(
                "the ranks have different requests. Under torchrun, all the ranks of a replica "
                "must make the same calls, with the same prompts and parameters"
            )
        with self.together():  # a draft model's samples are shared too
            return super().launch(plan, before_step, constrain)


def checksum(plan: Plan, vocab_size: int, is_constrained: bool) -> int:
    """A hash of the step. Unchecked, ranks with different prompts would sum them without error."""
    spans = []
    for chunk in plan.chunks:
        request = chunk.request
        spans.append((request.row, chunk.start, chunk.end, len(chunk.sampled), *request.drafts))
    admitted = []
    for chunk in plan.admitted:
        request = chunk.request
        admitted.append((request.max_len, *float_params(request, vocab_size), *request.token_ids))
    # Numbers hash alike in every process. Halving leaves room to negate the result in an int64.
    return hash((is_constrained, *spans, *admitted)) // 2
