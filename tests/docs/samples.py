"""The code samples and commands of the README and the docs, read from the pages themselves."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHELLS = ("sh", "bash", "console")
# So that the tests download one model.
LARGER_MODEL = re.compile(r"SmolLM2-(360M|1\.7B)")


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks_of(page, *languages):
    found = FENCE.findall(text_of(page))
    blocks = [code for language, code in found if language in languages]
    return [LARGER_MODEL.sub("SmolLM2-135M", code) for code in blocks]


def commands_of(page):
    """Each as its words, in the page's order."""
    return commands_in("".join(blocks_of(page, *SHELLS)))


def commands_in(script):
    lines = script.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
