"""`minillm course measure`, on small workloads."""

import shlex
import traceback

import pytest
import torch

from minillm.cli import main, make_parser
from minillm.course.my_engine.quantization import round_in_groups
from minillm.course.workshop.capstones import eviction, rounding
from tests.docs.samples import blocks_of

NEWEST_FIRST = """
from minillm.engine import BlockPool

class Pool(BlockPool):
    def evict(self):
        self.free.move_to_end(next(reversed(self.free)), last=False)
        return super().evict()
"""
NEAREST = """
from minillm.course.my_engine.quantization import round_in_groups

def quantize(weight, gram, group_size):
    assert gram.shape == (weight.shape[1],) * 2 and gram.trace() > 0
    return round_in_groups(weight, group_size)
"""


@pytest.fixture
def measure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(eviction, "PHASE_LENGTH", 8)
    monkeypatch.setattr(rounding, "NUM_PASSAGES", 2)
    monkeypatch.setenv("MINILLM_MODEL", "tiny")

    def run(project, source=None):
        file = tmp_path / "project.py"
        file.write_text(source or "")
        try:
            status = main(["course", "measure", project, *([str(file)] if source else [])])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def test_a_pool_is_judged_against_the_baseline(measure, monkeypatch):
    status, output = measure("eviction", NEWEST_FIRST)
    assert status == 1 and "It saves -" in output and "is not met" in output
    monkeypatch.setattr(eviction, "TARGET", 0)
    status, output = measure("eviction", "from minillm.engine import BlockPool as Pool")
    assert status == 0 and "It saves 0.0%" in output


def test_the_seed_chooses_the_workload():
    assert eviction.workload(1) == eviction.workload(1) != eviction.workload(2)


def test_rounding_to_the_nearest_saves_nothing(measure, monkeypatch):
    losses = iter([2.0, 2.5, 2.5])  # random weights may as well gain from being rounded
    measured = []

    def loss_of(model, text, real=rounding.loss_of):
        measured.append(real(model, text))
        return next(losses)

    monkeypatch.setattr(rounding, "loss_of", loss_of)
    status, output = measure("rounding", NEAREST)
    assert status == 1 and "It saves 0.0%" in output
    assert measured[0] != measured[1] == measured[2]


@pytest.mark.parametrize(
    ("project", "source", "cause"),
    [("eviction", "Pool = dict", "not a subclass"), ("rounding", "a = 1", "does not define")],
)
def test_a_wrong_file_is_named(measure, project, source, cause):
    status, output = measure(project, source)
    assert status == 2 and cause in output


@pytest.mark.parametrize(
    ("project", "source"),
    [
        ("eviction", "min([])"),
        ("eviction", NEWEST_FIRST.replace("super().evict()", "min([])")),
        ("rounding", NEAREST.replace("round_in_groups(weight, group_size)", "min([])")),
    ],
    ids=["at the top level", "in a pool", "in quantize"],
)
def test_a_students_own_error_keeps_its_traceback(measure, project, source):
    with pytest.raises(RuntimeError) as raised:
        measure(project, source)
    assert "project.py" in "".join(traceback.format_exception(raised.value.__cause__))


def test_a_result_must_keep_to_the_format():
    weight = torch.randn(4, 64)
    codes, scales, zeros = round_in_groups(weight, rounding.GROUP_SIZE)
    for wrong in [weight, (codes + 16, scales, zeros), round_in_groups(weight, 16)]:
        with pytest.raises(ValueError, match="`quantize`"):
            rounding.restored(wrong, weight)


@pytest.mark.parametrize("page", ["grading.md", "capstones.md"])
def test_the_commands_that_need_a_students_files_at_least_parse(page):
    commands = map(shlex.split, "".join(blocks_of(page, "console")).splitlines())
    own = [arguments for program, *arguments in commands if program == "minillm"]
    assert own and all(make_parser().parse_args(arguments).run for arguments in own)
