import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from minillm.course import HAS_GPU
from minillm.ops.noise import gumbel, random_bits
from tests.twins import IMPLEMENTATIONS, floats, ints, needs_triton, op, randn

both = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
# temperature, min_p, top_k, top_p
SETTINGS = [
    (1.0, 0, 0, 1),
    (0.7, 0, 5, 1),
    (1.3, 0, 0, 0.8),
    (1.0, 0.2, 0, 1),
    (2.0, 0.05, 9, 0.7),
    (1.0, 0, 1, 1),
    (1.0, 0, 4000, 1),
    (5.0, 0, 0, 0.95),
    (1.0, 1, 0, 1),
    (0.5, 0, 0, 1e-9),
]


def exact_probs(logits, temperature, min_p, top_k, top_p):
    """Through transformers' filters, in float64."""
    scores = logits.cpu().double()[None] / temperature
    scores = MinPLogitsWarper(min_p)(None, scores)
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]


def cutoffs(implementation, scores, settings):
    settings = floats(settings)
    temperatures, filters = settings[:, 0].contiguous(), settings[:, 1:].contiguous()
    return op(implementation, "find_cutoffs")(
        scores, ints(range(len(scores))), temperatures, filters
    )


def draw(implementation, logits, settings, seeds, positions):
    count = len(seeds)
    cutoff = cutoffs(implementation, logits[None], [settings]).repeat(count)
    rows, temperatures = ints(range(count)), floats([settings[0]] * count)
    state = rows, ints(positions), temperatures, ints(seeds, torch.int64)
    return op(implementation, "sample")(logits.repeat(count, 1), cutoff, *state).cpu()


@both
@pytest.mark.parametrize("vocab", [10, 5000, 20_000, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_filters_keep_exactly_what_transformers_keeps(implementation, vocab):
    scores = 3 * randn(len(SETTINGS), vocab)
    scores[:, 3] = -torch.inf
    scores[4, 5::4096] += 14  # the best scores all in one lane of the kernel
    each = [(t, min_p, min(k, vocab - 1), p) for t, min_p, k, p in SETTINGS]
    kept = scores >= cutoffs(implementation, scores, each)[:, None]
    for row, settings in enumerate(each[1:], 1):
        assert torch.equal(kept[row].cpu(), exact_probs(scores[row], *settings) > 0), settings
    assert kept[0].all()


@both
def test_filters_keep_ties_and_the_token_that_crosses_p(implementation):
    scores = floats([[3, 1, 2, 2, 0], [0.1, 0.4, 0.3, 0.15, 0.05], [0.1, 0.4, 0.3, 0.15, 0.05]])
    scores[1:] = scores[1:].log()
    found = cutoffs(implementation, scores, [(1, 0, 2, 1), (1, 0, 0, 0.71), (1, 0, 2, 0.55)])
    assert (scores >= found[:, None]).sum(-1).tolist() == [3, 3, 1]


@both
@pytest.mark.parametrize("settings", SETTINGS[:5])
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_tokens_follow_the_filtered_distribution(implementation, settings, vary):
    count = 40_000 if implementation == "torch" or HAS_GPU else 250  # the interpreter is slow
    logits = randn(12) * (1 if count > 250 else 0.7)
    varied, fixed = list(range(count)), [5] * count
    seeds, positions = (varied, fixed) if vary == "seed" else (fixed, varied)
    seen = draw(implementation, logits, settings, seeds, positions).bincount(minlength=12).double()
    expected = exact_probs(logits, *settings) * count
    assert seen[expected == 0].sum() == 0
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_noise_is_uniform_and_unrelated_across_seeds_positions_and_tokens():
    seeds, positions = torch.arange(64).repeat(64), torch.arange(64).int().repeat_interleave(64)
    cells = (random_bits(seeds, positions, 128).view(64, 64, 128) >> 28) & 7  # the top 3 bits used
    for axis in range(3):
        pairs = 8 * cells.movedim(axis, 0)[::2] + cells.movedim(axis, 0)[1::2]
        assert chisquare(pairs.flatten().bincount(minlength=64)).pvalue > 1e-3


@needs_triton
def test_both_samplers_draw_the_same_tokens():
    logits, seeds = randn(5000), [0, 1, -1, 2**40, -(2**63), 2**63 - 1]
    drawn = [draw(name, logits, SETTINGS[0], seeds, range(6)) for name in ("torch", "triton")]
    assert torch.equal(*drawn) and len(drawn[0].unique()) == 6


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_greedy_takes_the_lowest_id_and_a_tiny_temperature_is_greedy(implementation):
    logits = randn(5000)
    logits[[4100, 77, 80]] = 9.0
    assert draw(implementation, logits, (0, 0, 0, 1), [1], [1]).item() == 77
    logits[4100] = 9.5
    for temperature in (1e-8, 1e-38):
        assert draw(implementation, logits, (temperature, 0, 0, 0.9), [1], [1]).item() == 4100


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_an_id_in_the_vocabulary(implementation):
    for value in (torch.nan, torch.inf, -torch.inf):
        assert 0 <= draw(implementation, floats([value] * 40), SETTINGS[4], [1], [1]).item() < 40


EXTREME_BITS = [0, 1, -1, 2**31 - 1, -(2**31), 2**25 - 1, 2**25, 2**30]


def test_noise_is_finite_at_the_ends_of_the_uniform_range():
    """Infinite noise would lift a token that a filter has removed, or sink one that it kept."""
    noise = gumbel(torch.tensor(EXTREME_BITS, dtype=torch.int32))
    assert noise.isfinite().all() and noise.max() > 22 and noise.min() < -2.8


@needs_triton
def test_the_kernel_makes_the_same_noise_at_those_ends():
    from tests.kernels.probes import gumbel_kernel

    bits, out = ints(EXTREME_BITS), floats([0] * 8)
    gumbel_kernel[(1,)](bits, out, 8)
    torch.testing.assert_close(out, gumbel(bits), rtol=0, atol=2e-5)
