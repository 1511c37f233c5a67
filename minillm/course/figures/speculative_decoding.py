"""Figures for lesson 05."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from minillm.course.recorded import Recorded
from minillm.course.stopwatch import measured_here, model_label
from minillm.course.style import BLUE, GREY, INK, MARKERS, ORANGE, PALE, SKY, figure, footnote

Round = tuple[int, int, list[int]]  # drafts made, drafts accepted, and the tokens that came out
COLUMNS = 84  # characters in a line of coloured text
HATCHED: dict[str, Any] = {"facecolor": "#FBE3AE", "edgecolor": ORANGE, "hatch": "//"}
ACCEPTED: dict[str, Any] = {"facecolor": BLUE, "edgecolor": "white"}
CORRECTED: dict[str, Any] = {"facecolor": "#FBE3AE", "edgecolor": INK}
REJECTED: dict[str, Any] = {"facecolor": PALE, "edgecolor": INK}
OWN: dict[str, Any] = {"facecolor": PALE, "edgecolor": "white"}


def step_cost(seconds: Mapping[int, float]) -> None:
    """The time of one step against the number of tokens in it."""
    sizes, ms = list(seconds), [1e3 * s for s in seconds.values()]
    title = f"A step of {sizes[-1]} tokens took {ms[-1] / ms[0]:.1f} times as long as a step of one"
    fig, ax = figure(title, size=(10, 3.8))
    ax.plot(sizes, [ms[0] * n for n in sizes], "s--", color=GREY, label="a step for each token")
    ax.plot(sizes, ms, "o-", color=BLUE, label="all in one step")
    ax.set(xlabel="tokens of one sequence", ylabel="time (ms)", xticks=sizes, ylim=(0, None))
    ax.legend()
    footnote(fig, measured_here())


def acceptance_text(
    runs: Mapping[str, Sequence[Round]], decode: Callable[[list[int]], str]
) -> None:
    """Each run's text, with every token marked by where it came from."""
    laid_out = [_lay_out(rounds, decode) for rounds in runs.values()]
    heights = [cells[-1][0] + 1.3 for cells in laid_out]
    fig, axes = figure(
        "Each accepted draft is a token that needed no step of its own",
        rows=len(runs),
        size=(10, 1.2 + 0.55 * len(runs) + 0.29 * sum(heights)),
        height_ratios=heights,
        squeeze=False,
    )
    for ax, (name, rounds), cells in zip(axes[:, 0], runs.items(), laid_out, strict=True):
        for line, column, text, look in cells:
            ax.add_patch(Rectangle((column, line + 0.08), len(text), 0.84, **look))
            font = {"family": "monospace", "color": "white" if look is ACCEPTED else INK}
            for place, character in enumerate(text, column):  # so that text and boxes stay aligned
                ax.text(place + 0.5, line + 0.68, character, ha="center", **font)
        drafted, accepted = (sum(counts) for counts in list(zip(*rounds, strict=True))[:2])
        counts = f"{len(cells)} tokens in {len(rounds)} steps, {accepted} of {drafted} drafts kept"
        ax.set_title(f"{name}: {counts}", loc="left", pad=4)
        ax.set(xlim=(-0.2, COLUMNS + 0.2), ylim=(cells[-1][0] + 1.3, 0))
        ax.set_axis_off()
    handles = [
        Patch(label="accepted draft", **ACCEPTED),
        Patch(label="the target's, replacing a draft", **CORRECTED),
        Patch(label="the target's, with no draft to judge", **OWN),
    ]
    axes[-1, 0].legend(handles=handles, ncols=3, loc="upper left", bbox_to_anchor=(0, 0))
    footnote(fig, f"{model_label()}, greedy. The engine's own steps.")


def _lay_out(
    rounds: Sequence[Round], decode: Callable[[list[int]], str]
) -> list[tuple[int, int, str, dict[str, Any]]]:
    """The line, column, text and look of each token. A font may lack anything beyond ASCII."""
    cells, line, column = [], 0, 0
    for drafted, accepted, token_ids in rounds:
        for index, token in enumerate(token_ids):
            text = "".join(
                c if " " <= c <= "~" else "¶" if c == "\n" else "·" for c in decode([token])
            )[:COLUMNS]
            if column + len(text) > COLUMNS:
                line, column = line + 1, 0
            look = ACCEPTED if index < accepted else CORRECTED if accepted < drafted else OWN
            cells.append((line, column, text, look))
            column += len(text)
    return cells


def overlap(words: Sequence[str], p: Tensor, q: Tensor) -> None:
    """The proof of rejection sampling, as a picture."""
    title = "Rejection sampling moves the proposer's excess to where the target wants more"
    fig, (left, right) = figure(title, columns=2, size=(10, 4), sharey=True)
    shared = p.minimum(q)
    for ax, whole, name, rest, look in (
        (left, q, "the proposer offers q", "rejected", REJECTED),
        (right, p, "the target wants p", "redrawn", HATCHED),
    ):
        extra = whole - shared
        ax.bar(words, shared.tolist(), color=SKY, label=f"accepted: {shared.sum():.2f}")
        label = f"{rest}: {extra.sum():.2f}"
        bars = ax.bar(words, extra.tolist(), bottom=shared.tolist(), label=label, **look)
        ax.bar_label(bars, [f"{value:.2f}" for value in whole], padding=2)
        ax.set(title=name, xlabel="token", ylim=(0, 1.25 * float(p.maximum(q).max())))
        ax.legend(loc="upper left" if ax is left else "upper right")
    left.set_ylabel("probability")
    footnote(fig, "Exact values. The plain blue part, min(p, q), is the same on both sides.")


