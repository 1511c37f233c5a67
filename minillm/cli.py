"""`minillm generate`, `minillm chat` and `minillm bench`."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from minillm.llm import LLM
from minillm.sampling_params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

# Each flag is the keyword of the same name. One that is not given keeps that keyword's default.
SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "default": 256, "help": "most new tokens (default: 256)"},
    "temperature": {"type": float, "help": "0 always takes the likeliest token (default: 1)"},
    "top_k": {"type": int, "help": "keep this many of the likeliest tokens"},
    "top_p": {"type": float, "help": "keep the likeliest tokens up to this probability"},
    "min_p": {"type": float, "help": "keep tokens at least this likely, relative to the best"},
    "repetition_penalty": {"type": float, "help": "above 1, discourage tokens already seen"},
    "frequency_penalty": {"type": float, "help": "subtract this for each earlier use of a token"},
    "presence_penalty": {"type": float, "help": "subtract this once for a token already used"},
    "stop": {"action": "append", "help": "end at this text; may be repeated"},
    "ignore_eos": {**SWITCH, "help": "go on past the end-of-sequence token"},
}
ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "seed": {
        "type": int,
        "help": "the same seed gives the same text (default: a new one each run)",
    },
    "device": {"help": "auto, cpu, cuda or cuda:N"},
    "dtype": {"help": "auto, float32, float16 or bfloat16"},
    "max_model_len": {"type": int, "help": "most tokens of prompt and output together"},
    "max_num_seqs": {"type": int, "help": "most requests that run at once"},
    "max_num_batched_tokens": {"type": int, "help": "most tokens in one step"},
    "block_size": {"type": int, "help": "tokens in a block of the KV cache"},
    "num_gpu_blocks_override": {"type": int, "help": "blocks in the pool, on any device"},
    "gpu_memory_utilization": {"type": float, "help": "share of the free memory to use"},
    "kv_cache_dtype": {"help": "auto or fp8"},
    "attention_backend": {"help": "auto, triton, batched, loop or padded"},
    "kernels": {"help": "auto, torch or triton"},
    "enable_prefix_caching": {**SWITCH, "help": "reuse the blocks of a repeated prefix"},
    "enforce_eager": {**SWITCH, "help": "use no CUDA graphs"},
    "async_scheduling": {**SWITCH, "help": "schedule one step ahead"},
}
SPECULATION_FLAGS: dict[str, dict[str, Any]] = {
    "draft_model": {"help": "a small model with the same tokenizer, to guess tokens"},
    "prompt_lookup": {"action": "store_true", "default": None, "help": "guess from repeated text"},
    "num_speculative_tokens": {"type": int, "help": "guesses in a round (default: 4)"},
    "prompt_lookup_max": {"type": int, "help": "longest ending to look up (default: 4)"},
    "prompt_lookup_min": {"type": int, "help": "shortest ending to look up (default: 2)"},
    "disable_by_batch_size": {"type": int, "help": "no guesses above this batch (default: 8)"},
}
BENCH_FLAGS: dict[str, dict[str, Any]] = {
    "model": {
        "default": DEFAULT_MODEL,
        "help": "a hub name, a folder, or a shape to fill with random weights: qwen3-0.6b, "
        "llama-3.2-1b, qwen2.5-1.5b or llama-3.1-8b (default: %(default)s)",
    },
    "engine": {"default": "minillm", "help": "minillm, vllm or transformers (default: minillm)"},
    "workloads": {
        "help": "names with commas between. A GPU's default: single, small, offline, penalties, "
        "prefix, prefill, long. A CPU's: cpu-single, cpu-batch, cpu-prefix. Also: mixed"
    },
    "repeats": {"type": int, "default": 3, "help": "timed runs of each workload (default: 3)"},
    "options": {"metavar": "JSON", "help": "more keywords for the engine's LLM(...)"},
    "json": {"metavar": "FILE", "help": "write the results here too, replacing the file"},
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minillm", description="Run a language model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate_parser = commands.add_parser("generate", help="continue prompts, all at once")
    generate_parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    generate_parser.add_argument("--chat", action="store_true", help="ask each as a chat message")
    generate_parser.set_defaults(run=generate)
    chat_parser = commands.add_parser("chat", help="talk to a model")
    chat_parser.add_argument("--system", help="the system prompt")
    chat_parser.set_defaults(run=chat)
    groups = {"sampling": SAMPLING_FLAGS, "engine": ENGINE_FLAGS, "speculation": SPECULATION_FLAGS}
    for command in (generate_parser, chat_parser):
        command.add_argument(
            "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
        )
        for title, flags in groups.items():
            group = command.add_argument_group(title)
            for name, options in flags.items():
                group.add_argument("--" + name.replace("_", "-"), **options)
    bench_parser = commands.add_parser("bench", help="time an engine on fixed workloads")
    bench_parser.set_defaults(run=bench)
    for name, options in BENCH_FLAGS.items():
        bench_parser.add_argument("--" + name, **options)
    return parser


def given(args: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in flags if getattr(args, name) is not None}


def load(args: argparse.Namespace) -> LLM:
    options = {"seed": None} | given(args, ENGINE_FLAGS)
    if speculation := given(args, SPECULATION_FLAGS):
        draft, lookup = speculation.pop("draft_model", None), speculation.pop("prompt_lookup", None)
        if bool(draft) == bool(lookup):
            raise ValueError("speculation needs one of --draft-model and --prompt-lookup")
        method = {"model": draft} if draft else {"method": "ngram"}
        options["speculative_config"] = speculation | method
    return LLM(args.model, **options)


def report_drafts(llm: LLM) -> None:
    if llm.engine.proposer is not None:
        accepted, drafted = llm.stats.accepted_tokens, llm.stats.draft_tokens
        share = f" ({accepted / drafted:.0%})" if drafted else ""
        print(f"{accepted} of {drafted} draft tokens accepted{share}", file=sys.stderr)


def generate(args: argparse.Namespace) -> None:
    params = SamplingParams(**given(args, SAMPLING_FLAGS))
    llm = load(args)
    start, show_bar = time.perf_counter(), sys.stderr.isatty()
    if args.chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        results = llm.chat(chats, params, use_tqdm=show_bar)
    else:
        results = llm.generate(args.prompts, params, use_tqdm=show_bar)
    seconds = time.perf_counter() - start
    for prompt, result in zip(args.prompts, results, strict=True):
        text = result.outputs[0].text
        print(f"> {prompt}\n{text}\n" if args.chat else f"{prompt}{text}\n", flush=True)
    count = sum(len(result.outputs[0].token_ids) for result in results)
    where = llm.engine.runner.device
    print(
        f"{count} tokens in {seconds:.2f} s on {where}: {count / seconds:.1f} tokens/s",
        file=sys.stderr,
    )
    report_drafts(llm)


def chat(args: argparse.Namespace) -> None:
    params = SamplingParams(**given(args, SAMPLING_FLAGS))
    llm = load(args)
    if not llm.get_tokenizer().chat_template:
        raise ValueError(f"{args.model} has no chat template: use `minillm generate`")
    opening = [{"role": "system", "content": args.system}] if args.system else []
    history = opening
    print("/clear starts over, Ctrl-C cuts a reply short, Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return report_drafts(llm)
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": reply(llm, asked, params)}]
            except ValueError as error:  # such as a full context; the chat so far is kept
                print(f"minillm: {error}. /clear starts over.", file=sys.stderr)


def reply(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> str:
    text = ""
    with suppress(KeyboardInterrupt):
        for piece in llm.stream(messages, params):
            text += piece
            print(piece, end="", flush=True)
    print()
    return text


def bench(args: argparse.Namespace) -> None:
    from minillm.bench.command import run

    run(args)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        print(f"minillm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
