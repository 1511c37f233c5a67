"""The workloads that ask for more than token ids: samples, logprobs and text."""

import json
import shlex
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from minillm import LLM, SamplingParams
from minillm.bench.contenders import Minillm
from minillm.bench.roofline import Rates, floor_seconds
from minillm.bench.shapes import write_shape
from minillm.bench.workloads import GREEDY, ROLLOUTS, SCORING, TEXT, WORKLOADS, Ask, Workload
from minillm.cli import main
from minillm.course import tiny_model
from minillm.model.config import read_config

NAMES = ["rollouts", "scoring", "text", "top5"]


def shrunk(name):
    """The workload's own sampling, on a few short requests."""
    ask = WORKLOADS[name].asks[0]
    return Workload([ask._replace(own=20, output=min(ask.output, 12))] * 2)


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), max_model_len=64) as llm:
        yield llm


@pytest.fixture
def without_tokenizer(tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*", "vocab*", "merges*", "special_tokens*")
    return shutil.copytree(tiny_model(), tmp_path / "model", ignore=ignore)


def bench(tmp_path, monkeypatch, *flags):
    for name in NAMES:
        monkeypatch.setitem(WORKLOADS, name, shrunk(name))
    path = tmp_path / "out.json"
    words = ["bench", "--workloads", ",".join(NAMES), "--repeats", "1", "--json", str(path)]
    assert main([*words, "--options", '{"max_model_len": 64}', *map(str, flags)]) == 0
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("engine", ["minillm", "vllm"])
def test_a_model_borrows_a_tokenizer(tmp_path, monkeypatch, without_tokenizer, engine):
    vllm = SimpleNamespace(LLM=LLM, SamplingParams=SamplingParams, __version__="0.0.1")
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    ignore = shutil.ignore_patterns("config.json", "*.safetensors")
    tokenizer = shutil.copytree(tiny_model(), tmp_path / "tokenizer", ignore=ignore)
    flags = ["--engine", engine, "--model", without_tokenizer, "--tokenizer", tokenizer]
    saved = bench(tmp_path, monkeypatch, *flags)
    tokens = [row["output_tokens_per_s"] * row["seconds"] for row in saved["rows"][1:]]
    assert tokens == pytest.approx([2 * 8 * 12, 2, 2 * 12, 2 * 12], rel=0.01)
    assert shlex.join(["--tokenizer", str(tokenizer)]) in saved["command"]


def test_a_tokenizer_is_borrowed_where_links_are_refused(tmp_path, monkeypatch, without_tokenizer):
    def refuse(self, target):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    (without_tokenizer / "onnx").mkdir()
    saved = bench(tmp_path, monkeypatch, "--model", without_tokenizer, "--tokenizer", tiny_model())
    assert len(saved["rows"]) == 1 + len(NAMES)


def test_a_model_with_a_tokenizer_needs_no_flag(tmp_path, monkeypatch):
    saved = bench(tmp_path, monkeypatch, "--model", tiny_model())
    assert [row["workload"] for row in saved["rows"] if "runs" in row] == NAMES


def test_transformers_skips_them(tmp_path, monkeypatch):
    saved = bench(tmp_path, monkeypatch, "--model", tiny_model(), "--engine", "transformers")
    assert [row["workload"] for row in saved["rows"] if "skipped" in row] == NAMES


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "top5 needs a tokenizer, and this model has none: give --tokenizer"),
        (["--options", '{"skip_tokenizer_init": true}'], "--options has skip_tokenizer_init"),
        (["--tokenizer", "./missing"], "no folder ./missing"),
        (["--tokenizer", ""], "--tokenizer must be a Hugging Face name or a folder"),
        (["--tokenizer", "{empty}"], "has no tokenizer.json"),
        (["--tokenizer", "{tiny}"], "too few for a model with 49,152"),
    ],
)
def test_a_wrong_tokenizer_is_refused_before_an_engine_starts(
    tmp_path, capsys, monkeypatch, flags, message
):
    monkeypatch.delattr("minillm.bench.contenders.start")
    folders = {"{empty}": str(tmp_path), "{tiny}": str(tiny_model())}
    flags = [folders.get(flag, flag) for flag in flags]
    assert main(["bench", "--model", "smollm2-360m", "--workloads", "single,top5", *flags]) == 2
    err = capsys.readouterr().err
    assert message in err
    assert err.count("\n") == 1


