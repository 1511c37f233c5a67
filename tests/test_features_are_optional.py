"""The core stands alone: a reader may skip any feature's folder, or delete it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import minillm
import minillm_kernels
from minillm.course import tiny_model
from tests.helpers import complete, greedy, make_llm

FEATURES = [
    "minillm/speculation",
    "minillm/constraints",
    "minillm/experts",
    "minillm/quantization",
    "minillm/model/quantized",
    "minillm/parallel",
    "minillm/training",
    "minillm/server",
    "minillm/bench",
    "minillm/course",
    "minillm_kernels/quantized",
]
PROGRAM = """
import sys
import minillm

llm = minillm.LLM(sys.argv[1], dtype="float32", max_num_seqs=2, max_model_len=64)
params = minillm.SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
[result] = llm.generate("The engine", params, use_tqdm=False)
print(minillm.__file__, result.outputs[0].token_ids, bool(llm.describe()))
"""


def test_generate_works_with_every_features_folder_deleted(tmp_path):
    for package in (minillm, minillm_kernels):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.pyc"))
    for feature in FEATURES:
        shutil.rmtree(tmp_path / feature)
    (tmp_path / "minillm" / "invariance.py").unlink()  # this feature is a single file
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tiny_model()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        encoding="utf-8",
    )
    expected = complete(make_llm(), "The engine", greedy()).token_ids
    assert printed == f"{tmp_path / 'minillm' / '__init__.py'} {expected} True\n"
