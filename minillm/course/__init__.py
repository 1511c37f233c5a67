"""What the lessons need beside the engine: a model, checks, and figures.

Import this before transformers. Without a GPU it turns on Triton's interpreter, which has to be
chosen before anything imports Triton.
"""

from minillm.course.exercises import Mistake, check
from minillm.course.invariant import Reference
from minillm.course.recorded import recorded
from minillm.course.setup import DEVICE, HAS_GPU, HAS_TRITON, load, model_name, prepare_process
from minillm.course.source import show_source
from minillm.course.tiny import tiny_model

prepare_process()

__all__ = [
    "DEVICE",
    "HAS_GPU",
    "HAS_TRITON",
    "Mistake",
    "Reference",
    "check",
    "load",
    "model_name",
    "recorded",
    "show_source",
    "tiny_model",
]
