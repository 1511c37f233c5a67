"""Two calls that act on the whole GPU, and so would spoil another engine's capture of a graph."""

import torch

from minillm.runner.recorder import ONE_CAPTURE_AT_A_TIME
from minillm.runner.runner import Runner


def wait_for_device(runner: Runner) -> None:
    if runner.is_gpu:
        with ONE_CAPTURE_AT_A_TIME:
            torch.cuda.synchronize(runner.device)


def release_unused_memory(runner: Runner) -> None:
    if runner.is_gpu:
        with ONE_CAPTURE_AT_A_TIME:
            torch.cuda.empty_cache()
