"""Quantised weights: what they cost in quality, and what they gain in speed."""

from benchmarks.quantized_perplexity import MODELS
from benchmarks.tables.markdown import one_row, table
from minillm.course.figures.race_rows import RaceRow, seconds
from minillm.course.recorded import recorded

CPUS = {"quantized_cpu": "AVX-512 with VNNI", "quantized_cpu_avx2": "AVX2"}
RACED_FORMS = {"fp8": "FP8", "w4a16": "int4"}
PRODUCT_FORMS = ("bfloat16", "fp8", "int8", "int4")
SHOWN_TOKENS = (1, 16, 64, 256, 1024, 8192)


def perplexity() -> str:
    lines = perplexities("quantized_perplexity", "CPU")
    lines += perplexities("quantized_perplexity_gpu", "H100")
    names = [model.rpartition("/")[2] for model in MODELS]
    return table(["Machine", "Form", *names], lines)


def perplexities(name: str, machine: str) -> list[list[str]]:
    forms = list(dict.fromkeys(row["form"] for row in recorded(name).rows))

    def cell(model: str, form: str) -> str:
        own = one_row(name, model=model, form=form)["perplexity"]
        plain = one_row(name, model=model, form=forms[0])["perplexity"]
        return f"{own:.2f}" if form == forms[0] else f"{own:.2f} ({own / plain - 1:+.1%})"

    return [[machine, form, *(cell(model, form) for model in MODELS)] for form in forms]


def race() -> str:
    lines = []
    for theirs in recorded("quantized_race_vllm").rows:
        form, workload = theirs["form"], theirs["workload"]
        ours = one_row(f"quantized_race_{form}", workload=workload)
        plain = one_row("race_minillm_llama-3.1-8b", workload=workload)
        row = RaceRow(theirs["model"], workload, ours, vllm_beside=None, vllm_elsewhere=theirs)
        times = [seconds(each) for each in (plain, ours, theirs)]
        lines.append([RACED_FORMS[form], f"`{workload}`", *times, row.speed_up, row.verdict])
    headings = ["Weights", "Workload", "minillm in 16 bits, s", "minillm, s", "vLLM, s"]
    return table([*headings, "Speed-up over vLLM", "Verdict"], lines)


def products() -> str:
    rows = [one_row("quantized_products", num_tokens=count) for count in SHOWN_TOKENS]
    lines = [[f"{row[name]:,.0f}" for name in ("num_tokens", *PRODUCT_FORMS)] for row in rows]
    return table(["Tokens", *PRODUCT_FORMS], lines)


def cpu() -> str:
    lines = []
    for name, instructions in CPUS.items():
        for row in recorded(name).rows:
            workload = f"{row['requests']}, {row['tokens_in']}, {row['tokens_out']}"
            speed_ups = [f"{row['default'] / row[form]:.2f}" for form in ("int8", "int4")]
            lines.append([instructions, workload, f"{row['default']:.2f}", *speed_ups])
    headings = ["Instructions", "Requests, in, out", "Default, s", "int8's speed-up", "int4's"]
    return table(headings, lines)
