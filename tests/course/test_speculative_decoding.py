import pytest
import torch

from minillm import SamplingParams, course
from minillm.course.checkers import speculative_decoding as checkers
from minillm.course.checkpoints import save_altered
from minillm.speculation import PromptLookup, Proposer
from tests.course.lessons import solutions

SOLVED = solutions("speculative_decoding")


def redraws_from_p(draft, p):
    return draft if torch.rand(()) < p[draft] else int(torch.multinomial(p, 1))


def redraws_greedily(draft, p):
    others = p.index_fill(0, torch.tensor(draft), 0)
    return draft if torch.rand(()) < p[draft] else int(others.argmax())


def changes_p(draft, p):
    p[draft] = 0
    return int(torch.multinomial(p, 1))


def appends_to_the_text(token_ids, limit):
    drafts = SOLVED.most_frequent(token_ids, limit)
    token_ids += drafts
    return drafts


@pytest.mark.parametrize(
    ("name", "answer", "hint"),
    [
        ("best_k", lambda *costs: max(1, SOLVED.best_k(*costs)), "k = 0 is a choice"),
        ("best_k", lambda a, draft, row: SOLVED.best_k(a, draft, 0), "draft + row"),
        ("verify_certain", redraws_from_p, "must not be drawn again"),
        ("verify_certain", redraws_greedily, "in proportion"),
        ("verify_certain", changes_p, "p.clone()"),
        ("most_frequent", PromptLookup(1, 1).propose, "latest is not always"),
        ("most_frequent", appends_to_the_text, "request's own text"),
    ],
)
def test_wrong_answer_gets_its_hint(name, answer, hint):
    with pytest.raises(course.Mistake) as caught:
        getattr(checkers, name)(answer)
    assert hint in caught.value.hint


def assert_drafts_are_harmless(reference, **options):
    prompt = [5, 6, 7] * 4
    with course.load(5, course.tiny_model(), **options) as llm:
        for temperature in (0, 0.5):
            params = SamplingParams(temperature=temperature, seed=3, max_tokens=60, ignore_eos=True)
            [result] = llm.generate(prompt, params, use_tqdm=False)
            reference.assert_tokens(prompt, result.outputs[0].token_ids, params)
        assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens


def test_solved_proposer_runs_in_the_engine(reference):
    class MyProposer(Proposer):
        propose = staticmethod(SOLVED.most_frequent)

    assert_drafts_are_harmless(reference, proposer=MyProposer())


def test_altered_copy_is_an_imperfect_draft(reference, tmp_path):
    save_altered(course.tiny_model(), tmp_path, lambda matrix: (matrix * 16).round() / 16)
    assert_drafts_are_harmless(reference, speculative_config={"model": tmp_path})


def test_altered_copy_overwrites_nothing(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="not empty"):
        save_altered(course.tiny_model(), tmp_path, torch.round)
