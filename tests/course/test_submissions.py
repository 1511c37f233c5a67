"""Finding the engine in what people really hand in."""

import zipfile

import pytest

from minillm.course.workshop.submissions import MOST_BYTES, Unusable, read_engine, submissions_in

OWN = "my_engine/model.py"
INSTALLED = ["minillm/course/my_engine/model.py", "minillm/course/workshop/grading.py"]


@pytest.fixture(params=["folder", "zip", "zip in a folder"])
def hand_in(request, tmp_path):
    def make(files):
        submission = tmp_path / ("student.zip" if request.param == "zip" else "student")
        if request.param == "folder":
            for name, content in files.items():
                (submission / name).parent.mkdir(parents=True, exist_ok=True)
                (submission / name).write_bytes(content.encode())
            return submission
        path = submission if request.param == "zip" else submission / "Week 1.ZIP"
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return submission

    return make


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (OWN, []),
        ("model.py", []),
        ("Ann Lee/model.py", ["report.pdf"]),
        ("My_Engine (1)/Model.PY", []),
        (f"my_engine/{OWN}", []),
        (f"week 1/my_course/{OWN}", [f"__MACOSX/week 1/my_course/{OWN}", "week 1/notes.txt"]),
        (OWN, ["my_engine/.ipynb_checkpoints/model.py", "my_engine/._model.py", "backup.zip"]),
        (f"my_course/{OWN}", [*INSTALLED, "benchmarks/attention.py", "tests/my_engine/test.py"]),
    ],
)
def test_the_engine_is_found(hand_in, own, others):
    submission = hand_in({own: "own"} | dict.fromkeys(others, "other"))
    assert read_engine(submission) == {"model.py": b"own"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({f"old/{OWN}": "", f"new/{OWN}": ""}, "2 engines.*new/my_engine.*old/my_engine"),
        (dict.fromkeys(INSTALLED, ""), "no my_engine folder"),
        ({"benchmarks/attention.py": "", "kernels/sampling.py": ""}, "no my_engine folder"),
        ({"01_naive_attention.ipynb": ""}, "has a notebook"),
        ({"work.tar.gz": ""}, "archive work.tar.gz"),
        ({"my_engine/model.py.txt": ""}, "none of the course's files"),
        ({OWN: "", "course.json": '{"version": 2}'}, "version 2"),
        ({OWN: "", "course.json": "[]"}, "damaged"),
        ({OWN: "#" * (MOST_BYTES + 1)}, "more than 1,000,000 bytes"),
        ({f"{OWN}/a": ""}, "not a plain file"),
    ],
)
def test_the_problem_is_named(hand_in, files, cause):
    with pytest.raises(Unusable, match=cause):
        read_engine(hand_in(files))


def test_a_broken_zip_is_named(tmp_path):
    (tmp_path / "student.zip").write_bytes(b"PK")
    with pytest.raises(Unusable, match="not a zip file"):
        read_engine(tmp_path / "student.zip")


@pytest.mark.parametrize("damage", ["name", "data"])
def test_a_zip_that_is_damaged_inside_is_only_that_students_problem(tmp_path, damage):
    path = tmp_path / "student.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr(f"é/{OWN}", str(list(range(1000))))
    content = path.read_bytes()
    if damage == "name":
        path.write_bytes(content.replace("é/".encode(), b"\xe9\xe9/"))
    else:
        path.write_bytes(content[:100] + bytes(40) + content[140:])
    with pytest.raises(Unusable, match="cannot be read"):
        read_engine(path)


def test_a_zip_from_windows_powershell_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "student.zip", "w") as archive:
        archive.writestr("my_course\\my_engine\\model.py", "own")
    assert read_engine(tmp_path / "student.zip") == {"model.py": b"own"}


def test_litter_and_earlier_marks_are_no_submissions(tmp_path):
    (tmp_path / "__MACOSX").mkdir()
    for name in [".DS_Store", "marks.csv", "student.zip"]:
        (tmp_path / name).touch()
    assert submissions_in(tmp_path) == [tmp_path / "student.zip"]
