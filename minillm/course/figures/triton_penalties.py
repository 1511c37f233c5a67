"""The figures of lesson 06."""

from collections.abc import Callable, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from minillm.course import style
from minillm.course.traffic import Call


def bytes_per_score(calls: Sequence[Call], num_scores: int, needed: int) -> None:
    """Each call's bar starts where the one before it ended."""
    total = sum(call.moved for call in calls) / num_scores
    fig, ax = style.figure(
        f"{len(calls)} PyTorch calls move {total:.0f} bytes for each score; the job needs {needed}",
        size=(10, 5.6),
    )
    bars = [(call.read / num_scores, call.written / num_scores) for call in calls]
    start = 0.0
    for y, (read, written) in enumerate(bars):
        ax.barh(y, read, left=start, color=style.BLUE, label=None if y else "read")
        look = {"color": style.ORANGE, "hatch": "//", "label": None if y else "written"}
        ax.barh(y, written, left=start + read, **look)
        start += read + written
        ax.text(start + 1, y, f"{start:.0f}", va="center")
    ax.barh(len(calls) + 0.5, needed, color=style.GREEN)
    ax.text(
        needed + 1, len(calls) + 0.5, f"{needed}: each input once, the result once", va="center"
    )
    names = [call.name.strip("_").replace("bitwise_", "") for call in calls]
    ax.set_yticks([*range(len(calls)), len(calls) + 0.5], [*names, "one pass"])
    ax.set(xlabel="bytes moved per score, running total", ylabel="call, in order")
    ax.invert_yaxis()
    ax.legend(loc="upper right")
    style.footnote(fig, "Counted from the sizes of each call's tensors: the same on every machine.")


def _cell(ax: Axes, x: float, y: float, text: str, colour: str, size: int = 13) -> None:
    ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white", lw=2))
    ax.text(x, y, text, ha="center", va="center", fontsize=size)


def _bare(ax: Axes) -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def program_grid(programs: dict[tuple[int, int], tuple[Tensor, Tensor]]) -> None:
    """`programs` maps (row, block) to that program's offsets and mask."""
    rows, blocks = (1 + max(key[axis] for key in programs) for axis in (0, 1))
    block = len(programs[0, 0][0])
    fig, ax = style.figure(
        f"A grid of {rows} x {blocks} programs covers the scores; a mask trims the overhang",
        size=(10, 4.8),
    )
    for (row, index), (offsets, mask) in programs.items():
        left, y = index * (block + 0.4), row * 1.8
        ax.text(left - 0.5, y - 0.62, f"program ({row}, {index})", fontsize=12, weight="bold")
        for lane, (offset, live) in enumerate(zip(offsets.tolist(), mask.tolist(), strict=True)):
            text = str(offset) if live else f"{offset}\nmasked"
            _cell(ax, left + lane, y, text, style.SKY if live else style.PALE, 13 if live else 11)
    columns = range(blocks * block)
    ax.set_xticks([column + column // block * 0.4 for column in columns], map(str, columns))
    ax.set_yticks([row * 1.8 for row in range(rows)], map(str, range(rows)))
    ax.set(xlim=(-0.6, blocks * (block + 0.4) - 0.8), ylim=(rows * 1.8 - 1.2, -1.1))
    ax.set(xlabel="column (token id)", ylabel="row of scores")
    _bare(ax)
    style.footnote(
        fig,
        "Each number is an offset in memory. A masked offset is in the next row, or past the end.",
    )


def packed_bits(words: Tensor) -> None:
    fig, ax = style.figure(
        "Token t is bit t % 32 of word t // 32, and bit 31 is the sign", size=(11, 3.4)
    )
    for index, word in enumerate(words.tolist()):
        for bit in range(32):
            is_set = word >> bit & 1
            colour = style.ORANGE if is_set else style.PALE
            _cell(ax, bit, index, str(index * 32 + bit) if is_set else "", colour, 12)
        ax.text(-0.8, index, f"= {word:,}", va="center")
    ax.add_patch(Rectangle((30.5, -0.5), 1, len(words), fill=False, edgecolor=style.INK, lw=2))
    ax.text(31, -0.65, "sign", ha="center")
    ax.set_xticks([31, *range(28, -1, -4)])
    ax.set_yticks(range(len(words)))
    ax.set(xlim=(31.7, -7), ylim=(len(words) - 0.4, -1), xlabel="bit", ylabel="word")
    _bare(ax)
    style.footnote(fig, "A bit that is set shows its token id. On the right: the word as an int32.")


def counts_with_drafts(
    steps: Sequence[tuple[list[int], Tensor]], decode: Callable[[list[int]], str]
) -> None:
    """Each step is its drafts and the counts [rows, vocabulary] that its rows were penalised by.

    Draws the step whose drafts are the most varied.
    """
    drafts, counts = max(steps, key=lambda step: (len(set(step[0])), len(step[0])))
    commonest = counts[0].argsort(descending=True, stable=True)[:3].tolist()
    tokens = list(dict.fromkeys([*drafts, *(token for token in commonest if counts[0, token])]))

    def name(token: int) -> str:
        return ascii(decode([token]))

    fig, ax = style.figure(
        "Each row of a speculative step counts the drafts before it", size=(10, 4.6)
    )
    grown = torch.diff(counts, dim=0, prepend=counts[:1])
    for row in range(len(counts)):
        for x, token in enumerate(tokens):
            text = f"{int(counts[row, token])}" + ("  (+1)" if grown[row, token] else "")
            _cell(ax, x, row, text, style.ORANGE if grown[row, token] else style.PALE)
    labels = [f"row {row}: after draft {name(token)}" for row, token in enumerate(drafts, 1)]
    ax.set_yticks(range(len(counts)), ["row 0: committed tokens only", *labels])
    ax.set_xticks(range(len(tokens)), map(name, tokens))
    ax.set(xlim=(-0.5, len(tokens) - 0.5), ylim=(len(counts) - 0.5, -0.5))
    ax.set_xlabel("token, and the count that its score was penalised by")
    _bare(ax)
    style.footnote(
        fig, "One step of the engine. Each count is the drop in a score, over the penalty."
    )
