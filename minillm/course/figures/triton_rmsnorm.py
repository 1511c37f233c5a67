"""The figures of lesson 07."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from minillm.course import style
from minillm.course.recorded import Recorded
from minillm.course.traffic import Call


def calls_by_part(calls: Sequence[Call], num_layers: int) -> None:
    parts = Counter(call.part for call in calls)
    fig, ax = style.figure(
        f"Norms make {parts['norms']} of the {len(calls)} PyTorch calls of one decode step",
        size=(10, 3.8),
    )
    names, counts = zip(*parts.most_common()[::-1], strict=True)
    bars = ax.barh(
        names, counts, color=[style.ORANGE if n == "norms" else style.SKY for n in names]
    )
    ax.bar_label(bars, padding=4)
    ax.set_xlabel("calls that compute or copy something")
    style.footnote(fig, f"One sequence, {num_layers} layers, every operation in plain PyTorch.")


def bytes_moved(ways: Mapping[str, Sequence[tuple[str, float]]]) -> None:
    """Each way is its kernels in order, with the bytes that each moves for one number."""
    totals = [sum(size for _, size in kernels) for kernels in ways.values()]
    fig, ax = style.figure(
        f"Fusion cuts {max(totals):.0f} bytes for each number to {min(totals):.0f}",
        size=(11, 3.6),
    )
    for y, kernels in enumerate(ways.values()):
        left = 0.0
        for name, size in kernels:
            ax.barh(y, size, left=left, color=style.SKY, edgecolor="white", linewidth=2)
            if size >= 1:
                text = f"{name.replace('_to_copy', 'cast')}\n{size:.0f}"
                ax.text(left + size / 2, y, text, ha="center", va="center", fontsize=12)
            left += size
        ax.text(left + 0.4, y, f"{left:.0f}", va="center", weight="bold")
    ax.set_yticks(range(len(ways)), list(ways))
    ax.invert_yaxis()
    ax.set_xlabel("bytes read and written for each bfloat16 number of the input")
    style.footnote(
        fig, "A box is one kernel. PyTorch's are traced; ours are their loads and stores."
    )


def reduction_tree(rounds: Sequence[Tensor], width: int) -> None:
    """`rounds` are the partial sums, each half as long as the one before."""
    block = len(rounds[0])
    fig, ax = style.figure(
        f"Halving sums a block of {block} in {len(rounds) - 1} rounds; padding must be zero",
        size=(10, 4.2),
    )
    for y, values in enumerate(rounds):
        for x, value in enumerate(values.tolist()):
            is_padding = y == 0 and x >= width
            box = {
                "boxstyle": "round,pad=0.45",
                "fc": style.PALE if is_padding else style.SKY,
                "lw": 0,
            }
            text = f"{value:g}" + (" (pad)" if is_padding else "")
            ax.text(x, y, text, ha="center", va="center", bbox=box)
            if y + 1 < len(rounds):
                ax.plot([x, x % (len(values) // 2)], [y + 0.17, y + 0.83], color=style.GREY, lw=1.5)
    ax.set_yticks(range(len(rounds)), ["squares", *(f"round {y}" for y in range(1, len(rounds)))])
    ax.set(xlim=(-0.6, block - 0.4), ylim=(len(rounds) - 0.6, -0.4), xlabel="place in the block")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    style.footnote(fig, f"A row of {width} numbers. The additions of a round can all run at once.")


def memory_held(held: Mapping[str, Sequence[int]], width: int) -> None:
    """Bytes held after inputs of 1, 2, 3 ... rows."""
    fig, ax = style.figure("A buffer for each shape keeps growing; two fixed buffers do not")
    for (name, sizes), colour, dashes in zip(
        held.items(), (style.RED, style.BLUE), ("-", "--"), strict=True
    ):
        mebibytes = [size / 2**20 for size in sizes]
        ax.plot(range(1, len(sizes) + 1), mebibytes, dashes, color=colour, label=name)
        ax.annotate(
            f"{mebibytes[-1]:,.0f} MiB",
            (len(sizes), mebibytes[-1]),
            (6, 0),
            textcoords="offset points",
            va="center",
        )
    ax.set(xlabel="different token counts seen so far", ylabel="memory held (MiB)")
    ax.grid(axis="y")
    ax.legend(loc="upper left")
    style.footnote(fig, f"One norm of width {width:,} in bfloat16, called with 1, 2, 3 ... tokens.")


def caching_gain(data: Recorded) -> None:
    def of(mode: str, cached: bool, field: str) -> float:
        [row] = data.where(mode=mode, cache_outputs=cached)
        return row[field]

    def change(mode: str) -> str:
        return f"{of(mode, True, 'ms_per_step') / of(mode, False, 'ms_per_step') - 1:+.1%}"

    modes = ["eager", "no caching allocator", "graphs"]
    fig, axes = style.figure(
        "Caching changes a step's time by\n"
        + ", ".join(f"{change(mode)} ({mode})" for mode in modes),
        columns=2,
        size=(11.5, 5),
    )
    panels = {"allocations_per_step": "allocations per step", "ms_per_step": "ms per step"}
    for ax, (field, label) in zip(axes, panels.items(), strict=True):
        for cached, colour, hatch in ((False, style.GREY, ""), (True, style.SKY, "//")):
            bars = ax.bar(
                [x + (0.2 if cached else -0.2) for x in range(len(modes))],
                [of(mode, cached, field) for mode in modes],
                width=0.38,
                color=colour,
                hatch=hatch,
                label="cached" if cached else "fresh",
            )
            ax.bar_label(bars, fmt="{:.4g}", padding=2, fontsize=12)
        ax.set_xticks(range(len(modes)), [mode.replace("g a", "g\na") for mode in modes])
        ax.set(ylabel=label, ymargin=0.12)
    fig.legend(*ax.get_legend_handles_labels(), title="outputs", loc="outside right center")
    source = f"Times {data.label} by {data.command}."
    style.footnote(fig, f"A decode step of 8 requests, Qwen3-0.6B's shape.\n{source}")
