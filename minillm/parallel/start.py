"""From the options to an engine that is one of several ranks. It follows `minillm.build.build`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import cloudpickle
import torch

from minillm import build, loading
from minillm.build import Built
from minillm.devices import pick_device
from minillm.model.checkpoint import Checkpoint
from minillm.model.config import ModelConfig
from minillm.ops import Ops
from minillm.options import Options
from minillm.parallel import torchrun
from minillm.parallel.group import Group
from minillm.parallel.leader import Leader, threads_per_rank
from minillm.parallel.loading import least_free_bytes, load_part
from minillm.parallel.meeting import Meeting, describe_error
from minillm.parallel.ops import with_all_reduce, with_inputs_of_rank_0, with_samples_of_rank_0
from minillm.parallel.processes import Workers
from minillm.parallel.runner import interrupt_put_off
from minillm.parallel.split import Split
from minillm.runner.runner import Runner
from minillm.runner.transfer import running_on
from minillm.settings import Choice, Settings, choose_settings
from minillm.sizing import settle_limits

logger = logging.getLogger("minillm")
DEFAULT_TIMEOUT_SECONDS = 120


def build_in_parallel(model: str | os.PathLike[str], options: Options) -> Built:
    size = options.tensor_parallel_size
    timeout = options.distributed_timeout_seconds or DEFAULT_TIMEOUT_SECONDS
    if options.batch_invariant:
        raise ValueError(
            "batch_invariant=True cannot be honoured with tensor_parallel_size: an all-reduce "
            "sums in an order that depends on the size of the batch"
        )
    if torchrun.gives_the_ranks(options):
        torchrun.check_launch(size)
        device = torchrun.own_device(options.device)
        checkpoints = find_checkpoints(model, options)
        meeting = torchrun.meet(size, timeout)
        with stopping_all_on_error(meeting), running_on(device):
            return build_rank(checkpoints, options, device, meeting, workers=None)

    check_ops_can_be_sent(options)
    devices = pick_devices(options.device, size)
    checkpoints = find_checkpoints(model, options)
    workers = Workers(size, timeout)
    with stopping_all_on_error(workers.meeting), running_on(devices[0]):
        # A Ctrl-C inside Popen would lose the new process, and nothing could end it.
        with interrupt_put_off():
            workers.start()
        for rank in workers.processes:
            workers.send(rank, (devices[rank], threads_per_rank(devices[rank], size)))
        return build_rank(checkpoints, options, devices[0], workers.meeting, workers)


def build_rank(
    checkpoints: list[Checkpoint],
    options: Options,
    device: torch.device,
    meeting: Meeting,
    workers: Workers | None,  # None under torchrun, where every rank runs this function
) -> Built:
    """Workers are sent each thing as it is settled. Ranks from torchrun each settle it."""
    target, *drafts = checkpoints
    split = Split(target.config, meeting.rank, meeting.size)
    tokenizer = loading.load_tokenizer(target, options)
    # The ranks' MLPs may differ in width, but all must choose the same graphs.
    first_config = Split(target.config, 0, meeting.size).config
    settings = choose_settings(options, device, [first_config, *(each.config for each in drafts)])
    group = Group(meeting, device, on_loopback=workers is not None)
    settings = settings_for_rank(settings, group, has_workers=workers is not None)
    own_all_reduce = (options.ops or {}).get("all_reduce")
    if workers:
        with meeting.watchdog.watching(meeting.patience):
            workers.send_to_all((target, settings_for_worker(settings), own_all_reduce))
    else:
        torchrun.check_all_are_alike(meeting, settings, target.config)

    # A draft model is small, and all-reduces would only slow it down, so it is not split.
    models = [load_part(target, split, settings)]
    models += [loading.load_draft(draft, target.config.vocab_size, settings) for draft in drafts]
    free_bytes = least_free_bytes(meeting, group, device)
    # A rehearsal's all-reduce does nothing, so a rank can rehearse without the others.
    memory = replace(build.measure(models, settings), free_bytes=free_bytes)
    if not workers:
        memory = torchrun.with_agreed_need(memory, meeting)
    limits, account = settle_limits(options, memory, target.config.default_context)
    if workers:
        workers.send_to_all((limits, build.decode_limits_for(options, limits)))

    def ops_for(config: ModelConfig) -> Ops:
        ops = settings.ops_for(config)
        if not workers:
            ops = with_samples_of_rank_0(ops, group)
        if config is not split.config:  # a draft model's
            return ops
        ops = with_all_reduce(ops, group, own_all_reduce)
        return with_inputs_of_rank_0(ops, group) if workers else ops

    with meeting.watchdog.watching(meeting.patience):
        plain_runner, drafter = build.make_runner(models, settings, limits, ops_for)
    meeting.gather()  # every rank is ready
    if workers:
        runner: Runner = Leader(plain_runner.graphs, group, split, workers)
    else:
        runner = torchrun.Peer(plain_runner.graphs, group, split)
        if drafter is not None:
            # A draft model's graphs hold broadcasts, and NCCL cannot end until they are let go.
            group.watchdog.stops.insert(0, drafter.sleep)
    engine = build.make_engine(runner, drafter, tokenizer, settings, limits)
    return Built(engine, settings, account)


def find_checkpoints(model: str | os.PathLike[str], options: Options) -> list[Checkpoint]:
    # Making a split raises if the size does not suit the model, and needs no weights for that.
    Split(loading.find_config(model, options), rank=0, size=options.tensor_parallel_size)
    return loading.find_checkpoints(model, options)


def pick_devices(asked: str | torch.device, size: int) -> list[torch.device]:
    """One for each rank. A card that is named by its number is shared by all."""
    device = pick_device(asked)
    if device.type == "cpu" or str(asked) not in ("auto", "cuda"):
        return [device] * size
    if torch.cuda.device_count() < size:
        raise ValueError(
            f"tensor_parallel_size={size} needs as many GPUs, but PyTorch sees "
            f"{torch.cuda.device_count()}. To try it out, pass device='cpu', or device='cuda:0' "
            "for ranks that share that card"
        )
    return [torch.device("cuda", index) for index in range(size)]


def check_ops_can_be_sent(options: Options) -> None:
    for name, function in (options.ops or {}).items():
        try:
            cloudpickle.dumps(function)
        except Exception as error:  # whatever it refers to may raise anything
            raise ValueError(
                f"with tensor_parallel_size, ops[{name!r}] must be sent to the workers, but it "
                f"cannot be ({error}). Define it in a module that they can import"
            ) from None


@contextmanager
def stopping_all_on_error(meeting: Meeting) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        reason = describe_error(meeting.rank, error)
        with suppress(RuntimeError):  # torchrun's store may have gone with its host
            meeting.report(reason)
        meeting.close(reason)
        raise


def settings_for_rank(settings: Settings, group: Group, has_workers: bool) -> Settings:
    graphs = settings.graphs
    if settings.device.type == "cuda" and not group.uses_nccl:
        graphs = Choice(False, "ranks that share a card sum on the host, which no graph can hold")
        logger.warning(
            f"Ranks share a card, so they sum through gloo and have no graphs. That is slow, and "
            f"for trying things out: rank {group.rank} is on {settings.device}. To give each rank "
            "a card, leave out `device` and set CUDA_VISIBLE_DEVICES"
        )
    ops = dict(settings.options.ops or {})
    how = "NCCL" if group.uses_nccl else "gloo"
    if ops.pop("all_reduce", None):
        how = "your own all-reduce"
    whose = "with workers of its own" if has_workers else "from torchrun"
    return replace(
        settings,
        options=replace(settings.options, ops=ops),
        graphs=graphs,
        drafting_ahead=Choice(False, "every rank needs exact positions"),
        ranks=f"rank {group.rank} of {group.size}, {whose}, summing by {how}. "
        "The matrices and the memory below are this rank's",
    )


def settings_for_worker(settings: Settings) -> Settings:
    """Only rank 0 schedules and drafts, so the user's parts for that are not pickled or sent."""
    options = replace(
        settings.options,
        scheduler_cls=Options.scheduler_cls,
        block_pool_cls=Options.block_pool_cls,
        proposer=None,
        speculative_config=None,
    )
    return replace(settings, options=options)
