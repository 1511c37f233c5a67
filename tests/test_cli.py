import io
import re
import socket
import sys

import pytest

from minillm.cli import main
from minillm.course import tiny_model
from tests.helpers import complete, greedy, make_llm, with_one_weight


def run(capsys, command, *flags):
    sizes = ["--dtype", "float32", "--max-num-seqs", "2", "--max-tokens", "10", "--ignore-eos"]
    status = main([command, "--model", str(tiny_model()), "--temperature", "0", *sizes, *flags])
    return status, *capsys.readouterr()


def test_generate_prints_text_and_speed(capsys):
    status, out, err = run(capsys, "generate", "one {0} %s", "two")
    expected = [p + complete(make_llm(), p, greedy()).text for p in ("one {0} %s", "two")]
    assert (status, out) == (0, "\n\n".join([*expected, ""]))
    assert re.search(r"20 tokens in .* tokens/s", err)


def test_speculation_flags_report_acceptance_and_change_no_text(capsys):
    plain = run(capsys, "generate", "--chat", "hi")[1]
    flags = ["generate", "--chat", "hi", "--num-speculative-tokens", "2"]
    _, out, err = run(capsys, *flags, "--draft-model", str(tiny_model()))
    assert out == plain and "6 of 6 draft tokens accepted (100%)" in err
    _, out, err = run(capsys, *flags, "--prompt-lookup", "--prompt-lookup-min", "1")
    assert out == plain and "draft tokens accepted" in err


def test_chat_keeps_its_history_and_survives_a_full_context(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"hi\n\n{'x' * 200}\nmore\n/clear\nhi\n"))
    status, out, err = run(capsys, "chat", "--max-model-len", "128", "--system", "Hm")
    llm, messages = (
        make_llm(),
        [{"role": "system", "content": "Hm"}, {"role": "user", "content": "hi"}],
    )
    first = "".join(llm.stream(messages, greedy()))
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "more"}]
    assert (status, out) == (0, f"{first}\n{''.join(llm.stream(messages, greedy()))}\n{first}\n")
    assert "max_model_len=128" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", "2"], "top_p must be"),
        (["--model", "./missing"], "no folder"),
        (["--num-speculative-tokens", "2"], "--draft-model"),
    ],
)
def test_bad_input_gives_one_line(capsys, flags, message):
    status, out, err = run(capsys, "generate", "hi", *flags)
    assert (status, out) == (2, "") and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "port must be"),
        (["--api-key", ""], "API key must"),
        (["--max-num-queued-reqs", "0"], "max_num_queued_reqs must be"),
        ([], "no folder"),
    ],
)
def test_serve_refuses_bad_flags_before_it_loads_the_model(capsys, flags, message):
    assert main(["serve", "./missing", "--port", "0", *flags]) == 2
    assert message in capsys.readouterr().err


def test_serve_names_a_port_that_is_taken(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "./missing", "--port", str(port)]) == 2
    assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err


def test_serve_names_the_extra_that_it_needs(capsys, monkeypatch):
    for name in ("minillm.server.command", "minillm.server.run"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "./missing"]) == 2
    assert "serving needs uvicorn" in (error := capsys.readouterr().err) and "[serve]" in error


def test_answers_survive_an_output_encoding_that_lacks_their_characters(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr("sys.stdout", stdout)
    flags = ["--model", str(tiny_model()), "--max-model-len", "64", "--max-tokens", "2"]
    assert main(["generate", "é π", "second", *flags]) == 0
    written = stdout.buffer.getvalue().decode("cp1252")
    assert written.startswith("é \\u03c0")
    assert "second" in written


@pytest.mark.parametrize(
    ("command", "stream", "name"),
    [
        (["chat"], "stdin", "input"),
        (["chat"], "stdout", "output"),
        (["generate", "a"], "stdout", "output"),
    ],
)
def test_a_closed_stream_gives_a_message(capsys, monkeypatch, command, stream, name):
    monkeypatch.setattr(sys, stream, None)
    status, _, err = run(capsys, *command)
    assert (status, err) == (2, f"minillm: standard {name} is closed\n")


def test_with_standard_error_closed_the_answers_come_alone(capsys, monkeypatch):
    _, expected, _ = run(capsys, "generate", "a")
    monkeypatch.setattr(sys, "stderr", None)
    assert run(capsys, "generate", "a") == (0, expected, "")


@pytest.mark.parametrize(
    ("value", "status", "message"), [(float("nan"), 2, "NaN or infinity in"), (3e38, 1, "overflow")]
)
def test_a_broken_model_is_no_success(capsys, tmp_path, value, status, message):
    folder = with_one_weight(value, "model.layers.0.post_attention_layernorm.weight", tmp_path)
    got, out, err = run(capsys, "generate", "the cache", "--model", str(folder))
    assert (got, out) == (status, "")
    assert message in err
