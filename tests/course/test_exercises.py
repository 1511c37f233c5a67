"""What holds for every exercise. Each lesson's own file tries the typical wrong answers."""

import importlib
import re

import pytest

from minillm import course
from tests.course.lessons import NOTEBOOKS, solutions, stub

KERNELS = {"keep_allowed", "tiled_norm", "window_attention"}
LESSONS = {
    path.stem: re.findall(r"course\.check\(checkers\.(\w+),", path.read_text(encoding="utf-8"))
    for path in sorted(NOTEBOOKS.glob("*.ipynb"))
    if path.stem != "00_tour"
}
each_exercise = pytest.mark.parametrize(
    ("lesson", "name"), [(lesson, name) for lesson, names in LESSONS.items() for name in names]
)


def checker(lesson, name):
    return getattr(importlib.import_module(f"minillm.course.checkers.{lesson[3:]}"), name)


def test_each_of_the_ten_lessons_has_two_or_three():
    assert [len(names) in (2, 3) for names in LESSONS.values()] == [True] * 10


@each_exercise
def test_the_solution_passes(lesson, name, capsys):
    if name in KERNELS and not course.HAS_TRITON:
        pytest.skip("needs Triton")
    assert course.check(checker(lesson, name), getattr(solutions(lesson[3:]), name))
    assert capsys.readouterr().out == f"{name}: passed\n"


@each_exercise
def test_the_stub_is_not_attempted(lesson, name, capsys):
    assert not course.check(checker(lesson, name), stub(lesson, name))
    assert capsys.readouterr().out == f"{name}: not attempted\n"
