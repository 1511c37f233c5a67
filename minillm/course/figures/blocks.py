"""Block maps: who holds each block of the pool, after the steps of a trace."""

import io
from collections.abc import Mapping

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from minillm.course.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PALE,
    PINK,
    RED,
    SKY,
    YELLOW,
    figure,
    footnote,
)
from minillm.course.trace import Step, Trace

SOURCE = "Drawn from the engine's block pool."
Colour = tuple[float, float, float, float]
SHARED = to_rgba(YELLOW, 0.9)


def colours(trace: Trace) -> dict[str, Colour]:
    """Light enough to write on."""
    own = [BLUE, GREEN, PINK, RED, SKY]
    return {name: to_rgba(own[i % len(own)], 0.5) for i, name in enumerate(trace.jobs)}


def holders(step: Step, size: int) -> dict[int, tuple[list[str], range]]:
    """For each block in use, the requests that hold it and the positions that it has."""
    found: dict[int, tuple[list[str], range]] = {}
    for name, table in step.tables.items():
        for index, block in enumerate(table.blocks):
            positions = range(index * size, min((index + 1) * size, table.num_computed))
            found.setdefault(block, ([], positions))[0].append(name)
    return found


def block_map(title: str, trace: Trace, moments: Mapping[int, str]) -> None:
    """A line for each of the steps in `moments`, under its caption. For up to about 16 blocks."""
    size, count, colour = trace.limits.block_size, trace.limits.num_blocks, colours(trace)
    fig, ax = figure(title, size=(11, 1.9 + 0.55 * len(moments)))
    for line, index in enumerate(moments):
        step = trace.steps[index]
        held = holders(step, size)
        for block in range(count):
            corner = block - 0.45, line - 0.4
            if block in held:
                names, positions = held[block]
                face = colour[names[0]] if len(names) == 1 else SHARED
                ax.add_patch(Rectangle(corner, 0.9 * len(positions) / size, 0.8, facecolor=face))
                ax.text(block, line, "+".join(names), ha="center", va="center_baseline")
            elif block in step.cached:
                ax.add_patch(Rectangle(corner, 0.9, 0.8, fc=PALE, ec=GREY, hatch="///"))
            edge = INK if block in held else GREY
            ax.add_patch(Rectangle(corner, 0.9, 0.8, fill=False, edgecolor=edge))
    ax.set_yticks(range(len(moments)), list(moments.values()))
    ax.set(xticks=range(count), xlim=(-0.6, count - 0.4), ylim=(len(moments) - 0.5, -0.5))
    ax.set_xlabel(f"block of the pool ({size} slots each, coloured as far as they are filled)")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    handles = [
        Patch(fc=SHARED, ec=INK, label="shared"),
        Patch(fc=PALE, ec=GREY, hatch="///", label="free, and cached"),
        Patch(fc="white", ec=GREY, label="free, and empty"),
    ]
    ax.legend(handles=handles, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    footnote(fig, SOURCE)


def live_block_map(title: str, trace: Trace, still: int) -> None:
    """An animation with a frame for each step. A viewer that cannot play it shows step `still`."""
    from IPython import display

    fig, (pool, tables) = figure(title, rows=2, size=(10, 5), height_ratios=[4, 3])
    footnote(fig, f"{SOURCE} A5 is the key and value of request A's token 5.")
    frames = []
    for index in range(len(trace.steps)):
        draw_slots(pool, trace, index)
        draw_tables(tables, trace, index)
        picture = io.BytesIO()
        fig.savefig(picture, format="png")
        fig.set_layout_engine("none")  # or the frames would shift against each other
        frames.append(Image.open(picture).convert("RGB"))
    plt.close(fig)
    movie = io.BytesIO()
    frames[still].save(
        movie, "PNG", save_all=True, default_image=True, append_images=frames, duration=1200
    )
    display.display(display.Image(movie.getvalue()))


def draw_slots(ax: Axes, trace: Trace, index: int) -> None:
    size, count, colour = trace.limits.block_size, trace.limits.num_blocks, colours(trace)
    held = holders(trace.steps[index], size)
    ax.clear()
    for block in range(count):
        names, positions = held.get(block, ([], range(0)))
        for slot, position in enumerate(positions):
            face = colour[names[0]] if len(names) == 1 else SHARED
            ax.add_patch(Rectangle((block - 0.42, slot - 0.5), 0.84, 1, fc=face, ec="white"))
            ax.text(block, slot, f"{''.join(names)}{position}", ha="center", va="center_baseline")
        edge = {"ec": INK, "lw": 1.5} if names else {"ec": GREY, "ls": ":"}
        ax.add_patch(Rectangle((block - 0.42, -0.5), 0.84, size, fill=False)).set(**edge)
    ax.set(xticks=range(count), yticks=range(size), xlabel="block", ylabel="slot")
    ax.set(xlim=(-0.6, count - 0.4), ylim=(size - 0.4, -0.6))
    ax.set_title(f"The pool after step {index}", loc="left")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def draw_tables(ax: Axes, trace: Trace, index: int) -> None:
    step, colour = trace.steps[index], colours(trace)
    begun = {span.name for earlier in trace.steps[: index + 1] for span in earlier.spans}
    ax.clear()
    for line, name in enumerate(trace.jobs):
        if name not in step.tables:
            state = "finished" if name in begun else "not started"
            ax.text(-0.4, line, state, color="#555555", va="center_baseline")
            continue
        for entry, block in enumerate(step.tables[name].blocks):
            ax.add_patch(Rectangle((entry - 0.42, line - 0.42), 0.84, 0.84, fc=colour[name]))
            ax.text(entry, line, str(block), ha="center", va="center_baseline")
    ax.set_yticks(range(len(trace.jobs)), list(trace.jobs))
    ax.set(xticks=[], ylabel="request")
    ax.set(xlim=(-0.6, trace.limits.num_blocks - 0.4), ylim=(len(trace.jobs) - 0.5, -0.5))
    ax.set_title("The block tables", loc="left")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
