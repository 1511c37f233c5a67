"""The headline pictures, for the lessons and for figures/: the ladder and the race."""

import statistics
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from minillm.bench.workloads import FOR_GPU
from minillm.course.recorded import Recorded, recorded
from minillm.course.style import BLUE, GREY, INK, SKY, figure, footnote, log_axis

SHAPES = {"qwen3-0.6b": "Qwen3-0.6B", "llama-3.1-8b": "Llama-3.1-8B"}


class Heat(NamedTuple):
    """One workload on one shape, in seconds."""

    shape: str
    workload: str
    minillm: float
    vllm: float
    floor: float

    @property
    def speed_up(self) -> float:
        return self.vllm / self.minillm


def heats() -> list[Heat]:
    rows = []
    for shape, name in SHAPES.items():
        ours, theirs = (recorded(f"race_{engine}_{shape}") for engine in ("minillm", "vllm"))
        for workload in FOR_GPU:
            [a], [b] = ours.where(workload=workload), theirs.where(workload=workload)
            rows.append(Heat(name, workload, a["seconds"], b["seconds"], a["floor_seconds"]))
    return rows


def race() -> None:
    rows, data = heats(), recorded("race_vllm_qwen3-0.6b")
    mean = statistics.geometric_mean(row.speed_up for row in rows)
    lost = ", ".join(f"{row.shape} {row.workload}" for row in rows if row.speed_up < 1)
    title = f"minillm is {mean:.2f} times as fast as vLLM, in geometric mean over {len(rows)} rows"
    title += f"\nIt is slower on: {lost}" if lost else "\nIt is slower on none"
    fig, axes = figure(title, columns=2, size=(11, 5.4), sharey=True)
    for ax, shape in zip(axes, SHAPES.values(), strict=True):
        ax.axvline(1, color=INK, linewidth=1.5)
        for line, row in enumerate(row for row in rows if row.shape == shape):
            ax.barh(line, row.speed_up, 0.62, color=BLUE)
            text = f" {row.speed_up:.2f}  ({row.minillm:.3g} s, {row.vllm:.3g} s)"
            ax.text(max(row.speed_up, 1), line, text, va="center_baseline", fontsize=11)
        ax.set_title(f"{shape} shape", loc="left")
        ax.set(xlabel="speed, with vLLM's as 1  (minillm's time, vLLM's)")
        ax.set_xlim(0, 1.75 * max(row.speed_up for row in rows))
    axes[0].set_yticks(range(len(FOR_GPU)), list(FOR_GPU))
    axes[0].invert_yaxis()
    version = data.packages["vllm"]
    note = f"Random weights in bfloat16, vLLM {version}, {data.label}."
    footnote(fig, f"{note}\nOn the small model, the margins also depend on the host's CPU.")


def draw_ladder(ax: Axes, data: Recorded) -> None:
    for line, row in enumerate(data.rows):
        place: dict[str, Any] = {"va": "center_baseline", "fontsize": 11}
        if "skipped" in row:
            ax.text(0.76, line, row["skipped"], color=GREY, style="italic", **place)
        else:
            ax.barh(line, row["speed_up"], 0.66, color=SKY)
            digits = 0 if row["speed_up"] >= 10 else 1
            ends = [data.rows[0]["seconds"] / pick(row["runs"]) for pick in (max, min)]
            ax.plot(ends, [line] * 2, "|-", color=INK, linewidth=1.2)
            ax.text(ends[1], line, f" {row['speed_up']:.{digits}f}", **place)
    log_axis(ax, "x")
    ax.set_title(f"{data.rows[0]['model']}\n{data.hardware}", loc="left")
    ax.set(xlabel="times as fast as the first rung (log scale)")


def ladder() -> None:
    gpu, cpu = recorded("ladder_gpu"), recorded("ladder_cpu")
    tops = [data.where(skipped=None)[-1]["speed_up"] for data in (gpu, cpu)]
    title = f"From the naive loop to the engine: {tops[0]:.0f} times as fast on a GPU, "
    title += f"{tops[1]:.1f} on a CPU"
    fig, axes = figure(title, columns=2, size=(11.5, 6.2), sharex=True, sharey=True)
    for ax, data in zip(axes, (gpu, cpu), strict=True):
        draw_ladder(ax, data)
    names = [f"{row['rung']}  {row['lesson']:02}" for row in gpu.rows]
    axes[0].set_yticks(range(len(names)), names)
    axes[0].set(xlim=(0.7, 2.2 * tops[0]), ylim=(len(names) - 0.4, -0.6))
    axes[0].set_ylabel("what is turned on, and its lesson")
    requests = gpu.rows[0]["requests"]
    note = f"Recorded, on {requests} short requests. Each rung keeps those before it."
    footnote(fig, f"{note} A line spans the slowest and the fastest run.")
