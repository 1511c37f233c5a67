"""The commands, their flags and their exit statuses. test_routes.py runs `minillm serve`."""

import io
import re

import pytest

from minillm import SamplingParams
from minillm.cli import main  # what the installed `minillm` script calls
from minillm.course import tiny_model
from tests.released.common import HELLO, HELLO_AS_TEXT, TEXT, complete, greedy

SAMPLING = """
    --max-tokens --temperature --top-k --top-p --min-p --repetition-penalty --frequency-penalty
    --presence-penalty --stop --ignore-eos --no-ignore-eos
"""
ENGINE = """
    --seed --device --dtype --load-format --max-model-len --max-num-seqs --max-num-batched-tokens
    --block-size --num-gpu-blocks-override --gpu-memory-utilization --kv-cache-dtype
    --attention-backend --kernels --enable-prefix-caching --no-enable-prefix-caching
    --enforce-eager --no-enforce-eager --async-scheduling --no-async-scheduling
    --draft-model --prompt-lookup --num-speculative-tokens --prompt-lookup-max --prompt-lookup-min
    --disable-by-batch-size
"""
FLAGS = {
    "generate": f"--model --chat {SAMPLING} {ENGINE}",
    "chat": f"--model --system {SAMPLING} {ENGINE}",
    "serve": f"--host --port --api-key --served-model-name --max-num-queued-reqs {ENGINE}",
    "bench": "--model --engine --workloads --repeats --options --json",
    "doctor": "--model",
}
GREEDY = ["--temperature", "0", "--max-tokens", "6", "--ignore-eos"]


def run(*words):
    """The exit status, whether it is returned or raised."""
    try:
        return main([str(word) for word in words])
    except SystemExit as exit:
        return exit.code


def run_tiny(command, *words):
    small = ["--device", "cpu", "--num-gpu-blocks-override", "32"]
    return run(command, "--model", tiny_model(), *small, *words)


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_the_released_flags(capsys, command):
    assert run(command, "--help") == 0
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


def test_generate_prints_each_prompt_with_its_text_and_the_speed_apart(capsys, llm):
    assert run_tiny("generate", TEXT, "1, 2,", *GREEDY) == 0
    printed = capsys.readouterr()
    first = complete(llm, TEXT, greedy()).text
    second = complete(llm, "1, 2,", greedy()).text
    assert printed.out == f"The engine{first}\n\n1, 2,{second}\n\n"
    assert "tokens/s" in printed.err


def test_generate_with_chat_asks_each_prompt_as_a_message(capsys, llm):
    assert run_tiny("generate", "--chat", "Hello", *GREEDY) == 0
    assert capsys.readouterr().out == f"> Hello\n{complete(llm, HELLO_AS_TEXT, greedy()).text}\n\n"


def test_generate_makes_256_tokens_by_default(capsys):
    assert run_tiny("generate", TEXT, "--ignore-eos") == 0
    assert "256 tokens" in capsys.readouterr().err


def test_generate_repeats_itself_only_with_a_seed(capsys):
    def text(*flags):
        assert run_tiny("generate", TEXT, "--max-tokens", 12, "--ignore-eos", *flags) == 0
        return capsys.readouterr().out

    assert text("--seed", 1) == text("--seed", 1)
    assert text() != text()


@pytest.mark.parametrize(
    ("flag", "field", "value"),
    [
        ("--temperature", "temperature", 0.3),
        ("--top-k", "top_k", 2),
        ("--top-p", "top_p", 0.2),
        ("--min-p", "min_p", 0.5),
        ("--repetition-penalty", "repetition_penalty", 0.2),
        ("--frequency-penalty", "frequency_penalty", -1.5),
        ("--presence-penalty", "presence_penalty", -1.5),
    ],
)
def test_a_sampling_flag_sets_its_field(capsys, llm, flag, field, value):
    flags = ["--seed", 0, "--max-tokens", 30, "--ignore-eos"]
    assert run_tiny("generate", TEXT, *flags, flag, value) == 0
    params = SamplingParams(max_tokens=30, ignore_eos=True, **{field: value})
    assert capsys.readouterr().out == f"{TEXT}{complete(llm, TEXT, params).text}\n\n"


