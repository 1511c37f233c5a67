"""Finding a student's engine in whatever they handed in. Nothing there is changed or run."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias, cast

from minillm.course.workshop.folder import LAYOUT_VERSION, MARKER
from minillm.course.workshop.reference import FILES

Entry: TypeAlias = Path | zipfile.Path

NAMES = {f"{file}.py" for file in FILES}
LITTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
OTHER_ARCHIVES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip")
MOST_DEPTH = 6
MOST_BYTES = 1_000_000  # the reference's longest file has about a hundredth of that


class Unusable(Exception):
    """Why a submission cannot be graded."""


def submissions_in(folder: Path) -> list[Path]:
    """Every folder and file in it. A stray file may be all that some student handed in."""
    if not folder.is_dir():
        advice = ": extract it first" if folder.name.endswith(OTHER_ARCHIVES) else ""
        raise ValueError(f"{folder} is not a folder{advice}")
    if (folder / "my_engine").is_dir() or has_course_files(folder):
        raise ValueError(
            f"{folder} holds one student's work. --submissions takes a folder that has "
            "a folder or a zip file for each student"
        )
    found = [
        path
        for path in sorted(folder.iterdir())
        if not is_litter(path) and not (path.suffix.lower() == ".csv" and path.is_file())
    ]
    if not found:
        raise ValueError(f"{folder} has no submissions")
    return found


def read_engine(submission: Path) -> dict[str, bytes]:
    """The course's files in a submission's one engine, by name. Raises Unusable."""
    try:
        with ExitStack() as archives:
            engine = find_engine(submission, archives)
            if engine != submission:
                check_marker(cast(Entry, engine.parent) / MARKER)
            own = [each for each in children(engine) if each.name.lower() in NAMES]
            return {each.name.lower(): read(each) for each in own}
    except Unusable:
        raise
    except Exception as error:  # zipfile has many kinds of error, and none may stop the class
        raise Unusable(f"It cannot be read: {error}") from None


def find_engine(submission: Path, archives: ExitStack) -> Entry:
    entries = list(walk(submission))
    engines = engines_among(entries)
    if not engines:  # only now, since a zip file beside its extracted copy adds nothing
        for path in list(entries):
            if isinstance(path, Path) and path.suffix.lower() == ".zip" and path.is_file():
                entries.remove(path)
                inside = list(walk(open_zip(path, archives)))
                engines += engines_among(inside)
                entries += inside[1:]
    if not engines:  # the folder may have been renamed, but a clone has several that look alike
        candidates = [*filter(has_course_files, entries)]
        engines = candidates if len(candidates) == 1 else []
    if len(engines) > 1:
        places = [Path(str(each)).relative_to(submission.parent).as_posix() for each in engines]
        raise Unusable(f"It has {len(places)} engines. Keep one of: {', '.join(places)}")
    if not engines:
        raise Unusable(why_no_engine(submission, [each.name.lower() for each in entries]))
    return engines[0]


def open_zip(path: Path, archives: ExitStack) -> zipfile.Path:
    archive = archives.enter_context(zipfile.ZipFile(path))
    # Windows PowerShell's Compress-Archive separates folders with backslashes.
    for member in archive.infolist():
        member.filename = member.filename.replace("\\", "/")
        archive.NameToInfo[member.filename] = member
    return zipfile.Path(archive)


def engines_among(entries: list[Entry]) -> list[Entry]:
    """Folders such as "my_engine" and "my_engine (1)", or else the files loose in the first."""
    named = [each for each in entries if "my_engine" in each.name.lower()]
    return [*filter(has_course_files, named)] or [*filter(has_course_files, entries[:1])]


def why_no_engine(submission: Path, names: list[str]) -> str:
    for name in names:
        if name.endswith(OTHER_ARCHIVES):
            return f"It has no my_engine folder, but it has the archive {name}. Extract that."
    if "my_engine" in names:
        return "Its my_engine folder has none of the course's files."
    if any(name.endswith(".ipynb") for name in names):
        return "It has a notebook, but no my_engine folder, which is where the answers are saved."
    if not submission.is_dir() and submission.suffix.lower() != ".zip":
        return "It is neither a folder nor a zip file."
    return f"It has no my_engine folder within {MOST_DEPTH} levels."


def walk(entry: Entry, depth: int = 0) -> Iterator[Entry]:
    """It, and everything in it that could be the student's own."""
    yield entry
    if entry.is_dir() and depth < MOST_DEPTH:
        for each in children(entry):
            if not (is_litter(each) or is_link(each) or holds_the_reference(each)):
                yield from walk(each, depth + 1)


def children(entry: Entry) -> list[Entry]:
    """By name, so that model.py comes after Model.py, and is the one that counts."""
    inside: list[Entry] = [*entry.iterdir()]
    return sorted(inside, key=lambda each: each.name)


def is_litter(entry: Entry) -> bool:
    return entry.name.startswith(".") or entry.name in LITTER


def is_link(entry: Entry) -> bool:
    """A link could lead to somebody else's answers."""
    return isinstance(entry, Path) and entry.is_symlink()


def holds_the_reference(entry: Entry) -> bool:
    """A copy of minillm has a my_engine with every solution, which would get full points."""
    return entry.is_dir() and (entry / "workshop" / "grading.py").exists()


def has_course_files(entry: Entry) -> bool:
    return entry.is_dir() and any(each.name.lower() in NAMES for each in entry.iterdir())


def check_marker(marker: Entry) -> None:
    if not marker.exists():
        return
    try:
        version = json.loads(read(marker))["version"]
    except (ValueError, KeyError, TypeError):
        raise Unusable(f"Its {MARKER} is damaged. Delete that file to grade it.") from None
    if version != LAYOUT_VERSION:
        raise Unusable(
            f"Its {MARKER} has version {version!r}, and this minillm reads {LAYOUT_VERSION}."
        )


def read(entry: Entry) -> bytes:
    if is_link(entry) or not entry.is_file():
        raise Unusable(f"Its {entry.name} is a link or a folder, and not a plain file.")
    with entry.open("rb") as stream:
        content: bytes = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise Unusable(f"Its {entry.name} has more than {MOST_BYTES:,} bytes.")
    return content
