"""A kernel's recorded time and bandwidth, beside its alternatives and a plain copy."""

from minillm.course import style
from minillm.course.recorded import Recorded

NAMES = {"triton": "minillm's kernel", "torch": "PyTorch twin"}


def against_copy(data: Recorded, *ops: str) -> None:
    """A row of panels for each operation. The title is about the last, at its largest size."""
    [copy] = data.where(op="copy")
    ours, twin = (
        max(data.where(op=ops[-1], impl=impl), key=lambda row: row["rows"]) for impl in NAMES
    )
    fig, axes = style.figure(
        f"At {ours['rows']:,} rows, the kernel has "
        f"{ours['gb_per_s'] / copy['gb_per_s']:.0%} of a copy's bandwidth, and "
        f"{twin['microseconds'] / ours['microseconds']:.0f} times the PyTorch twin's",
        columns=2,
        rows=len(ops),
        size=(11.5, 1.2 + 3.3 * len(ops)),
        squeeze=False,
    )
    for op, (time, bandwidth) in zip(ops, axes, strict=True):
        impls = dict.fromkeys(row["impl"] for row in data.where(op=op))
        for impl, marker in zip(impls, style.MARKERS, strict=False):
            rows = data.where(op=op, impl=impl)
            sizes = [row["rows"] for row in rows]
            look = {"marker": marker, "label": NAMES.get(impl, impl), "zorder": 2 + (impl in NAMES)}
            time.plot(sizes, [row["microseconds"] for row in rows], **look)
            bandwidth.plot(sizes, [row["gb_per_s"] for row in rows], **look)
        bandwidth.axhline(copy["gb_per_s"], color=style.INK, ls="--", lw=1.5, label="plain copy")
        time.set(title=f"{op}: time", ylabel="microseconds (log scale)")
        bandwidth.set(title=f"{op}: bandwidth", ylabel="necessary bytes moved (GB/s)")
        style.log_axis(time, "y")
        for ax in (time, bandwidth):
            style.log_axis(ax, "x", base=2)
            ax.set(xticks=sizes, xlabel=f"rows of {ours['width']:,}")
            ax.grid(axis="y")
    fig.legend(*bandwidth.get_legend_handles_labels(), loc="outside right center")
    style.footnote(fig, f"Times {data.label} by {data.command}.")
