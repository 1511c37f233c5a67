"""The host's side: requests, the block pool, the scheduler and the loop. No tensors here."""

from minillm.engine.block_pool import BlockPool
from minillm.engine.plan import Chunk, Limits, Plan
from minillm.engine.request import Request
from minillm.engine.scheduler import Scheduler

__all__ = ["BlockPool", "Chunk", "Limits", "Plan", "Request", "Scheduler"]
