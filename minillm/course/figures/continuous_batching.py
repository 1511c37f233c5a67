"""The figures of lesson 03."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from minillm.course.stopwatch import measured_here
from minillm.course.style import BLUE, GREY, INK, MARKERS, ORANGE, figure, footnote, log_axis
from minillm.course.trace import Trace


def token_timeline(traces: Mapping[int, Trace], reader: str, newcomer: str) -> None:
    """For each budget, when one request's tokens came, and when another got its first."""
    longest = [
        f"{1e3 * max(step.seconds for step in trace.steps[1:]):,.0f} ms at a budget of {budget}"
        for budget, trace in traces.items()
    ]
    title = f"The longest pause is {longest[0]}, and {longest[-1]}"
    fig, ax = figure(title, size=(11, 4.6))
    for line, trace in enumerate(traces.values()):
        # The traces count in steps, so a time is also an index into the measured clock.
        clock = [0.0, *accumulate(1e3 * step.seconds for step in trace.steps)]
        tokens = np.array([clock[int(step)] for step in trace.token_times[reader]])
        arrived = clock[int(trace.jobs[newcomer].arrival)]
        answered = clock[int(trace.token_times[newcomer][0])]
        style = {"color": BLUE, "markersize": 20, "markeredgewidth": 2}
        ax.plot(tokens, [line] * len(tokens), "|", label=f"a token for {reader}", **style)
        label = f"{newcomer}, a long prompt, from arrival to first token"
        ax.barh(line + 0.3, answered - arrived, 0.14, arrived, color=ORANGE, label=label)
        ax.text(answered, line + 0.3, f" {answered - arrived:,.0f} ms", va="center_baseline")
        pauses = np.diff(tokens)
        start = tokens[pauses.argmax()]
        ax.plot([start, start + pauses.max()], [line] * 2, color=INK, linewidth=1.5)
        ax.text(start, line - 0.19, f"longest pause: {pauses.max():,.0f} ms")
    ax.set_yticks(range(len(traces)), [str(budget) for budget in traces])
    ax.set(xlabel="time (ms)", ylabel="token budget", ylim=(len(traces) - 0.45, -0.5))
    ax.set_xlim(left=0)
    entries = dict(zip(*reversed(ax.get_legend_handles_labels()), strict=True))
    ax.legend(entries.values(), entries, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    footnote(fig, measured_here())


def latency_under_load(rates: Sequence[float], traces: Mapping[str, Sequence[Trace]]) -> None:
    """`traces` has, for each scheduler, a trace at each of the rates."""

    def throughput(trace: Trace) -> float:
        return sum(map(len, trace.token_times.values())) / trace.duration

    def first_token(trace: Trace) -> float:
        return float(np.median([trace.time_to_first_token(name) for name in trace.jobs]))

    def pause(trace: Trace) -> float:
        return 1e3 * float(np.mean([each for name in trace.jobs for each in trace.pauses(name)]))

    measures: dict[str, Callable[[Trace], float]] = {
        "Throughput (tokens/s)": throughput,
        "Time to first token (s, median)": first_token,
        "Pause between tokens (ms, mean)": pause,
    }
    title = "Continuous batching answers sooner, and any scheduler queues once it is saturated"
    fig, axes = figure(title, columns=3, size=(12, 4.4))
    for ax, (label, measure) in zip(axes, measures.items(), strict=True):
        for (name, runs), marker, colour in zip(
            traces.items(), MARKERS, [GREY, BLUE], strict=False
        ):
            ax.plot(rates, [measure(run) for run in runs], marker=marker, color=colour, label=name)
        ax.set_title(label, loc="left")
        ax.set(xlabel="arrivals (requests/s)", xlim=(0, None))
        ax.grid(axis="y")
        if measure is first_token:
            log_axis(ax, "y")
        else:
            ax.set_ylim(bottom=0)
    axes[0].legend(loc="lower right")
    footnote(fig, f"The engine's scheduler on a simulated clock. Step times: {measured_here()}")