def test_stop_may_be_repeated(capsys, llm):
    opening = complete(llm, TEXT, greedy()).text[0]
    assert run_tiny("generate", TEXT, *GREEDY, f"--stop={opening}", "--stop", "never") == 0
    assert capsys.readouterr().out == "The engine\n\n"


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype float32 --load-format auto --kv-cache-dtype auto --gpu-memory-utilization 0.5",
        "--max-model-len 64 --max-num-seqs 2 --max-num-batched-tokens 3 --block-size 4",
        "--attention-backend loop --kernels torch",
        "--enable-prefix-caching --enforce-eager --async-scheduling",
        "--no-enable-prefix-caching --no-enforce-eager --no-async-scheduling",
        "--prompt-lookup --prompt-lookup-max 3 --prompt-lookup-min 1 --disable-by-batch-size 2",
    ],
)
def test_these_engine_flags_run_and_change_no_text(capsys, llm, flags):
    assert run_tiny("generate", TEXT, *GREEDY, *flags.split()) == 0
    assert capsys.readouterr().out == f"{TEXT}{complete(llm, TEXT, greedy()).text}\n\n"


def test_a_draft_model_reports_its_acceptance(capsys):
    flags = ["--draft-model", tiny_model(), "--num-speculative-tokens", 1]
    assert run_tiny("generate", TEXT, *GREEDY, *flags) == 0
    assert "2 of 2 draft tokens accepted" in capsys.readouterr().err


def test_chat_answers_each_line_after_the_system_prompt(capsys, monkeypatch, llm):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/clear\nHello\n"))
    assert run_tiny("chat", "--system", "Be brief.", *GREEDY) == 0
    printed = capsys.readouterr().out
    [result] = llm.chat([{"role": "system", "content": "Be brief."}, *HELLO], greedy())
    assert printed == f"{result.outputs[0].text}\n" * 2


@pytest.mark.parametrize(
    ("flags", "option"),
    [
        ("--device nonsense", "device"),
        ("--dtype nonsense", "dtype"),
        ("--load-format nonsense", "load_format"),
        ("--kv-cache-dtype nonsense", "kv_cache_dtype"),
        ("--attention-backend nonsense", "attention_backend"),
        ("--kernels nonsense", "kernels"),
        ("--max-model-len 0", "max_model_len"),
        ("--max-num-seqs 0", "max_num_seqs"),
        ("--max-num-batched-tokens 0", "max_num_batched_tokens"),
        ("--block-size 0", "block_size"),
        ("--num-gpu-blocks-override 0", "num_gpu_blocks_override"),
        ("--gpu-memory-utilization 2", "gpu_memory_utilization"),
        ("--prompt-lookup --prompt-lookup-max 0", "prompt_lookup_max"),
        ("--prompt-lookup --prompt-lookup-min 0", "prompt_lookup_min"),
        ("--prompt-lookup --disable-by-batch-size -1", "disable_by_batch_size"),
    ],
)
def test_an_engine_flag_reaches_its_option_and_a_bad_value_exits_with_2(capsys, flags, option):
    assert run_tiny("generate", TEXT, *flags.split()) == 2
    assert option in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "no-such-command",
        "generate Hello --no-such-flag",
        "generate Hello --model ./missing",
        "chat --model ./missing",
        "serve ./missing --host 127.0.0.1 --port 0",
        "bench --model ./missing",
    ],
)
def test_bad_input_exits_with_2_and_writes_only_to_standard_error(capsys, line):
    assert run(*line.split()) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err


def test_the_api_key_flag_comes_before_the_environment(capsys, monkeypatch):
    monkeypatch.setenv("MINILLM_API_KEY", "good")
    assert run("serve", "./missing", "--port", 0, "--api-key", "") == 2
    assert "API key" in capsys.readouterr().err


def test_doctor_tries_the_model_that_the_environment_names(capsys, monkeypatch):
    for name in ("tiny", str(tiny_model())):
        monkeypatch.setenv("MINILLM_MODEL", name)
        assert run("doctor") == 0
        assert str(tiny_model()) in capsys.readouterr().out


def test_doctor_exits_with_1_if_there_is_a_problem():
    assert run("doctor", "--model", "./missing") == 1
