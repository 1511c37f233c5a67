"""A seed gives the checkers other cases."""

import re

import pytest

from minillm.cli import main
from minillm.course.checkers.seeds import case_generator, case_rng, case_seed, cases_from
from minillm.course.lessons import PACKAGE
from minillm.course.workshop.folder import Folder
from minillm.course.workshop.grading import grade_source
from minillm.course.workshop.reference import reference_source
from tests.course.test_checkers import EXERCISES, answers, file_with


def test_no_checker_has_a_seed_of_its_own():
    for path in (PACKAGE / "checkers").rglob("*.py"):
        for line in path.read_text("utf-8").splitlines():
            if re.search(r"Random\(|manual_seed\(", line):
                assert "case_seed(" in line or "rng.getrandbits" in line, f"{path.name}: {line}"


def test_a_seed_is_repeatable_and_ends_with_its_check():
    def draws(seed):
        with cases_from(seed):
            return case_rng().random(), case_generator().initial_seed()

    assert draws(1) == draws(1)
    assert not set(draws(1)) & set(draws(2**32 - 1))
    assert case_seed() == 0


@pytest.mark.parametrize(
    ("name", "label", "seed"),
    [("search", "moves low onto the pivot", 21), ("int8_product", "narrows too early", 1004)],
)
def test_a_fixed_case_catches_what_a_seeds_random_cases_miss(name, label, seed):
    [exercise] = [each for each in EXERCISES if each.name == name]
    source = file_with(exercise, answers(exercise, "WRONG")[label])
    assert grade_source(exercise, source, seed).status == "failed"


def test_an_answer_that_fits_only_the_students_cases_fails(tmp_path, monkeypatch, capsys):
    """The answer writes down its cases once, and from then on refuses any other."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "course.json").write_text('{"version": 1}')
    source = reference_source("speculation")
    start = "    kept = sampled[:1]\n"
    assert source.count(start) == 1

    def output_with(line, *flags):
        Folder(tmp_path).write("speculation", source.replace(start, f"    {line}\n{start}"))
        try:
            main(["course", "check", "5", *flags])
        except SystemExit as stop:
            assert stop.code == 1  # the lesson's other file is missing
        return capsys.readouterr()

    known = set(output_with("print((drafts, sampled))").err.splitlines())
    learnt = f"assert str((drafts, sampled)) in {known}"
    assert "verify: passed" in output_with(learnt).out
    assert "verify: failed" in output_with(learnt, "--seed", "1").out