def sampled_against_exact(
    title: str, words: Sequence[str], p: Tensor, samples: Mapping[str, Tensor]
) -> None:
    """For each method, the share of each token among its samples, against p."""
    fig, axes = figure(title, columns=len(samples), size=(10, 3.8), sharey=True, squeeze=False)
    for ax, (name, tokens) in zip(axes[0], samples.items(), strict=True):
        shares = (tokens.bincount(minlength=len(p)) / len(tokens)).tolist()
        bars = ax.bar(words, shares, color=SKY, label="sampled")
        ax.bar_label(bars, fmt="%.3f", label_type="center")
        places = np.arange(len(p))
        ax.hlines(p.tolist(), places - 0.46, places + 0.46, color=INK, label="exact: p")
        ax.set(title=name, xlabel="token")
    axes[0, 0].set_ylabel("share of samples")
    axes[0, -1].legend()
    footnote(fig, f"{len(tokens):,} samples for each method.")


def acceptance_by_method(temperatures: Sequence[float], rates: Mapping[str, Tensor]) -> None:
    """`rates` are [repeats, temperatures]. One that was computed exactly has a single repeat."""
    fig, ax = figure("Shared noise accepts nearly as many drafts as rejection sampling")
    places, looks = np.arange(len(temperatures)), [ACCEPTED, HATCHED, REJECTED]
    for index, ((name, rate), look) in enumerate(zip(rates.items(), looks, strict=True)):
        percent = 100 * rate
        error = (2 * percent.std(0) / len(rate) ** 0.5).tolist() if len(rate) > 1 else None
        heights = percent.mean(0).tolist()
        bars = ax.bar(places + 0.28 * (index - 1), heights, 0.26, yerr=error, label=name, **look)
        ax.bar_label(bars, fmt="%.0f", padding=2)
    ax.set_xticks(places, map(str, temperatures))
    ax.set(xlabel="temperature", ylabel="drafts accepted (%)", ylim=(0, 108))
    ax.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), columnspacing=1)
    footnote(
        fig, f"{model_label()} and its rounded copy, on one answer. Whisker: 2 standard errors."
    )


def speed_up(runs: Mapping[str, Mapping[int, tuple[float, float]]]) -> None:
    """For each task and each k, 0 included: tokens per step, and seconds."""
    best = (
        f"{max(tokens for tokens, _ in run.values()):.1f} ({task})" for task, run in runs.items()
    )
    title = f"Tokens a step with lookup, at best: {', '.join(best)}"
    fig, (left, right) = figure(title, columns=2, sharey=True)
    for (name, run), marker in zip(runs.items(), MARKERS, strict=False):
        left.plot(list(run), [tokens for tokens, _ in run.values()], marker=marker, label=name)
        right.plot(list(run), [run[0][1] / seconds for _, seconds in run.values()], marker=marker)
    _against_k(left, list(run), "tokens per step, counted")
    _against_k(right, list(run), "speed-up, measured (times)")
    left.legend(loc="upper left")
    right.tick_params(labelleft=True)
    footnote(fig, f"Greedy, each timed once. {measured_here()}")


def _against_k(ax: Axes, ks: Sequence[int], label: str) -> None:
    ax.axhline(1, color=GREY, linestyle=":", linewidth=1.5)
    ax.set(xlabel="k, the most drafts in a round", ylabel=label, xticks=ks)
    ax.grid(axis="y")


def recorded_speed_ups(record: Recorded) -> None:
    """Each case against the same engine without speculation, and any cost of a round."""
    rows = [row for row in record.rows if "speed_up" in row]
    gains = [row["speed_up"] for row in rows]
    title = f"Speculation gave {min(gains):.1f} to {max(gains):.1f} times the speed"
    fig, ax = figure(title, size=(10, 2 + 0.36 * len(rows)))
    names = []
    for place, row in enumerate(rows):
        is_lookup = row["proposer"] == "lookup"
        size, proposer = row["target"].split("-")[1], "lookup" if is_lookup else "135M"
        names.append(f"{proposer} for {size}, {row['task']}, k = {row['k']}")
        bars = ax.barh(place, row["speed_up"], **ACCEPTED if is_lookup else HATCHED)
        label = f"{row['speed_up']:.2f} ({row['acceptance']:.0%} of drafts kept)"
        ax.bar_label(bars, [label], padding=5, fontsize=12, bbox={"color": "white", "pad": 1})
    ax.axvline(1, color=GREY, linestyle=":", linewidth=1.5)
    ax.set_yticks(range(len(rows)), names)
    ax.set(xlabel="speed-up over no speculation (times)", xlim=(0, 1.65 * max(gains)))
    ax.invert_yaxis()
    handles = [Patch(label="prompt lookup", **ACCEPTED), Patch(label="draft model", **HATCHED)]
    ax.legend(handles=handles, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    notes = [f"SmolLM2, greedy, one request, {record.label}."]
    for row in record.where(task="cost of a round"):
        cost = f"a round of {row['k']} drafts costs {row['plain_steps_per_round']:.2f} plain steps"
        notes.append(f"With a {row['proposer']} drafting for a {row['target']}, {cost}.")
    footnote(fig, "\n".join(notes))
