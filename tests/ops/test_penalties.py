import pytest
import torch

from minillm import SamplingParams
from minillm.course import DEVICE
from minillm.course.invariant import penalised
from tests.twins import IMPLEMENTATIONS, assert_close, floats, ints, needs_triton, op, randn

NAMES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


def make_rows(implementation, requests, vocab):
    """Each request is (prompt, output, drafts). Every row starts with another request's state."""
    width = max(sum(map(len, request)) for request in requests)
    tokens = ints([[*p, *o, *d, *[3] * width][:width] for p, o, d in requests])
    prompt_lens = ints([len(p) for p, _, _ in requests])
    lengths = ints([len(p) + len(o) for p, o, _ in requests])
    mask = ints(torch.full((len(requests), -(-vocab // 32)), -1))
    counts = ints(torch.full((len(requests), vocab), 7))
    rows = ints(range(len(requests)))
    op(implementation, "bincount")(rows, tokens, prompt_lens, lengths, mask, counts)
    return mask, counts, tokens, lengths


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("vocab", [33, 4096, 50_257])
def test_matches_the_definition_with_drafts(implementation, vocab):
    edges = [token for token in (0, 31, 32, 4095, 4096, vocab - 1) if token < vocab]
    requests = [
        (edges * 300, [5, 5, 31], []),  # more tokens than one program counts
        ([1, 2], [2, vocab - 1], [9, 2, 9]),
        ([4], [6], [6]),
        ([8], [], [8]),
    ]
    settings = [(1.5, 0, 0), (0.8, 0.4, -0.3), (1, 0, 0), (1, 0, 2)]
    state = make_rows(implementation, requests, vocab)
    counts_before = state[1].clone()
    owners = [(row, n) for row in (3, 1, 0, 2) for n in range(len(requests[row][2]) + 1)]
    positions = ints([int(state[3][row]) - 1 + n for row, n in owners])
    logits = randn(len(owners), vocab)
    scores, rows = logits.clone(), ints([row for row, _ in owners])
    op(implementation, "apply_penalties")(scores, rows, positions, floats(settings), *state)
    for index, (row, num_drafts) in enumerate(owners):
        prompt, output, drafts = requests[row]
        params = SamplingParams(**dict(zip(NAMES, settings[row], strict=True)))
        expected = penalised(logits[index].cpu(), prompt, output + drafts[:num_drafts], params)
        assert_close(scores[index], expected)
    assert torch.equal(state[1], counts_before)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_bincount_leaves_other_rows(implementation):
    mask, counts = ints([[9], [9]]), ints(torch.full((2, 32), 9))
    known = ints([[0, 0, 0], [31, 4, 4]]), ints([1, 1]), ints([3, 3])
    op(implementation, "bincount")(ints([1]), *known, mask, counts)
    assert mask.tolist() == [[9], [-(2**31)]]
    assert counts.tolist() == [[9] * 32, [0] * 4 + [2] + [0] * 27]


@needs_triton
@pytest.mark.gpu
def test_a_logits_row_past_two_billion_elements():
    vocab, last = 151_936, 14_135
    state = make_rows("triton", [([7, vocab - 1], [9], [])], vocab)
    scores = torch.zeros(last + 1, vocab, device=DEVICE)
    scores[0] = scores[last] = logits = randn(vocab)
    rows, positions = ints([0] * (last + 1)), ints([2] * (last + 1))
    op("triton", "apply_penalties")(scores, rows, positions, floats([[2, 1, 1]]), *state)
    assert torch.equal(scores[last], scores[0]) and (scores[0] != logits).sum() == 3
    cutoffs = op("triton", "find_cutoffs")(scores, rows, floats([1]), floats([[0, 5, 1]]))
    seeds = ints([3], torch.int64)
    tokens = op("triton", "sample")(scores, cutoffs, rows, positions, floats([1]), seeds)
    assert cutoffs[last] == cutoffs[0] and tokens[last] == tokens[0]
