"""What every rank does before its first step: load its part, and see what memory is left."""

import torch

from minillm.loading import make_decoder, make_loader, open_weights
from minillm.model.checkpoint import Checkpoint
from minillm.model.decoder import Decoder
from minillm.parallel.group import Group
from minillm.parallel.meeting import Meeting
from minillm.parallel.slices import keep_own_slices
from minillm.parallel.split import Split
from minillm.runner.memory import free_bytes
from minillm.settings import Settings


def load_part(checkpoint: Checkpoint, split: Split, settings: Settings) -> Decoder:
    """As `minillm.loading.load`, but of the narrower model that is this rank's."""
    weights = open_weights(checkpoint, settings)
    keep_own_slices(split, weights)
    loader = make_loader(weights, split.config, settings, settings.options.quantization)
    return make_decoder(loader, split.config)


def least_free_bytes(meeting: Meeting, group: Group, device: torch.device) -> int:
    """Every rank keeps its heads of every block, so the fullest device sets the pool's size."""
    meeting.gather()  # a rank that shares this device may still be loading
    return min(meeting.gather(free_bytes(device) // group.num_sharing))
