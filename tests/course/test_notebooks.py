"""The worked edition as it is stored, against the reference engine."""

import ast
import json
import re

import pytest

from minillm.course.exercises import exercises_of
from minillm.course.lessons import LESSONS
from minillm.course.workshop.definitions import definitions_in
from minillm.course.workshop.reference import FILES, SOLUTION, reference_source

each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.slug)


def cells_of(lesson):
    cells = json.loads(lesson.notebook.read_text(encoding="utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells]


def built_by(cell):
    """The file that a build cell is for, and its definitions."""
    magic, _, body = cell["source"].partition("\n")
    if not magic.startswith("%%build "):
        return None, {}
    return magic.removeprefix("%%build ").removesuffix(".py"), definitions_in(body)


@each_lesson
def test_the_cells_build_the_reference_and_nothing_else(lesson):
    built = {}
    for cell in cells_of(lesson):
        file, found = built_by(cell)
        for name, definition in found.items():
            is_header = isinstance(definition.node, ast.ClassDef)
            assert is_header or (file, name) not in built, f"{name} is built twice"
            built[file, name] = definition.text.strip()
    expected = {
        (file, name): definition.text.strip()
        for file in lesson.files
        for name, definition in definitions_in(reference_source(file)).items()
    }
    assert built == expected


@each_lesson
def test_each_exercise_has_its_number_a_hint_and_one_cell(lesson):
    cells = cells_of(lesson)
    places = [index for index, cell in enumerate(cells) if SOLUTION.search(cell["source"])]
    exercises = exercises_of(lesson)
    for number, (exercise, place) in enumerate(zip(exercises, places, strict=True), 1):
        file, found = built_by(cells[place])
        assert file == exercise.file
        assert set(exercise.definitions) <= set(found)
        contract = cells[place - 1]["source"]
        assert f"### Exercise {lesson.number}.{number}:" in contract
        assert "<details><summary>Hint" in contract


@each_lesson
def test_links_lead_somewhere(lesson):
    for cell in cells_of(lesson):
        if cell["cell_type"] == "markdown":
            prose = re.sub(r"```.*?```|`[^`\n]*`", "", cell["source"], flags=re.DOTALL)
            for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
                assert (lesson.notebook.parent / target).exists(), target


@each_lesson
def test_the_stored_run_is_whole_and_clean_and_its_figures_have_alt_text(lesson):
    for cell in cells_of(lesson):
        if cell["cell_type"] == "code":
            assert cell["execution_count"] is not None
            for output in cell["outputs"]:
                assert output["output_type"] != "error"
                assert output.get("name") != "stderr"
                for kind in output.get("data", {}).keys() & {"image/png", "image/gif"}:
                    assert output["metadata"][kind]["alt"]


def test_the_student_writes_at_least_500_lines():
    solutions = [found[0] for file in FILES for found in SOLUTION.finditer(reference_source(file))]
    lines = [line.strip() for solution in solutions for line in solution.splitlines()]
    assert sum(bool(line) and not line.startswith("#") for line in lines) >= 500
