"""Figures for lesson 04."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from minillm.course.recorded import Recorded
from minillm.course.stopwatch import measured_here, model_label
from minillm.course.style import BLUE, GREY, INK, ORANGE, PALE, SKY, figure, footnote
from minillm.engine import Plan

ROLES: dict[str, dict[str, Any]] = {
    "dropped before the head": {"facecolor": PALE, "edgecolor": "white"},
    "sampled": {"facecolor": BLUE, "edgecolor": "white"},
    "scored": {"facecolor": "#FBE3AE", "edgecolor": ORANGE, "hatch": "//"},
}
SWITCH = ["every row", "gathered"]


def head_cost(costs: Mapping[str, tuple[float, float]], num_tokens: int) -> None:
    """For each model: the head's share of a token's FLOPs, and the bytes of a prompt's logits."""
    title = "The head takes much of a small model's work, and any model's logits are large"
    fig, (left, right) = figure(title, columns=2, size=(10, 3.6), sharey=True)
    shares = [100 * share for share, _ in costs.values()]
    sizes = [size / 1e9 for _, size in costs.values()]
    left.bar_label(left.barh(list(costs), shares, color=ORANGE), fmt="%.0f%%", padding=4)
    left.set(xlabel="LM head's share of a token's FLOPs (%)", xlim=(0, 100))
    right.bar_label(right.barh(list(costs), sizes, color=BLUE), fmt="%.1f GB", padding=4)
    right.set(xlabel=f"logits of {num_tokens:,} tokens, float32 (GB)", xlim=(0, 1.25 * max(sizes)))
    left.invert_yaxis()
    footnote(fig, "Counted from each model's shape. FLOPs of the weight matrices only.")


def rows_per_step(plans: Sequence[Plan]) -> None:
    """Each step's flat batch, a cell for each token, marked by what becomes of its row."""
    kept = [sum(len(c.scored) + len(c.sampled) for c in plan.chunks) for plan in plans]
    total, width = sum(plan.num_tokens for plan in plans), max(plan.num_tokens for plan in plans)
    title = f"Of {total} rows, {sum(kept)} need logits, and the plan says which"
    fig, ax = figure(title, size=(10, 1.9 + 0.5 * len(plans)))
    dropped, sampled, scored = ROLES.values()
    for step, plan in enumerate(plans):
        cells = [(chunk, p) for chunk in plan.chunks for p in range(chunk.start, chunk.end)]
        for row, (chunk, p) in enumerate(cells):
            look = sampled if p in chunk.sampled else scored if p in chunk.scored else dropped
            ax.add_patch(Rectangle((row - 0.46, step - 0.42), 0.92, 0.84, **look))
            font = {"color": "white", "weight": "bold"} if look is sampled else {}
            name = f"{chunk.request.request_id}{p}"
            ax.text(row, step, name, ha="center", va="center", **font)
        ax.text(width - 0.3, step, f"{kept[step]} of {plan.num_tokens} kept", va="center")
    ax.set(xlim=(-0.6, width + 1.6), ylim=(len(plans) - 0.4, -0.6), ylabel="step")
    ax.set(xticks=range(width), yticks=range(len(plans)), xlabel="row of the flat batch")
    handles = [Patch(label=name, **look) for name, look in ROLES.items()]
    ax.legend(handles=handles, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    footnote(fig, "The engine's own plans. A15 is position 15 of request A.")


def saving(flops: Sequence[tuple[int, int]], seconds: Sequence[float], num_tokens: int) -> None:
    """Without and then with the gather: FLOPs of the layers and of the head, and the time."""
    totals = [sum(pair) for pair in flops]
    title = (
        f"With the gather, a prefill had {totals[1] / totals[0]:.0%} of the FLOPs "
        f"and took {seconds[1] / seconds[0]:.0%} of the time"
    )
    fig, (left, right) = figure(title, columns=2, size=(10, 3.1), sharey=True)
    layers, head = ([count / 1e9 for count in part] for part in zip(*flops, strict=True))
    left.barh(SWITCH, layers, color=SKY, label="layers")
    bars = left.barh(SWITCH, head, left=layers, label="LM head", **ROLES["scored"])
    left.bar_label(bars, [f"{total / 1e9:.3g}" for total in totals], padding=4)
    left.set(xlabel="counted (GFLOPs)", xlim=(0, 1.2 * max(totals) / 1e9))
    left.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    _pair(right, [1e3 * s for s in seconds], "measured (ms)")
    left.invert_yaxis()
    footnote(fig, f"A prompt of {num_tokens} tokens. {measured_here()}")


def recorded_saving(record: Recorded) -> None:
    """Time and peak memory of a long prefill on a GPU."""
    [off], [on] = (record.where(gather_before_matmul=gather) for gather in (False, True))
    times, peaks = ([off[field], on[field]] for field in ("milliseconds", "peak_mb"))
    title = (
        f"On a GPU, the gather saved {1 - times[1] / times[0]:.0%} of the time "
        f"and {1 - peaks[1] / peaks[0]:.0%} of the working memory"
    )
    fig, (left, right) = figure(title, columns=2, size=(10, 2.8), sharey=True)
    _pair(left, times, "time (ms)")
    _pair(right, peaks, "peak beyond weights and KV cache (MB)")
    left.invert_yaxis()
    footnote(fig, f"Prefill of {on['tokens']:,} tokens, {on['shape']} shape, {record.label}.")


def _pair(ax: Axes, values: Sequence[float], label: str) -> None:
    bars = ax.barh(SWITCH, values, color=[GREY, BLUE])
    ax.bar_label(bars, [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in values], padding=4)
    ax.set(xlabel=label, xlim=(0, 1.2 * max(values)))


def scores_across_chunks(
    words: Sequence[str],
    ours: Sequence[float],
    expected: Sequence[float],
    chunk_sizes: Sequence[int],
) -> None:
    """`ours` and `expected` are the logprobs of every token but the first."""
    fig, ax = figure("A chunk's first token is scored by the chunk before it", size=(10, 4.6))
    edges = [0, *accumulate(chunk_sizes)]
    for label, at_seam, look in (
        ("scored in its own step", False, {"color": SKY}),
        ("scored a step earlier", True, ROLES["scored"]),
    ):
        places = [p for p in range(1, len(words)) if (p in edges) == at_seam]
        ax.bar(places, [-ours[p - 1] for p in places], label=label, **look)
    surprise = [-logprob for logprob in expected]
    ax.plot(range(1, len(words)), surprise, "D", color=INK, label="transformers, in one pass")
    top = 1.2 * max(surprise)
    for step, size in enumerate(chunk_sizes):
        ax.axvline(edges[step] - 0.5, color=GREY, linestyle="--", linewidth=1.2)
        ax.text(edges[step] + size / 2 - 0.5, top, f"step {step}", ha="center", va="top")
    ax.text(0, 0.02 * top, "no score", ha="center", va="bottom", rotation=90, color="#555555")
    ax.set_xticks(range(len(words)), [word.strip() or "(space)" for word in words], fontsize=12)
    ax.set(xlabel="token of the prompt", ylabel="minus logprob (nats)", ylim=(0, top))
    ax.set_xlim(-0.5, len(words) - 0.5)
    ax.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    footnote(fig, f"{model_label()}, {max(chunk_sizes)} tokens a step.")
