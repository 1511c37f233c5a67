"""Every command runs here, or the table below says where it does or why it cannot."""

import importlib.util
import io
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from minillm.bench.shapes import SHAPES
from minillm.bench.workloads import WORKLOADS
from minillm.cli import main, make_parser
from minillm.course import tiny_model
from minillm.course.workshop.capstones import eviction, rounding
from tests.docs.samples import (
    FENCE,
    PAGES,
    ROOT,
    SHELLS,
    blocks_of,
    commands_in,
    commands_of,
    text_of,
)

MAKEFILE = (ROOT / "Makefile").read_text(encoding="utf-8")
# By how a command begins.
NOT_RUN_HERE = {
    "make test": "it is this suite",
    "make book": "CI runs it",
    "make lab": "it is `minillm course start`, which is run here, and `jupyter lab`",
    "python3 -m venv": "CI installs so",
    "pip install": "CI installs so",
    "pytest": "it is this suite",
    "jupyter lab": "it waits for a browser. nbval runs the notebooks",
    "minillm serve": "test_python.py starts it",
    "minillm bench --engine vllm": "it needs vLLM and a GPU",
    "minillm bench --model qwen3-0.6b --engine vllm": "it needs vLLM and a GPU",
    "torchrun --nnodes": "it needs two hosts. tests/parallel runs two nodes on one",
    "lm_eval": "it is a large install. benchmarks/lm_eval_check.py runs it",
    "python -m benchmarks.my_attention": "it needs a GPU",
    "python -m benchmarks.clients_check": "its clients are a large install",
    "python -m venv .venv/writers": "the quantisation tools are a large install",
    ".venv/writers/": "the quantisation tools are a large install",
}
# Fences in other languages than these would be checked by nothing.
OTHER_FENCES = {
    "python": "test_python.py runs them",
    "json": "they are parsed below",
    "mermaid": "the book draws them",
}
CAPSTONES = {
    "pool.py": "from minillm.engine import BlockPool as Pool",
    "rounding.py": """
from minillm.course.my_engine.quantization import round_in_groups

def quantize(weight, gram, group_size):
    return round_in_groups(weight, group_size)
""",
}


def is_run(words):
    return not " ".join(words).startswith(tuple(NOT_RUN_HERE))


def recipe_of(target):
    """Its commands, with the virtual environment's programs under their plain names."""
    [recipe] = re.findall(rf"^{target}:.*\n((?:\t.*\n)+)", MAKEFILE, re.MULTILINE)
    return commands_in(recipe.replace("$(BIN)/", ""))


def provide_for(page, monkeypatch):
    """The files that a page's reader would have, and workloads that take only seconds."""
    if page == "performance.md":
        shutil.copytree(tiny_model(), "smollm2-tokenizer")
        for name, workload in WORKLOADS.items():
            monkeypatch.setitem(WORKLOADS, name, workload.cut(output=2, requests=2))
    if page == "grading.md":
        assert main(["course", "start", "."]) == 0
        shutil.copytree("my_engine", "handed_in/ada/my_engine")
    if page == "capstones.md":
        for name, source in CAPSTONES.items():
            Path(name).write_text(source, encoding="utf-8")
        monkeypatch.setenv("MINILLM_MODEL", "tiny")
        monkeypatch.setattr(eviction, "PHASE_LENGTH", 8)
        monkeypatch.setattr(rounding, "NUM_PASSAGES", 2)


def run(words, monkeypatch, capsys):
    match words:
        case ["cd", folder]:
            monkeypatch.chdir(folder)
        case ["make", target]:
            for command in recipe_of(target):
                run(command, monkeypatch, capsys)
        case ["minillm", "course", "check", *arguments] if "--csv" in arguments:
            assert main(words[1:]) == 0
            assert "1 of 1 submissions were graded" in capsys.readouterr().out
        case ["minillm", "course", "check", *_]:
            with pytest.raises(SystemExit, match="1"):  # nothing is solved yet
                main(words[1:])
            assert "not attempted" in capsys.readouterr().out
        case ["minillm", "course", "measure", *_]:
            with pytest.raises(SystemExit, match="1"):  # the file is only the baseline
                main(words[1:])
            assert "is not met" in capsys.readouterr().out
        case ["minillm", "bench", *_]:  # the real model or shape would take minutes
            assert main([*words[1:], "--model", str(tiny_model())]) == 0
        case ["minillm", *arguments]:
            assert main(arguments) == 0
        case _:
            pytest.fail(f"run `{' '.join(words)}` here, or say in NOT_RUN_HERE why not")


@pytest.mark.real_model
@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, commands_of(page)))])
def test_a_pages_commands_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    provide_for(page, monkeypatch)
    for words in filter(is_run, commands_of(page)):
        run(words, monkeypatch, capsys)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_the_others_at_least_name_flags_and_files_that_exist(page):
    for program, *arguments in commands_of(page):
        if program == "minillm":
            args = make_parser().parse_args(arguments)
            assert args.run
            if arguments[0] == "bench":
                assert args.model in SHAPES or "/" in args.model
        if program == "torchrun":
            assert get_args_parser().parse_args(arguments).training_script
        if program == "make":
            assert f"\n{arguments[0]}:" in MAKEFILE
        for argument in arguments:
            if argument.startswith("tests/"):
                assert (ROOT / argument).exists()


def test_each_excuse_is_for_a_command_that_a_page_has():
    commands = [" ".join(words) for page in PAGES for words in commands_of(page)]
    for beginning in NOT_RUN_HERE:
        assert any(command.startswith(beginning) for command in commands), beginning


@pytest.mark.parametrize("page", PAGES)
def test_no_block_of_code_escapes_these_tests(page):
    languages = {language for language, _ in FENCE.findall(text_of(page))}
    if page == "serving.md":
        languages.discard("text")  # a Prometheus query, whose metric test_python.py looks for
    assert languages <= {*SHELLS, *OTHER_FENCES}
    prose = FENCE.sub("", text_of(page))
    assert re.findall(r".*(?:```|~~~|<pre).*|\n\n(?: {4}|\t).*", prose) == []


def test_each_benchmark_that_a_page_names_exists():
    names = {name for page in PAGES for name in re.findall(r"-m (benchmarks\.\w+)", text_of(page))}
    assert names and not [name for name in names if importlib.util.find_spec(name) is None]


def test_so_does_each_target_and_extra_even_in_mid_sentence():
    text = "\n".join(map(text_of, PAGES))
    targets = set(re.findall(r"`make ([a-z][\w-]*)", text))
    assert targets and not [target for target in targets if f"\n{target}:" not in MAKEFILE]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = ",".join(re.findall(r"'\.\[([\w,]+)\]'", text)).split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def test_each_json_sample_is_json():
    samples = [json.loads(code) for page in PAGES for code in blocks_of(page, "json")]
    assert samples
