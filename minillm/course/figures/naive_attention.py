"""Figures of lesson 01: the work that a cache saves, masks, batches and the roofline."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from minillm.course.stopwatch import measured_here
from minillm.course.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE,
    RED,
    figure,
    footnote,
    log_axis,
)

NEEDED = {"facecolor": BLUE, "edgecolor": "white"}
WASTED = {"facecolor": ORANGE, "edgecolor": "white", "hatch": "//"}
MISSING = {"facecolor": "white", "edgecolor": RED, "hatch": "xx"}
UNUSED = {"facecolor": PALE, "edgecolor": "white"}


def draw_cell(ax: Axes, row: int, column: int, look: Mapping[str, str]) -> None:
    cell = Rectangle((column - 0.5, row - 0.5), 1, 1, linewidth=1.5)
    cell.update(dict(look))
    ax.add_patch(cell)


def as_grid(ax: Axes, rows: int, columns: int) -> None:
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal")
    ax.set(xticks=range(columns), yticks=range(rows))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def legend_of(looks: Mapping[str, Mapping[str, str]]) -> list[Patch]:
    patches = [Patch(label=label) for label in looks]
    for patch, look in zip(patches, looks.values(), strict=True):
        patch.update(dict(look))
    return patches


def positions_computed(runs: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """Each run is the positions that went through the model, step by step."""
    fig, axes = figure("With a cache, each position goes through the model once", len(runs))
    looks = {"computed for the first time": NEEDED, "computed again": WASTED}
    looks["read from the cache"] = UNUSED
    for ax, (name, steps) in zip(axes, runs.items(), strict=True):
        seen: set[int] = set()
        for row, step in enumerate(steps):
            for position in seen - set(step):
                draw_cell(ax, row, position, UNUSED)
            for position in step:
                draw_cell(ax, row, position, WASTED if position in seen else NEEDED)
            seen |= set(step)
        as_grid(ax, len(steps), len(seen))
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        ax.set(xlabel="position in the sequence", ylabel="step")
        ax.set_title(f"{name}: {sum(map(len, steps))} positions computed")
    axes[-1].legend(handles=legend_of(looks), loc="upper left", bbox_to_anchor=(1, 1))
    fig.set_size_inches(11.5, 3.9)
    footnote(fig, "The positions that each generation loop passed to the forward pass.")
    plt.show()


def time_per_token(
    lengths: Sequence[int], recomputed: Sequence[float], cached: Sequence[float]
) -> None:
    gain = recomputed[-1] / cached[-1]
    fig, ax = figure(f"At {lengths[-1]:,} tokens, the cache makes a step {gain:.1f} times as fast")
    ax.plot(lengths, np.multiply(recomputed, 1e3), "s--", color=ORANGE, label="recomputing")
    ax.plot(lengths, np.multiply(cached, 1e3), "o-", color=BLUE, label="with a KV cache")
    ax.set(xlabel="tokens so far", ylabel="time for the next token (ms)")
    ax.set(xlim=(0, None), ylim=(0, 1.1e3 * max(*recomputed, *cached)))
    ax.grid(axis="y")
    ax.legend(loc="best")
    footnote(fig, measured_here())
    plt.show()


def masks(visible: Mapping[str, Tensor], prefix: int) -> None:
    """Each mask is [queries, keys]. Its last rows are the new tokens, and any others padding."""
    total = next(iter(visible.values())).shape[1]
    title = f"{total - prefix} new tokens after {prefix} cached: wrong, wasteful and right"
    fig, axes = figure(title, len(visible), size=(11.5, 4.3))
    for ax, (name, mask) in zip(axes, visible.items(), strict=True):
        first = total - len(mask)
        for position, row in enumerate(mask.tolist(), start=first):
            for key, is_seen in enumerate(row):
                if is_seen:
                    draw_cell(ax, position, key, NEEDED if position >= prefix else WASTED)
                else:
                    draw_cell(ax, position, key, MISSING if key <= position else UNUSED)
        as_grid(ax, total, total)
        ax.axvline(prefix - 0.5, color=INK, linewidth=1.5)
        ax.set(title=name, xlabel="key (cached | new)", yticks=range(first, total))
    axes[0].set_ylabel("position of the query")
    looks = {"seen": NEEDED, "hidden": UNUSED, "wrongly hidden": MISSING, "thrown away": WASTED}
    axes[-1].legend(handles=legend_of(looks), loc="upper left", bbox_to_anchor=(1, 1))
    footnote(fig, "The keys that got a weight above zero when each function was run.")
    plt.show()


def batch_times(sizes: Sequence[int], steps: Sequence[float], attention: Sequence[float]) -> None:
    cost = steps[-1] / steps[0]
    title = f"A decode step for {sizes[-1]} sequences takes {cost:.1f} times as long as for one"
    fig, (left, right) = figure(title, 2, size=(11, 4.4))
    alone = np.multiply(sizes, steps[0])
    left.plot(sizes, alone * 1e3, ":", color=GREY, label="if served one by one")
    left.plot(sizes, np.multiply(steps, 1e3), "o-", color=BLUE, label="the whole step")
    left.plot(sizes, np.multiply(attention, 1e3), "^--", color=ORANGE, label="its attention loop")
    left.set(ylabel="time for a step (ms)", ylim=(0, 1.6e3 * max(steps)))
    right.plot(sizes, np.divide(sizes, steps), "o-", color=BLUE, label="in one batch")
    right.plot(sizes, np.divide(sizes, alone), ":", color=GREY, label="if served one by one")
    right.set(ylabel="tokens per second", ylim=(0, None))
    for ax in (left, right):
        ax.set(xlabel="sequences in the batch", xlim=(0, None))
        ax.grid(axis="y")
    left.legend(loc="upper right")
    right.set_ylim(top=1.35 * right.get_ylim()[1])  # room for the legend
    right.legend(loc="upper left")
    footnote(fig, measured_here())
    plt.show()


def roofline(
    bandwidth: float,
    flop_rate: float,
    decode: Mapping[int, tuple[float, float, float]],
    prefill: Mapping[int, tuple[float, float, float]],
) -> None:
    """Each point is (FLOPs, bytes, seconds), by the number of tokens in the step."""
    fig, ax = figure(
        "Memory sets the roof of a small decode step, and arithmetic that of a prefill",
        size=(10, 5.6),
    )
    ridge = flop_rate / bandwidth
    intensities = [flop / moved for flop, moved, _ in (*decode.values(), *prefill.values())]
    x = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2])
    label = f"the roof: {bandwidth / 1e9:,.0f} GB/s, then {flop_rate / 1e9:,.0f} GFLOP/s"
    ax.plot(x, np.minimum(x * bandwidth, flop_rate) / 1e9, color=INK, label=label)
    ax.axvline(ridge, color=GREY, linestyle=":", linewidth=1.5)
    for text, side, shift in (("bound by memory", "right", -8), ("bound by arithmetic", "left", 8)):
        ax.annotate(
            text, (ridge, 0.95), (shift, 0), xycoords=("data", "axes fraction"),
            textcoords="offset points", ha=side, color="#555555",
        )  # fmt: skip
    for points, look, colour, name in (
        (decode, "o", BLUE, "decode, labelled by sequences"),
        (prefill, "s", GREEN, "prefill, labelled by tokens"),
    ):
        places = {n: (f / moved, f / time / 1e9) for n, (f, moved, time) in points.items()}
        ax.plot(*zip(*places.values(), strict=True), look, color=colour, markersize=9, label=name)
        for count, place in places.items():
            ax.annotate(str(count), place, (7, -15), textcoords="offset points", color=colour)
    log_axis(ax, "x")
    log_axis(ax, "y")
    low = ax.get_ylim()[0]
    ax.set_ylim(low / 1.5, flop_rate / 1e9 * (flop_rate / 1e9 / low) ** 0.15)
    ax.set(xlabel="arithmetic intensity (FLOPs per byte)", ylabel="speed (GFLOP/s)")
    ax.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    footnote(fig, f"FLOPs and bytes are counted. {measured_here()}")
    plt.show()
