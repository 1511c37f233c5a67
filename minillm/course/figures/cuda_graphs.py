"""The figures of lesson 09."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from minillm.course.figures.schedule import legend
from minillm.course.recorded import Recorded
from minillm.course.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, SKY, figure, footnote
from minillm.course.timeline import Interval

Spans = Sequence[tuple[float, float]]  # each a start and an end
MODES = "eager", "graphs", "graphs, running ahead"  # those of benchmarks.timeline
LOOKS: dict[str, dict[str, Any]] = {
    "host schedules or collects": {"facecolor": GREEN, "edgecolor": GREEN},
    "host launches": {"facecolor": ORANGE, "edgecolor": INK},
    "host waits": {"facecolor": "white", "edgecolor": GREY, "hatch": "///"},
    "GPU works": {"facecolor": BLUE, "edgecolor": "white"},
    "GPU mostly idle, between kernels": {"facecolor": PALE, "edgecolor": SKY, "hatch": "|||"},
}
LOOK_OF = {
    "schedule": "host schedules or collects",
    "collect": "host schedules or collects",
    "launch": "host launches",
    "wait": "host waits",
    "run": "GPU works",
}


def draw_spans(ax: Axes, line: int, spans: Spans, look: str) -> None:
    ax.broken_barh([(a, b - a) for a, b in spans], (line - 0.36, 0.72), **LOOKS[look])


def two_lanes(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left")
    ax.set_yticks([0, 1], ["host", "GPU"])
    ax.set_ylim(1.5, -0.5)
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)


def timelines(title: str, data: Recorded, modes: Sequence[str], milliseconds: float) -> None:
    """A panel for each of the given MODES."""
    size = (11, 2 + 1.35 * len(modes))
    fig, grid = figure(title, rows=len(modes), size=size, sharex=True, squeeze=False)
    used = set()
    for ax, mode in zip(grid[:, 0], modes, strict=True):
        *rows, summary = data.where(mode=mode)
        for each in (Interval(*(row[name] for name in Interval._fields)) for row in rows):
            has_gaps = each.what == "run" and mode == "eager"
            look = "GPU mostly idle, between kernels" if has_gaps else LOOK_OF[each.what]
            draw_spans(ax, each.lane == "device", [(each.start_ms, each.end_ms)], look)
            used.add(look)
        busy = min(summary["device_ms"] / summary["step_ms"], 1)
        two_lanes(ax, f"{mode}: {summary['step_ms']:.2f} ms a step, the GPU busy for {busy:.0%}")
    ax.set(xlabel="time (ms)", xlim=(0, milliseconds))
    handles = [Patch(label=label, **look) for label, look in LOOKS.items() if label in used]
    legend(ax, handles, columns=3)
    footnote(fig, f"{summary['model']}, decoding {summary['batch']} requests, {data.label}.")


def launch_queue(cases: Mapping[str, tuple[Spans, Spans]]) -> None:
    """For each case, when the host issues each launch and when the GPU runs its kernel."""
    title = "Whichever is slower, host or GPU, sets the pace"
    fig, axes = figure(title, rows=len(cases), size=(11, 1.4 + 1.35 * len(cases)), sharex=True)
    for ax, (name, (launches, kernels)) in zip(axes, cases.items(), strict=True):
        draw_spans(ax, 0, launches, "host launches")
        draw_spans(ax, 1, kernels, "GPU works")
        busy = sum(end - start for start, end in kernels) / kernels[-1][1]
        two_lanes(ax, f"{name}: done after {kernels[-1][1]:.0f} µs, the GPU busy for {busy:.0%}")
    axes[-1].set(xlabel="time (µs)", xlim=(0, None))
    footnote(fig, "A simulation. Each box is one launch or one kernel.")


def padding(sizes: Sequence[int]) -> None:
    batches = range(1, sizes[-1] + 1)
    padded = [next(size for size in sizes if size >= batch) for batch in batches]
    fig, ax = figure(
        f"{len(sizes)} sizes serve every decode batch up to {sizes[-1]}", size=(10, 4.2)
    )
    ax.fill_between(batches, batches, step="mid", color=BLUE, label="requests")
    style: dict[str, Any] = {"facecolor": ORANGE, "edgecolor": INK, "hatch": "//", "linewidth": 0}
    ax.fill_between(batches, batches, padded, step="mid", label="padding", **style)
    ax.plot(sizes, sizes, "o", color=INK, label="a size with a graph")
    ax.set(xlabel="requests in the step", ylabel="rows computed", xlim=(0, None), ylim=(0, None))
    ax.legend(loc="upper left")
    footnote(fig, "The engine's own list of sizes.")
