"""A worker's process. It reads rank 0's messages from its standard input, until that ends."""

import logging
import os
import pickle
import shutil
import sys
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import FileStore

from minillm.build import make_graphs
from minillm.children import parent_has_ended
from minillm.engine import Chunk, Request
from minillm.parallel.group import Group
from minillm.parallel.loading import least_free_bytes, load_part
from minillm.parallel.meeting import Meeting, describe_error
from minillm.parallel.ops import with_all_reduce, with_inputs_of_rank_0
from minillm.parallel.split import Split
from minillm.parallel.watchdog import Watchdog
from minillm.runner.cohorts import Cohort
from minillm.runner.graphs import Graphs
from minillm.runner.memory import make_caches
from minillm.runner.rows import Patch, RequestRows
from minillm.runner.step import Step
from minillm.runner.transfer import running_on


class Worker:
    """It has block tables and its share of the KV cache, but no tokens and no logits."""

    def __init__(self, graphs: Graphs, group: Group) -> None:
        self.graphs = graphs
        self.step = graphs.step
        self.group = group

    def run(
        self,
        spans: list[tuple[int, int, int, int]],  # for each chunk: row, start, end, tokens sampled
        new_tables: dict[int, list[int]],  # by row
        cohorts: list[Cohort],
        is_constrained: bool,
    ) -> None:
        self._write_block_tables(new_tables)
        chunks = [
            Chunk(request_in(row), start, end, range(0), sampled=range(end - num_sampled, end))
            for row, start, end, num_sampled in spans
        ]
        # A constrained step has graphs of its own, which every rank must capture at the same time.
        self.graphs.run(chunks, cohorts, edit_nothing if is_constrained else None)

    def copy_weight(self, name: str, own_part: Tensor) -> None:
        self.step.model.copy_weights({name: own_part})

    def sleep(self) -> None:
        self._wait_for_device()
        self.graphs.sleep()
        torch.cuda.empty_cache()

    def wake_up(self) -> None:
        self.graphs.wake_up()

    def answer(self) -> None:
        """Tell rank 0 that everything so far is done."""
        self._wait_for_device()
        self.group.all_agree()

    def _write_block_tables(self, tables: dict[int, list[int]]) -> None:
        """Whole ones, by row, since a worker is given no plans to take the changes from."""
        state = self.step.state
        width = state.block_tables.shape[1]
        patches = [Patch(row, 0, blocks[:width]) for row, blocks in tables.items()]
        state.write(state.block_tables, patches)

    def _wait_for_device(self) -> None:
        if self.step.state.device.type == "cuda":
            torch.cuda.synchronize()


@cache
def request_in(row: int) -> Request:
    return Request("of rank 0", [], max_len=0, row=row)


def edit_nothing(*_: object) -> None:
    """A worker has no scores."""


def receive() -> Any:
    return pickle.load(sys.stdin.buffer)


def serve(meeting: Meeting) -> NoReturn:
    """The start mirrors start.py's, which sends each thing as soon as it is settled."""
    device, num_threads = receive()
    torch.set_num_threads(num_threads)
    with running_on(device):
        group = Group(meeting, device, on_loopback=True)
        checkpoint, settings, own_all_reduce = receive()
        settings = replace(settings, device=device)
        model = load_part(checkpoint, Split(checkpoint.config, group.rank, group.size), settings)
        least_free_bytes(meeting, group, device)

        limits, decode_limits = receive()
        model.set_context(limits.max_model_len)
        ops = with_all_reduce(settings.ops_for(model.config), group, own_all_reduce)
        step = Step(
            model,
            with_inputs_of_rank_0(ops, group),
            make_caches(model, limits, settings.cache_dtype),
            RequestRows(limits, model.config.vocab_size, device),
            logits_buffer=torch.empty(0, device=device),  # so the step ends after the last layer
        )
        worker = Worker(make_graphs(step, decode_limits, settings, limits), group)
        meeting.gather()  # every rank is ready
        while True:
            method, *arguments = receive()
            getattr(worker, method)(*arguments)


def main() -> NoReturn:
    store_path = Path(sys.argv[1])
    rank = int(sys.argv[2])
    size = int(sys.argv[3])
    timeout = float(sys.argv[4])
    parent = int(sys.argv[5])

    def find_failure() -> str | None:
        # The pipe would show it too, but only when this process next reads from it.
        return "rank 0 has ended" if parent_has_ended(parent) else None

    def leave(reason: str) -> NoReturn:
        try:
            if find_failure():
                shutil.rmtree(store_path.parent, ignore_errors=True)
            else:
                meeting.report(reason)
        finally:
            os._exit(1)  # an orderly exit could wait for a collective that will never end

    logging.getLogger("minillm").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    watchdog = Watchdog(timeout, find_failure, lambda: leave(f"rank {rank}: {watchdog.failure}"))
    meeting = Meeting(FileStore(str(store_path), -1), rank, size, watchdog)
    try:
        serve(meeting)
    except EOFError as error:
        raise watchdog.lost_contact(error) from None
    except Exception as error:
        if not isinstance(error, ValueError):  # whose message is all that there is to say
            traceback.print_exc()
        leave(describe_error(rank, error))


if __name__ == "__main__":
    main()
