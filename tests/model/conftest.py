import shutil

import pytest

from minillm.course import tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "my model")
