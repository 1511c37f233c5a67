import pytest

from tests.released.common import load


@pytest.fixture
def llm():
    """A new engine for each test, so that its counts start at 0."""
    with load() as llm:
        yield llm
