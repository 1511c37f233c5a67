"""The figures of lesson 10."""

from collections.abc import Mapping, Sequence

import numpy as np

from minillm.course.http_client import Exchange
from minillm.course.recorded import Recorded
from minillm.course.stopwatch import measured_here
from minillm.course.style import BLUE, GREY, INK, ORANGE, figure, footnote, log_axis

Visit = tuple[float, list[float]]  # when a client asked, and when each piece of text reached it


def what_clients_see(title: str, servers: Mapping[str, Sequence[Visit]]) -> None:
    size = (11, 1.7 + 1.9 * len(servers))
    fig, grid = figure(title, rows=len(servers), size=size, sharex=True, squeeze=False)
    for ax, (name, visits) in zip(grid[:, 0], servers.items(), strict=True):
        zero = min(asked for asked, _ in visits)
        for line, (asked, times) in enumerate(visits):
            waits = [asked - zero, times[0] - zero]
            [wait] = ax.plot(waits, [line] * 2, ":", color=GREY)
            style = {"color": BLUE, "markersize": 13, "markeredgewidth": 2}
            [text] = ax.plot(np.array(times) - zero, [line] * len(times), "|", **style)
        first = 1e3 * np.median([times[0] - asked for asked, times in visits])
        ax.set_title(f"{name}: the first text comes after {first:,.0f} ms (median)", loc="left")
        ax.set(ylabel="client", yticks=range(len(visits)), ylim=(len(visits) - 0.4, -0.6))
    ax.set(xlabel="time (s)", xlim=(0, None))
    legend = [wait, text], ["waiting, with nothing to read", "text arrives"]
    grid[0, 0].legend(*legend, ncols=2, loc="lower left", bbox_to_anchor=(0, 1.15))
    footnote(fig, measured_here())


def heartbeats(beats: Mapping[str, Sequence[float]]) -> None:
    fig, ax = figure("An engine on the event loop makes everyone else wait", size=(11, 3.9))
    for line, times in enumerate(beats.values()):
        since = 1e3 * (np.array(times) - times[0])
        ax.plot(since, [line] * len(since), "|", color=BLUE, markersize=22, markeredgewidth=1)
        ax.text(0, line - 0.28, f"longest silence: {np.diff(since).max():.0f} ms")
    ax.set_yticks(range(len(beats)), list(beats))
    label = "time (ms). A mark is one turn of a task that asks to run every 2 ms"
    ax.set(xlabel=label, ylim=(len(beats) - 0.55, -0.6))
    footnote(fig, measured_here())


def seats_taken(runs: Mapping[str, Sequence[int]], present: Sequence[int]) -> None:
    """For each server, the requests that it runs after each step; and the clients still there."""
    fig, ax = figure("Unless it is aborted, a request runs on for nobody", size=(10, 4.2))
    ax.fill_between(range(len(present)), present, step="post", color="#DDDDDD", label="clients")
    for (name, seats), colour, line in zip(runs.items(), (ORANGE, BLUE), ("--", "-"), strict=True):
        label = f"{name}: {sum(seats)} tokens computed"
        ax.step(range(len(seats) + 1), [*seats, 0], line, where="post", color=colour, label=label)
    ax.set(xlabel="step", ylabel="requests in the batch", xlim=(0, None))
    ax.set(ylim=(0, 1.45 * max(present)), yticks=range(max(present) + 1))
    ax.legend(loc="upper right")
    footnote(fig, "Counted from the plans of the engine's scheduler.")


def under_load(runs: Mapping[int, Sequence[Exchange]], seats: int) -> None:
    """`runs` has every exchange, for each number of clients."""
    title = "More clients buy throughput until the seats are full, and then only queueing"
    fig, axes = figure(title, columns=3, size=(12, 4.4), sharex=True)
    rates = [
        sum(len(e.token_ids) for e in run)
        / (max(e.times[-1] for e in run) - min(e.sent for e in run))
        for run in runs.values()
    ]
    axes[0].plot(list(runs), rates, "o-", color=BLUE)
    firsts = [[e.time_to_first_token for e in run] for run in runs.values()]
    pauses = [[pause for e in run for pause in e.pauses] for run in runs.values()]
    for ax, samples in ((axes[1], firsts), (axes[2], pauses)):
        middle, tail = 1e3 * np.array([np.percentile(each, [50, 95]) for each in samples]).T
        ax.plot(list(runs), tail, "s--", color=ORANGE, label="95th percentile")
        ax.plot(list(runs), middle, "o-", color=BLUE, label="median")
    names = "Throughput (tokens/s)", "Time to first token (ms)", "Pause between events (ms)"
    for ax, name in zip(axes, names, strict=True):
        log_axis(ax, "x", base=2)
        ax.axvline(seats, color=INK, linewidth=1, linestyle=":")
        ax.set_title(name, loc="left")
        ax.set(xlabel="clients at once", xticks=list(runs), ylim=(0, None))
    axes[0].text(seats, 0, f"{seats} seats ", ha="right", va="bottom")
    axes[1].legend(loc="upper left")
    footnote(fig, measured_here())


def cost_of_http(data: Recorded) -> None:
    names = {
        "offline": "generate, with no server",
        "served": "served, events in rounds",
        "served, unpaced": "served, events as they come",
    }
    [served] = data.where(contender="served")
    title = f"With 64 streaming clients, the server keeps {served['share_of_offline']:.0%}"
    fig, ax = figure(f"{title} of the engine's speed", size=(10, 3.2))
    for line, row in enumerate(data.rows):
        rate = row["tokens_per_second"]
        ax.barh(line, rate, 0.6, color=GREY if row["contender"] == "offline" else BLUE)
        text = f" {row['share_of_offline']:.0%}"
        if "tokens_per_event" in row:
            text += f", {row['tokens_per_event']:.1f} tokens an event"
        ax.text(rate, line, text, va="center_baseline")
    ax.set_yticks(range(len(data.rows)), [names[row["contender"]] for row in data.rows])
    ax.set(xlabel="tokens/s", ylim=(len(data.rows) - 0.5, -0.5))
    ax.margins(x=0.25)
    footnote(fig, f"Model: {served['model']}, {data.label}.")
