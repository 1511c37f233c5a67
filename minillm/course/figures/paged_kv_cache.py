"""The figures of lesson 02."""

from collections.abc import Mapping
from statistics import mean

from minillm.course.style import BLUE, GREY, INK, ORANGE, PALE, figure, footnote, log_axis
from minillm.course.trace import Trace

FILLED = {"facecolor": BLUE, "label": "holds a token"}
EMPTY = {"facecolor": PALE, "edgecolor": GREY, "hatch": "///", "label": "held, but empty"}


def source(trace: Trace) -> str:
    return f"Counted in the engine's block pool, for {len(trace.jobs)} requests of random lengths."


def reservations(trace: Trace, index: int) -> None:
    step, size = trace.steps[index], trace.limits.block_size
    held, filled = trace.memory(step)
    tables = sorted(step.tables.values())
    lines = range(len(tables))
    fig, ax = figure(f"At step {index} the pool is all taken, yet {1 - filled / held:.0%} empty")
    ax.barh(lines, [len(table.blocks) * size for table in tables], **EMPTY)
    ax.barh(lines, [table.num_computed for table in tables], **FILLED)
    ax.set(yticks=lines, ylabel="reservation", xlabel="slots (one holds a token's keys and values)")
    ax.invert_yaxis()
    ax.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), reverse=True)
    footnote(fig, source(trace))


def memory_over_time(reserved: Trace, paged: Trace) -> None:
    most = [max(len(step.spans) for step in trace.steps) for trace in (reserved, paged)]
    title = f"In the same memory, paging runs up to {most[1]} requests at once instead of {most[0]}"
    fig, axes = figure(title, 2, 2, size=(10, 5.6), sharex=True, sharey="row", height_ratios=[2, 1])
    for (top, bottom), name, trace in zip(
        axes.T, ("Reserved", "Paged"), (reserved, paged), strict=True
    ):
        steps = range(len(trace.steps))
        held, filled = zip(*map(trace.memory, trace.steps), strict=True)
        top.fill_between(steps, filled, **FILLED)
        top.fill_between(steps, filled, held, linewidth=0, **EMPTY)
        capacity = trace.limits.num_blocks * trace.limits.block_size
        top.axhline(capacity, color=INK, linestyle="--", linewidth=1.2, label="size of the pool")
        top.set_title(f"{name}: {trace.waste:.0%} of held slots are empty", loc="left")
        bottom.plot(steps, [len(step.spans) for step in trace.steps], color=ORANGE)
        bottom.set_xlabel(f"step (all done after {len(steps)})")
    axes[0, 0].set(ylabel="slots", ylim=(0, None))
    axes[1, 0].set(ylabel="requests\nrunning", ylim=(0, None))
    axes[0, 1].legend(loc="center right")
    footnote(fig, source(paged))


def block_sizes(traces: Mapping[int, Trace]) -> None:
    fig, axes = figure("Small blocks waste less, and large blocks need shorter tables", columns=2)
    waste = [100 * trace.waste for trace in traces.values()]
    entries = [
        mean(len(table.blocks) for step in trace.steps for table in step.tables.values())
        for trace in traces.values()
    ]
    panels = [(waste, "held slots that are empty (%)"), (entries, "entries in a table, on average")]
    for ax, (values, label), marker in zip(axes, panels, "os", strict=True):
        ax.plot(list(traces), values, marker=marker, color=BLUE)
        for size, value in zip(traces, values, strict=True):
            shift = (-7 if values is waste else 9, 8)
            ax.annotate(
                f"{value:.0f}", (size, value), shift, textcoords="offset points", ha="center"
            )
        log_axis(ax, "x", base=2)
        ax.set(xticks=list(traces), xlabel="block size (slots)", ylabel=label)
        ax.margins(0.08, 0.12)
    footnote(fig, source(next(iter(traces.values()))))
