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

PACKAGE = Path(minillm_kernels.__file__).parent
SOURCE = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))


@needs_triton
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_cleanly_and_fits_in_shared_memory(architecture):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["warnings"] == []
    # The compiler's C++ passes print their warnings themselves.
    assert not re.search(r"\bwarning\s*:", result.stderr), result.stderr[-4000:]

    expected = set(re.findall(r"def (\w+_kernel)\(", SOURCE))
    if architecture < 80:
        expected.remove("matmul_kernel")  # It needs tensor cores.
    if architecture < 89:
        expected -= {"round_tokens_kernel", "fp8_matmul_kernel"}  # They need FP8.
    assert {launch["name"] for launch in report["launches"]} == expected
    for launch in report["launches"]:
        assert launch["shared_bytes"] <= report["limit"], launch
        assert launch["fp_fusion"] is True, launch
        # Two ints that are passed by position can be swapped, and still compile.
        assert launch["positional_arguments"] == 0, launch
        if launch["name"] == "quantized_matmul_kernel":
            assert not launch["leaves_products_running"], "see `wait_for_product`"


def test_the_kernels_import_nothing_from_the_engine():
    assert not re.search(r"^\s*(from|import) minillm\b", SOURCE, re.MULTILINE)
