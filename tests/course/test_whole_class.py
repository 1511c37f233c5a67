"""`minillm course check --submissions`, with real workers."""

import csv
import time
import zipfile

import psutil
import pytest

from minillm.cli import main
from minillm.course.exercises import exercises_of
from minillm.course.lessons import LESSONS
from minillm.course.workshop import isolation, whole_class
from minillm.course.workshop.definitions import definitions_in, splice
from minillm.course.workshop.grading import Verdict
from minillm.course.workshop.reference import reference_source

POOL = reference_source("block_pool")
EXERCISES = {each.name: each for each in exercises_of(LESSONS[2])}
GRADE = ["course", "check", "--submissions", "class", "--csv", "marks.csv"]


@pytest.fixture
def handed_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "class" / "007" / "my_engine").mkdir(parents=True)
    (tmp_path / "class" / "007" / "my_engine" / "block_pool.py").write_text(POOL, "utf-8")
    (tmp_path / "marks.csv").write_text("the earlier marks")
    return tmp_path


def status_of(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


def marks():
    with open("marks.csv", encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def pool_with(**bodies):
    """The reference's file, in which these exercises each begin with a line of their own."""
    source = POOL
    for name, line in bodies.items():
        definition = definitions_in(POOL)[EXERCISES[name].definitions[0]]
        answer = definition.text.replace("### BEGIN SOLUTION", line)
        if definition.owner:
            answer = f"class {definition.owner}:\n{answer}"
        source = splice(source, answer, [definition.name])
    return {"block_pool.py": f"import os, subprocess, sys, time\n{source}".encode()}


def is_gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_class_is_graded_and_left_as_it_was(handed_in, capsys):
    with zipfile.ZipFile("class/=Zoë, 李.zip", "w") as archive:
        for file in LESSONS[2].files:
            from_windows = reference_source(file).replace("\n", "\r\n").encode("utf-8-sig")
            archive.writestr(f"my_course/my_engine/{file}.py", from_windows)
    (handed_in / "class" / "notes.txt").write_text("")
    before = contents(handed_in / "class")
    assert status_of(*GRADE, "2") == 1
    assert "runs the students' code" in capsys.readouterr().out
    assert contents(handed_in / "class") == before
    partly, whole, stray = marks()
    assert (partly["submission"], partly["points"], partly["possible"]) == ("'007", "11", "16")
    assert (partly["2.1 slot_mapping (of 1)"], partly["2.8 admit (of 3)"]) == ("0", "3")
    assert "There is no my_engine/paged_cache.py" in partly["feedback"]
    assert (whole["submission"], whole["lesson 2 (of 16)"]) == ("'=Zoë, 李.zip", "16")
    assert (stray["points"], stray["problem"]) == ("", "It is neither a folder nor a zip file.")
    assert int(whole["seed"]) > 0


def test_a_mishap_costs_only_its_exercise_and_leaves_no_process(tmp_path):
    note = tmp_path / "child"
    child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(300)'])"
    files = pool_with(
        grow_and_release="print('x' * 10**7); print('x' * 10**7, file=sys.stderr); input()",
        chained_hash="raise KeyboardInterrupt",
        publish_and_find=f"print({child}.pid, file=open({str(note)!r}, 'w'), flush=True); "
        "os._exit(7)",
        evict="sys.exit()",
    )
    exercises = [each for each in EXERCISES.values() if each.file == "block_pool"]
    verdicts = list(isolation.grade_apart(files, exercises, seed=1, timeout=60))
    assert [each.status for each in verdicts] == ["failed"] * 4 + ["passed"]
    causes = ["EOFError", "KeyboardInterrupt", "exit status 7", "SystemExit", ""]
    assert all(cause in each.reason for cause, each in zip(causes, verdicts, strict=True))
    assert is_gone(int(note.read_text()))


def test_a_sleeping_answer_is_stopped():
    files = pool_with(evict="time.sleep(1000)")
    [verdict] = isolation.grade_apart(files, [EXERCISES["evict"]], seed=1, timeout=0.5)
    assert verdict[1:] == ("failed", "It did not finish within the time limit of 0.5 s.")


def test_no_exercise_is_charged_for_importing_transformers():
    files = pool_with(evict="assert 'transformers' in sys.modules")
    [verdict] = isolation.grade_apart(files, [EXERCISES["evict"]], seed=1, timeout=60)
    assert verdict.status == "passed", verdict.reason


def test_a_worker_that_takes_too_much_memory_is_stopped(handed_in, monkeypatch, capsys):
    monkeypatch.setattr(isolation, "MOST_GIB", 0.01)
    assert status_of(*GRADE, "2") == 2
    assert "more than 0.01 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (None, 2)])
def test_a_failed_run_keeps_the_earlier_file(handed_in, monkeypatch, capsys, failure, status):
    def fail(files, exercises, seed, timeout):
        assert (seed, timeout) == (5, 9)
        if failure:
            raise failure
        yield Verdict(exercises[0], "failed")

    monkeypatch.setattr(whole_class, "grade_apart", fail)
    assert status_of(*GRADE, "2", "--seed", "5", "--timeout", "9") == status
    assert failure or "even the reference fails 2.1" in capsys.readouterr().err
    assert (handed_in / "marks.csv").read_text() == "the earlier marks"


def test_without_triton_the_kernels_are_left_out_aloud(handed_in, monkeypatch, capsys):
    def all_pass(files, exercises, seed, timeout):
        return (Verdict(each, "passed") for each in exercises)

    monkeypatch.setattr(whole_class, "HAS_TRITON", False)
    monkeypatch.setattr(whole_class, "grade_apart", all_pass)
    assert status_of(*GRADE, "6") == 2
    assert status_of(*GRADE, "13", "2", "02") == 0
    assert "Triton is not installed: 13.6 grouped_kernel" in capsys.readouterr().out
    [row] = marks()
    assert (row["possible"], row["lesson 13 (of 13)"]) == ("29", "13")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--submissions class", "go together"),
        ("--csv marks.csv", "go together"),
        ("--timeout 5", "needs --submissions"),
        ("--seed -1", "whole number"),
        ("--seed 4294967296", "whole number"),
        ("--submissions= --csv marks.csv", "empty"),
        ("--submissions class --csv marks.csv --json", "--json is for one"),
        ("--submissions class --csv marks.csv --timeout nan", "above 0"),
        ("--submissions class --csv marks.csv 0", "no exercises"),
        ("--submissions class --csv marks.xlsx", "ends in .csv"),
        ("--submissions class --csv missing/marks.csv", "cannot write"),
        ("--submissions class --csv class/007/marks.csv", "inside the submission"),
        ("--submissions class/007 --csv marks.csv", "one student's work"),
        ("--submissions class.zip --csv marks.csv", "extract it"),
    ],
)
def test_bad_input_names_its_cause(handed_in, capsys, arguments, cause):
    assert status_of("course", "check", *arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert (handed_in / "marks.csv").read_text() == "the earlier marks"
