"""What an option gains or costs: batch invariance, constraints, speculation and the like."""

from statistics import median

from benchmarks.tables.markdown import (
    MISSING,
    NOT_RECORDED,
    one_row,
    paragraph,
    percent,
    table,
    with_range,
)
from minillm.bench.spread import Measured
from minillm.course.figures.race_rows import SHAPE_NAMES, Row, race_rows, seconds, timed_row
from minillm.course.recorded import recorded

VARIANT = ("target", "task", "proposer", "k")  # the fields that tell speculation's rows apart


def batch_invariance() -> str:
    """Compare the batch-invariant times with the default's times on the same host.

    The race only lists the workloads here. It ran on a slower host, so its times would hide
    part of the cost.
    """
    lines = []
    for row in race_rows():
        name = f"race_invariant_{row.shape}"
        invariant = timed_row(name, row.shape, row.workload)
        default = timed_row(f"race_default_{row.shape}", row.shape, row.workload)
        if invariant is None or default is None:
            continue
        starts = recorded(name).where(workload="start")
        if not all(start["options"].get("batch_invariant") for start in starts):
            raise ValueError(f"{name}.json was not recorded with batch_invariant")
        times = [seconds(default), seconds(invariant)]
        cost = seconds(invariant) / seconds(default)
        lines.append([SHAPE_NAMES[row.shape], f"`{row.workload}`", *times, cost])
    headings = ["Shape", "Workload", "Default, s", "Batch-invariant, s", "Times as long"]
    return table(headings, lines) if lines else NOT_RECORDED


def constraints() -> str:
    lines = []
    for row in recorded("constraints").rows:
        plain = one_row("constraints", shape=row["shape"], name="plain")
        speeds = row["tokens_per_second"]
        cost = 1 - median(speeds) / median(plain["tokens_per_second"])
        shown = MISSING if row == plain else f"{cost:.1%}"
        lines.append([f"`{row['shape']}`", row["name"], with_range(speeds), shown])
    return table(["Shape", "Requests", "Tokens a second", "Fewer than plain by"], lines)


def weight_update() -> str:
    lines = [
        [f"`{row['name']}`", with_range(row["seconds"]), f"{row['gib_after']:.1f}"]
        for row in recorded("weight_update").rows
    ]
    return table(["Call", "Seconds", "Memory, GiB"], lines)


def speculation() -> str:
    on_cpu = by_variant("speculation_cpu")
    on_gpu = by_variant("speculation_gpu")
    lines = []
    for variant in on_cpu | on_gpu:
        target, *rest = variant
        size = target.removeprefix("SmolLM2-").removesuffix("-Instruct")
        lines.append([size, *rest, *gains(on_cpu.get(variant)), *gains(on_gpu.get(variant))])
    headings = ["Target", "Task", "Proposer", "k"]
    headings += ["CPU: accepted", "CPU: speed-up", "H100: accepted", "H100: speed-up"]
    return table(headings, lines)


def by_variant(name: str) -> dict[tuple[str, ...], Row]:
    return {tuple(str(row[field]) for field in VARIANT): row for row in recorded(name).rows}


def gains(row: Row | None) -> list[object]:
    if row is None:
        return [MISSING, MISSING]
    runs = row.get("speed_ups", [row["speed_up"]])
    return [percent(row["acceptance"]), Measured(row["speed_up"], Measured.of(runs).spread)]


def speculation_costs() -> str:
    rounds = recorded("speculation_rounds").where(proposer="llama-3.2-1b shape")
    lines = []
    for row in rounds:
        plain = seconds(one_row("speculation_rounds", proposer="none", batch=row["batch"]))
        times = [plain.times(1e3), seconds(row).times(1e3)]
        lines.append([row["batch"], row["k"], *times, seconds(row) / plain])
    headings = ["Requests", "Drafts", "A plain step, ms", "A round, ms", "A round in plain steps"]
    lookup = seconds(one_row("offline_lookup", workload="offline"))
    note = paragraph(
        f"With lookup on, `offline` on the Qwen3-0.6B shape takes {lookup} s, since a large batch",
        "drafts nothing.",
    )
    return f"{table(headings, lines)}\n\n{note}"


def fp8_cache() -> str:
    offline = seconds(one_row("offline_fp8", workload="offline"))
    decode = fp8_speed_up(phase="decode", sequences=256)
    prefill = fp8_speed_up(phase="prefill", length=4096)
    exact = one_row("fp8_perplexity", cache="float32")
    rounded = one_row("fp8_perplexity", cache="float8_e4m3fn")
    return paragraph(
        f"On the H100, `offline` on the Qwen3-0.6B shape takes {offline} s.",
        f"Attention is {decode} times as fast in the decode under [Kernels](#kernels), and",
        f"{prefill} times in the prefill.",
        f"SmolLM2-135M's perplexity on {exact['tokens']:,} tokens of prose goes from",
        f"{exact['perplexity']:.2f} to {rounded['perplexity']:.2f}.",
    )


def fp8_speed_up(**case: object) -> Measured:
    wide = one_row("attention", backend="triton", cache="bfloat16", **case)
    narrow = one_row("attention", backend="triton", cache="fp8", **case)
    return Measured(wide["microseconds"] / narrow["microseconds"])
