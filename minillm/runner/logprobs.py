"""Log-probabilities of the raw logits, for sampled tokens and for the prompt."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.outputs import Logprob, TopLogprobs
from minillm.runner.transfer import download

ROWS_AT_ONCE = 128  # a long prompt is scored in slices, so its logits never all exist


class Scores(NamedTuple):
    """On their way to the host. Column 0 is the chosen token, and the likeliest follow."""

    token_ids: Tensor  # [rows, 1 + top]
    logprobs: Tensor  # [rows, 1 + top]
    ranks: Tensor  # [rows]: of the chosen token


def score(logits: Tensor, chosen: Tensor, top: int) -> Scores:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)  # [rows, vocabulary]
    token_ids = torch.cat([chosen[:, None].long(), logits.topk(top).indices], dim=1)
    ranks = (logits > logits.gather(1, token_ids[:, :1])).sum(-1, dtype=torch.int32) + 1
    return Scores(download(token_ids), download(logprobs.gather(1, token_ids)), download(ranks))


def read_scores(slices: list[Scores], tops: list[int]) -> Iterator[TopLogprobs]:
    """One dict for each row, with as many of the likeliest tokens as `tops` says for that row."""
    rows = (row for part in slices for row in zip(*(x.tolist() for x in part), strict=True))
    for (token_ids, logprobs, rank), top in zip(rows, tops, strict=True):
        entries = {token_ids[0]: Logprob(logprobs[0], rank)}
        for place in range(1, top + 1):
            entries.setdefault(token_ids[place], Logprob(logprobs[place], place))
        yield entries
