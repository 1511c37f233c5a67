from itertools import takewhile

import pytest
import torch

from minillm import SamplingParams, course
from minillm.course.checkers import gather_before_matmul as checkers
from minillm.engine import BlockPool, Scheduler
from tests.course.lessons import solutions

SOLVED = solutions("gather_before_matmul")
TEXT = list(range(50, 74))


def samples_every_chunk(start, end, num_tokens, unscored):
    scored, _ = SOLVED.pick_rows(start, end, num_tokens, unscored)
    return scored, range(min(end, num_tokens) - 1, end)


def drops_last_row(start, end, num_tokens, unscored):
    scored, sampled = SOLVED.pick_rows(start, end, num_tokens, unscored)
    return range(scored.start, min(scored.stop, end - 1)), sampled


def counts_from_the_chunk(start, end, num_tokens, unscored):
    parts = SOLVED.pick_rows(start, end, num_tokens, unscored)
    return tuple(range(part.start - start, part.stop - start) for part in parts)


def all_at_once(hidden, head, targets, rows_at_once):
    return SOLVED.score_in_slices(hidden, head, targets, len(hidden))


def keeps_every_slice(hidden, head, targets, rows_at_once):
    logits = torch.cat([head(rows) for rows in hidden.split(rows_at_once)])
    return logits.log_softmax(-1)[range(len(hidden)), targets]


def forgets_the_softmax(hidden, head, targets, rows_at_once):
    pairs = zip(hidden, targets, strict=True)
    return torch.tensor([float(head(row)[target]) for row, target in pairs])


@pytest.mark.parametrize(
    ("name", "answer", "hint"),
    [
        ("pick_rows", samples_every_chunk, "not always the end of the prompt"),
        ("pick_rows", drops_last_row, "first token of the next chunk"),
        ("pick_rows", counts_from_the_chunk, "from the start of the sequence"),
        ("pick_rows", lambda *_: ([], []), "two ranges"),
        ("score_in_slices", all_at_once, "before the product"),
        ("score_in_slices", keeps_every_slice, "before you compute the next"),
        ("score_in_slices", forgets_the_softmax, "log_softmax"),
        ("reusable_blocks", lambda n, unscored, size: (n - 1) // size, "holds no logits"),
        (
            "reusable_blocks",
            lambda n, unscored, size: (unscored.start if unscored else n) // size,
            "last token must be computed",
        ),
    ],
)
def test_wrong_answer_gets_its_hint(name, answer, hint):
    with pytest.raises(course.Mistake) as caught:
        getattr(checkers, name)(answer)
    assert hint in caught.value.hint


def test_solutions_score_a_preempted_prompt_in_the_engine(reference):
    class MyScheduler(Scheduler):
        pick_rows = staticmethod(SOLVED.pick_rows)

    class MyPool(BlockPool):
        def find_prefix(self, request):
            most = SOLVED.reusable_blocks(len(request.token_ids), request.unscored, self.block_size)
            found = (self.block_of_hash.get(self.hash_at(request, i)) for i in range(most))
            return list(takewhile(lambda block: block is not None, found))

    params = [
        SamplingParams(temperature=0, max_tokens=12, ignore_eos=True),
        SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0),
    ]
    small = {"block_size": 4, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 4}
    parts = {"scheduler_cls": MyScheduler, "block_pool_cls": MyPool}
    with course.load(4, course.tiny_model(), **small, **parts) as llm:
        results = llm.generate([[7, 8, 9, 10], TEXT], params, use_tqdm=False)
        assert llm.stats.preemptions and llm.stats.prefix_hit_tokens
        assert llm.stats.lm_head_rows == 12 + len(TEXT)

    for result in results:
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)
    scores = [s.logprob for entry in results[1].prompt_logprobs[1:] for s in entry.values()]
    logits, targets = reference.logits(TEXT)[:-1], torch.tensor(TEXT[1:])
    expected = SOLVED.score_in_slices(logits, lambda rows: rows, targets, 5)
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)
