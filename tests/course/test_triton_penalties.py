import pytest
import torch

from minillm import SamplingParams, course
from minillm.course.checkers import triton_penalties as checkers
from minillm.ops.penalties import apply_penalties, pack_bits, unpack_bits
from tests.course.lessons import solutions
from tests.twins import needs_triton

SOLVED = solutions("triton_penalties")


def test_built_state_survives_a_preemption(reference):
    params = SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, repetition_penalty=1.5, frequency_penalty=-2
    )
    options = {"block_size": 1, "num_gpu_blocks_override": 20}
    with course.load(5, reference.name, ops={"bincount": SOLVED.build_state}, **options) as llm:
        results = llm.generate([[31, 32, 31], [5, 319, 7]], params, use_tqdm=False)
        assert llm.stats.preemptions
    for result in results:
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids, params)


@needs_triton
def test_engine_keeps_to_the_allowed_tokens():
    words = pack_bits(torch.arange(320, device=course.DEVICE) % 32 == 31)

    def constrained(scores, *state):
        apply_penalties(scores, *state)
        SOLVED.keep_allowed(scores, words)

    with course.load(5, course.tiny_model(), ops={"apply_penalties": constrained}) as llm:
        [result] = llm.generate("a", SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)
    assert {token % 32 for token in result.outputs[0].token_ids} == {31}


@pytest.mark.parametrize(
    "fault, hint",
    [
        ("repeats", "adds once"),
        ("prompt", "output alone"),
        ("stale", "Rows are reused"),
        ("neighbour", "only the rows"),
        ("output in mask", "prompt's tokens only"),
    ],
)
def test_wrong_state(fault, hint):
    def wrong(rows, tokens, prompt_lens, lengths, prompt_mask, counts):
        old = counts.clone()
        starts = {"prompt": 0 * prompt_lens}.get(fault, prompt_lens)
        SOLVED.build_state(rows, tokens, starts, lengths, prompt_mask, counts)
        ends = lengths if fault == "output in mask" else prompt_lens
        SOLVED.build_state(rows, tokens, ends, lengths, prompt_mask, old.clone())
        if fault == "repeats":
            counts[rows] = counts[rows].clamp(max=1)
        if fault == "stale":
            counts[rows] += old[rows]
        if fault == "neighbour":
            counts[0] = 0

    with pytest.raises(course.Mistake) as mistake:
        checkers.build_state(wrong)
    assert hint in mistake.value.hint


@pytest.mark.parametrize(
    "fault, hint",
    [("sign", "sign bit"), ("grid", "Round"), ("one row", "each row"), ("overhang", "a mask")],
)
def test_wrong_masking(fault, hint):
    def wrong(scores, words):
        if fault == "sign":
            words = words & (2**31 - 1)
        if fault == "grid":
            scores = scores[:, :4096]
        if fault == "one row":
            scores = scores[:1]
        if fault == "overhang":
            scores = scores.as_strided((len(scores), 32 * len(words)), scores.stride())
        scores.masked_fill_(~unpack_bits(words, scores.shape[1]), -torch.inf)

    with pytest.raises(course.Mistake) as mistake:
        checkers.keep_allowed(wrong)
    assert hint in mistake.value.hint
