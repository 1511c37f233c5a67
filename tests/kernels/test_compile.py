"""The compiler catches what the interpreter lets through, and needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import minillm_kernels
from tests.twins import needs_triton

SOURCE = "".join(path.read_text() for path in Path(minillm_kernels.__file__).parent.glob("*.py"))


@needs_triton
@pytest.mark.parametrize("architecture", [75, 80, 86, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(architecture):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    report = json.loads(result.stdout.splitlines()[-1])
    expected = set(re.findall(r"def (\w+_kernel)\(", SOURCE))
    expected -= set() if architecture == 90 else {"matmul_kernel"}  # it is for Hopper alone
    assert {name for name, _ in report["compiled"]} == expected
    assert [entry for entry in report["compiled"] if entry[1] > report["limit"]] == []


def test_the_kernels_import_nothing_from_the_engine():
    assert not re.search(r"^\s*(from|import) minillm\b", SOURCE, re.MULTILINE)