def spoil(result, how):
    sample = result.outputs[-1]
    match how:
        case "a sample":
            result.outputs.pop()
        case "a token":
            sample.token_ids = sample.token_ids[:-1]
        case "the logprobs":
            sample.logprobs = None
        case "an entry":
            sample.logprobs = list(sample.logprobs)[:-1]
        case "the likeliest":
            pairs = zip(sample.token_ids, sample.logprobs, strict=True)
            sample.logprobs = [{token_id: entry[token_id]} for token_id, entry in pairs]
        case "a position":
            result.prompt_logprobs = list(result.prompt_logprobs)[:-1]
        case "the text":
            sample.text = ""


@pytest.mark.parametrize(
    ("name", "left_out", "message"),
    [
        ("rollouts", "a sample", "in 15 samples, for 192 in 16"),
        ("rollouts", "a token", "191 tokens"),
        ("rollouts", "the logprobs", "logprobs has 0 entries for 12 tokens"),
        ("rollouts", "an entry", "logprobs has 11 entries for 12 tokens"),
        ("top5", "the likeliest", "lacks tokens that were asked for"),
        ("scoring", "a position", "prompt_logprobs has 18 entries for 19 tokens"),
        ("text", "the text", "a sample has no text"),
    ],
)
def test_results_that_are_not_whole_get_no_time(llm, monkeypatch, name, left_out, message):
    generate = llm.generate

    def lazy_generate(*args, **kwargs):
        results = generate(*args, **kwargs)
        spoil(results[-1], left_out)
        return results

    contender = Minillm(llm)
    monkeypatch.setattr(llm, "generate", lazy_generate)
    monkeypatch.setattr(contender, "decode", lambda token_ids: "some text")
    with pytest.raises(RuntimeError, match=message):
        contender.seconds(shrunk(name), seed=0)


def test_only_special_tokens_may_have_no_text(llm):
    tokenizer = llm.get_tokenizer()

    def check(token_id):
        result = SimpleNamespace(outputs=[SimpleNamespace(text="", token_ids=[token_id])])
        Minillm(llm).check([Ask(1, 1, TEXT)], [result])

    check(tokenizer.eos_token_id)
    with pytest.raises(RuntimeError, match="no text"):
        check(tokenizer.encode("a")[-1])


def test_results_are_freed_after_the_clock_stops(llm, monkeypatch):
    class Results(list):
        """Unlike a plain list, this can be watched."""

    events = []
    generate = llm.generate

    def watched_generate(*args, **kwargs):
        results = Results(generate(*args, **kwargs))
        weakref.finalize(results, events.append, "freed")
        return results

    def read_clock():
        events.append("clock")
        return 0.0

    monkeypatch.setattr(llm, "generate", watched_generate)
    monkeypatch.setattr("minillm.bench.contenders.time", SimpleNamespace(perf_counter=read_clock))
    Minillm(llm).seconds(shrunk("top5"), seed=0)
    assert events == ["clock", "clock", "freed"]


@pytest.fixture
def config(tmp_path):
    return read_config(write_shape("smollm2-360m", tmp_path))


def flop(config, *asks):
    return floor_seconds(Workload(list(asks)), config, Rates(1e30, 1), 2, 2)


def bytes_read(config, *asks):
    return floor_seconds(Workload(list(asks)), config, Rates(1, 1e30), 2, 2)


def test_the_floor_computes_and_reads_the_prompt_of_n_samples_once(config):
    samples = Ask(100, 5, ROLLOUTS)
    with_shared_prefix = [Ask(0, 5, GREEDY, shared=100)] * samples.samples
    assert flop(config, samples) == pytest.approx(flop(config, *with_shared_prefix))
    assert bytes_read(config, samples) == pytest.approx(bytes_read(config, *with_shared_prefix))


def test_the_floor_has_the_lm_head_for_each_scored_position(config):
    extra = flop(config, Ask(100, 1, SCORING)) - flop(config, Ask(100, 1, GREEDY))
    assert extra == pytest.approx(100 * 2 * config.hidden_size * config.vocab_size)
