import pytest
import torch

from tests.twins import IMPLEMENTATIONS, ints, op

pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def test_read_tokens(implementation):
    tokens, tables = ints(torch.arange(24).view(3, 8)), ints([[5, 1], [7, 2], [0, 9]])
    ids, slots = op(implementation, "read_tokens")(
        tokens, tables, ints([2, 2, 0]), ints([3, 4, 7]), 4
    )
    assert ids.tolist() == [19, 20, 7]
    assert slots.tolist() == [[0, 9, 1], [3, 0, 3]]


def test_commit_keeps_drafts_up_to_the_first_mismatch(implementation):
    # Each row has two committed tokens, then the drafts 5, 6 and 7. Row 4 is the spare.
    tokens, lengths = ints([[1, 2, 5, 6, 7, 0]] * 5), ints([2] * 5)
    counts = ints(torch.zeros(5, 10))
    all_right, second_wrong, plain, padding = [5, 6, 7, 7], [5, 9, 7, 3], [5], [4, 4]
    sampled = ints(all_right + second_wrong + plain + padding)
    starts, rows = ints([0, 4, 4, 8, 9, 9]), ints([3, 2, 0, 1, 4])  # row 2 is in mid-prompt
    kept = op(implementation, "commit")(sampled, starts, rows, tokens, lengths, counts)
    assert kept.tolist() == [5, 6, 7, 7, 5, 9, -1, -1, 5, -1, -1]
    assert lengths.tolist() == [4, 3, 2, 6, 2]
    for row, output in enumerate([[5, 9], [5], [], all_right, []]):
        assert tokens[row, 2 : 2 + len(output)].tolist() == output
        assert counts[row].tolist() == [output.count(token) for token in range(10)]
