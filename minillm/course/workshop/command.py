"""`minillm course start` and `minillm course check`."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from minillm.course.exercises import Exercise, exercises_of
from minillm.course.lessons import LESSONS, find_lesson
from minillm.course.workshop import edition
from minillm.course.workshop.folder import Folder
from minillm.course.workshop.grading import grade
from minillm.course.workshop.report import progress_json, progress_text


def start(name: str) -> None:
    if not name:
        raise ValueError("give the name of a folder")
    path = Path(name).expanduser()
    written = edition.start(path)
    if written:
        files = f"{len(written)} file{'s' * (len(written) > 1)}"
        print(f"Wrote {files} to {path}, and changed nothing that was there.")
    else:
        print(f"{path} has every file of the course already. Nothing was changed.")
    print(f"Open it with: jupyter lab {quoted(path / LESSONS[0].notebook.name)}")


def quoted(path: Path) -> str:
    """For this system's shell. Windows's cmd would take single quotes as part of the name."""
    return f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))


def check(names: Sequence[str], as_json: bool, seed: int) -> bool:
    """Print the verdicts on these lessons or on all, and return whether everything passed."""
    exercises = exercises_in(names)
    folder = Folder.find(Path.cwd())
    with redirect_stdout(sys.stderr):  # an answer's own prints would spoil the report
        verdicts = [grade(exercise, folder, seed) for exercise in exercises]
    print(progress_json(verdicts) if as_json else progress_text(verdicts, in_detail=True))
    return all(verdict.status == "passed" for verdict in verdicts)


def exercises_in(names: Sequence[str]) -> list[Exercise]:
    """Of these lessons or of all, in the course's order."""
    for name in names:
        if not exercises_of(find_lesson(name)):
            raise ValueError(f"lesson {name} has no exercises")
    lessons = sorted(set(map(find_lesson, names))) or LESSONS
    return [exercise for lesson in lessons for exercise in exercises_of(lesson)]
