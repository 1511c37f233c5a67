"""Verdicts, catching up on the reference, and `minillm course`."""

import inspect
import json
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from IPython.core.error import UsageError

from minillm import course
from minillm.cli import main
from minillm.course.exercises import exercises_of
from minillm.course.given import load_weights
from minillm.course.lessons import LESSONS
from minillm.course.workshop import command, grading, memory
from minillm.course.workshop.assembly import uninstall
from minillm.course.workshop.cells import save_cell
from minillm.course.workshop.definitions import definitions_in
from minillm.course.workshop.folder import Folder
from minillm.course.workshop.reference import reference_source, stub_source
from tests.helpers import greedy, ids

SOLVED = definitions_in(reference_source("model"))["rope"].text
OWN = f'{SOLVED.replace("### END SOLUTION", "")}\n\nAUTHOR = "the student"'
WRONG = "def rope(x, cos, sin):\n    return x"


@pytest.fixture
def folder(tmp_path, monkeypatch, capsys):
    path = tmp_path / "my course"
    assert main(["course", "start", str(path)]) == 0
    capsys.readouterr()
    monkeypatch.chdir(path)
    yield Folder(path)
    uninstall("my_engine")


def verdict_on(cell, folder):
    save_cell(folder, "model", cell)
    [rope] = [each for each in exercises_of(LESSONS[1]) if each.definitions == ("rope",)]
    return grading.grade(rope, folder)


def check(capsys, *arguments):
    try:
        status = main(["course", "check", *arguments])
    except SystemExit as stop:
        status = stop.code
    return status, capsys.readouterr()


def test_the_student_edition_has_no_solution_and_no_output(folder):
    for path in [*folder.path.glob("*.ipynb"), *folder.path.glob("my_engine/*.py")]:
        text = path.read_text("utf-8")
        assert "SOLUTION" not in text
        assert "worked=True" not in text
        assert '"output_type"' not in text
        assert "](../" not in text  # outside a clone, such a link would lead nowhere
    assert len(list(folder.path.glob("*.ipynb"))) == len(LESSONS)


def test_check_lists_every_exercise_of_an_untouched_folder(folder, capsys):
    status, output = check(capsys, "--json")
    report = json.loads(output.out)
    assert (status, report["version"]) == (1, 1)
    assert {each["lesson"] for each in report["exercises"]} == set(range(1, 16))
    for each in report["exercises"]:
        assert list(each) == ["lesson", "name", "status", "points"]
        assert each["status"] == "not attempted"
        assert each["points"] > 0


@pytest.mark.parametrize("name", ["4", "04", "04_gather_before_matmul.ipynb"])
def test_check_succeeds_when_a_lesson_is_solved(folder, capsys, name):
    folder.path_of("gather").write_text(
        reference_source("gather") + "\nprint('debugging')\n", encoding="utf-8"
    )
    status, output = check(capsys, name, "--json")
    assert status == 0
    assert {each["status"] for each in json.loads(output.out)["exercises"]} == {"passed"}


@pytest.mark.parametrize(("lesson", "message"), [("99", "no lesson"), ("0", "no exercises")])
def test_check_refuses_what_is_not_a_lesson_with_exercises(folder, capsys, lesson, message):
    status, output = check(capsys, lesson)
    assert status == 2
    assert message in output.err


def test_outside_a_course_folder_both_ways_in_say_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "minillm course start" in check(capsys)[1].err
    with pytest.raises(ValueError, match="minillm course start"):
        course.open_lesson(1)


def test_start_refuses_the_worked_editions_folder(capsys):
    assert main(["course", "start", str(LESSONS[0].notebook.parent)]) == 2
    assert "holds the solutions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = x.nothing", "AttributeError: .*\nAt: y = x.nothing"),
        ("while True: x = x", "did not finish"),
        ("raise SystemExit", "SystemExit"),
        ("y = x\n    raise NotImplementedError()", "still reaches"),
        ("from minillm.course.my_engine.model import rope", "imports minillm.course.my_engine"),
        ("from minillm import ops", "imports minillm"),
        ("from .utils import helper", "Keep your helper in this file"),
        ("from .request import my_helper", "Keep your helper in this file"),
    ],
)
def test_a_failure_names_its_cause(folder, body, reason, monkeypatch):
    monkeypatch.setattr(grading, "MOST_LINES", 10_000)
    verdict = verdict_on(f"def rope(x, cos, sin):\n    {body}", folder)
    assert verdict.status == "failed"
    assert re.search(reason, verdict.reason)
    assert grading.UNDER_CHECK not in sys.modules


