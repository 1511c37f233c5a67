"""Log-probabilities of the raw logits, for sampled tokens and for the prompt.

The two `launch` functions start the device's work and return an iterator with one entry for each
position. It is to be read only once the device has done that work.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.engine import Chunk
from minillm.outputs import Logprob, TopLogprobs
from minillm.runner.step import Activations, Step
from minillm.runner.transfer import download, upload

POSITIONS_AT_ONCE = 128  # a long prompt is scored in slices, so its logits never all exist


class LogprobTensors(NamedTuple):
    """On their way to the host. Column 0 is the chosen token, and the likeliest follow."""

    token_ids: Tensor  # [positions, 1 + top]
    logprobs: Tensor  # [positions, 1 + top]
    ranks: Tensor  # [positions]: of the chosen token


def launch_sampled_logprobs(
    chunks: list[Chunk], logits: Tensor, token_ids: Tensor
) -> Iterator[TopLogprobs]:
    wanted: list[int] = []  # indices into the logits
    nums_top: list[int] = []
    start = 0
    for chunk in chunks:
        num_sampled = len(chunk.sampled)
        num_top = chunk.request.params.logprobs
        if num_top is not None:
            wanted += range(start, start + num_sampled)
            nums_top += [num_top] * num_sampled
        start += num_sampled
    if not wanted:
        return iter(())
    indices = upload(wanted, logits.device)
    chosen = token_ids[indices].clamp(min=0)  # the host drops those after a rejected draft
    return launch_in_slices(lambda part: logits[indices[part]], chosen, nums_top)


def launch_prompt_logprobs(
    chunks: list[Chunk], step: Step, activations: Activations
) -> Iterator[TopLogprobs]:
    wanted: list[int] = []  # indices into the step's tokens
    next_token_ids: list[int] = []
    nums_top: list[int] = []
    start = 0
    for chunk in chunks:
        scored = chunk.scored
        if scored:
            wanted += [start + position - chunk.start for position in scored]
            next_token_ids += chunk.request.token_ids[scored.start + 1 : scored.stop + 1]
            nums_top += [chunk.request.params.prompt_logprobs or 0] * len(scored)
        start += chunk.end - chunk.start
    if not wanted:
        return iter(())
    indices = upload(wanted, step.state.device)

    def logits_of(part: slice) -> Tensor:
        return step.logits_at(indices[part], activations.hidden, activations.all_logits)

    return launch_in_slices(logits_of, upload(next_token_ids, step.state.device), nums_top)


def launch_in_slices(
    logits_of: Callable[[slice], Tensor], chosen: Tensor, nums_top: list[int]
) -> Iterator[TopLogprobs]:
    slices = []
    for start in range(0, len(nums_top), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        slices.append(compute_logprobs(logits_of(part), chosen[part], max(nums_top[part])))
    return read_logprobs(slices, nums_top)


def compute_logprobs(logits: Tensor, chosen: Tensor, num_top: int) -> LogprobTensors:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)  # [positions, vocabulary]
    chosen = chosen[:, None].long()
    token_ids = torch.cat([chosen, logits.topk(num_top).indices], dim=1)
    ranks = (logits > logits.gather(1, chosen)).sum(-1, dtype=torch.int32) + 1
    return LogprobTensors(
        download(token_ids), download(logprobs.gather(1, token_ids)), download(ranks)
    )


def read_logprobs(slices: list[LogprobTensors], nums_top: list[int]) -> Iterator[TopLogprobs]:
    """A slice has as many columns as any of its positions wants, so each takes only its own."""
    each_num_top = iter(nums_top)
    for part in slices:
        columns = (part.token_ids.tolist(), part.logprobs.tolist(), part.ranks.tolist())
        for token_ids, logprobs, chosen_rank in zip(*columns, strict=True):
            entries = {token_ids[0]: Logprob(logprobs[0], chosen_rank)}
            for rank in range(1, next(each_num_top) + 1):
                entries.setdefault(token_ids[rank], Logprob(logprobs[rank], rank))
            yield entries


def any_is_nan(positions: list[TopLogprobs]) -> bool:
    """One NaN or +inf among a position's logits makes all of its logprobs NaN."""
    return any(math.isnan(entry.logprob) for each in positions for entry in each.values())