def test_a_passing_answer_is_what_later_cells_and_lessons_import(folder, capsys):
    lesson = course.open_lesson(1)
    assert not hasattr(import_module("my_engine.model"), "AUTHOR")
    lesson.build("model.py", OWN)
    assert "rope: passed" in capsys.readouterr().out
    assert import_module("my_engine.model").AUTHOR == "the student"
    course.open_lesson(2)
    assert "rope" not in capsys.readouterr().out
    assert import_module("my_engine.model").AUTHOR == "the student"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "all its exercises"),
        (reference_source("model").replace(SOLVED, WRONG), "rope (failed)"),
        (reference_source("model").replace(SOLVED, ""), "rope (not attempted)"),
        ("import no_such_module\n" + reference_source("model"), "rope (failed)"),
        ("def half_written(", "rope (failed)"),
        (
            reference_source("model").replace("self.config = ", "self.c = "),
            "all of my_engine/model",
        ),
    ],
    ids=["missing file", "wrong", "missing function", "bad import", "not python", "given code"],
)
def test_the_reference_stands_in_and_says_so(folder, source, said, reference, capsys):
    folder.path_of("model").unlink()
    if source is not None:
        folder.path_of("model").write_text(source, encoding="utf-8")
    lesson = course.open_lesson(3)
    assert said in capsys.readouterr().out
    stage = lesson.stage(2, load_weights(course.tiny_model()))
    [request] = stage.generate([ids(20)], [greedy(4)])
    reference.assert_tokens(ids(20), request.output)
    assert source is None or folder.read("model") == source


def test_the_package_has_a_file_for_the_libraries_that_inspect_every_module(folder):
    course.open_lesson(1)
    assert inspect.getfile(import_module("my_engine")).endswith("__init__.py")


def test_a_harmless_change_to_given_code_is_used(folder):
    course.open_lesson(4).build("gather.py", "POSITIONS_AT_ONCE = 7")
    assert import_module("my_engine.gather").POSITIONS_AT_ONCE == 7


def test_progress_sees_what_was_written_in_an_editor(folder, capsys):
    lesson = course.open_lesson(4)
    folder.path_of("gather").write_text(reference_source("gather"), encoding="utf-8")
    lesson.progress()
    assert "not attempted" not in capsys.readouterr().out


def test_a_pass_is_remembered_only_until_the_file_changes(folder, monkeypatch):
    [rope] = [each for each in exercises_of(LESSONS[1]) if each.definitions == ("rope",)]
    save_cell(folder, "model", SOLVED)
    assert memory.grade_or_recall(rope, folder).status == "passed"
    with monkeypatch.context() as patch:
        patch.delattr(memory, "grade")
        assert memory.grade_or_recall(rope, folder).status == "passed"
    save_cell(folder, "model", WRONG)
    assert memory.grade_or_recall(rope, folder).status == "failed"


def test_the_worked_edition_leaves_a_students_folder_alone(folder):
    course.open_lesson(1, worked=True).build("model.py", SOLVED)
    assert folder.read("model") == stub_source("model")


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("../model.py", SOLVED, "this lesson builds model.py"),
        ("model.py", "def rope(x:\n    pass", "nothing was saved"),
    ],
)
def test_a_bad_build_cell_is_refused_in_a_line(folder, line, cell, message):
    with pytest.raises(UsageError, match=message):
        course.open_lesson(1).build(line, cell)
    assert folder.read("model") == stub_source("model")


@pytest.mark.parametrize(("platform", "quote"), [("linux", "'"), ("win32", '"')])
def test_the_printed_command_suits_the_shell(folder, monkeypatch, capsys, platform, quote):
    monkeypatch.setattr(command, "sys", SimpleNamespace(platform=platform))
    command.start(str(folder.path))
    assert f"jupyter lab {quote}{folder.path / '00_tour.ipynb'}{quote}\n" in capsys.readouterr().out
