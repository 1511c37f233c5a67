"""The figures of lesson 12 that show numbers."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from torch import Tensor

from minillm.course import style
from minillm.course.recorded import Recorded
from minillm.course.simulated_gpu import Span
from minillm.course.stopwatch import model_label

SCHEMA_SHAPES = {"llama-3.1-8b": "Llama-3.1-8B", "llama-3.2-1b": "Llama-3.2-1B"}
SCHEMA_CASES = ("plain", "schema", "plain, not ahead", "schema, not ahead")
WORK = {  # a colour, a hatch and a label
    "schedule": (style.PALE, "", "schedule and launch"),
    "mask": (style.ORANGE, "", "build the mask"),
    "forward": (style.SKY, "", "forward pass"),
    "sample": (style.GREEN, "////", "sampler"),
}


def tails(scores: Mapping[str, Tensor], kept: Mapping[str, Mapping[str, int]]) -> None:
    """For each prompt: its scores [vocab_size], and how many tokens each filter keeps."""
    counts = [
        f"After {prompt!r}, " + ", ".join(f"{name} keeps {count}" for name, count in own.items())
        for prompt, own in kept.items()
    ]
    fig, axes = style.figure(
        "Every filter cuts the ranked tokens at one place",
        columns=len(scores),
        size=(11, 4.6),
        alt=f"Each token's probability against its rank, on log axes. {'. '.join(counts)}.",
        sharey=True,
    )
    for ax, (prompt, own_scores) in zip(axes, scores.items(), strict=True):
        probs = own_scores.softmax(dim=0).sort(descending=True).values.tolist()
        ax.plot(range(1, len(probs) + 1), probs, color=style.INK, lw=1.5)
        for index, (name, count) in enumerate(kept[prompt].items()):
            look = {"marker": style.MARKERS[index], "ms": 14 - 3 * index, "ls": ""}
            ax.plot(count, probs[count - 1], label=f"{name} keeps {count:,}", **look)
        style.log_axis(ax, "x")
        ax.set(title=f"{prompt} ...", xlabel="rank", yscale="log", ylim=(1e-9, 3))
        ax.set_yticks([1, 1e-3, 1e-6, 1e-9], ["1", "1e-3", "1e-6", "1e-9"])
        ax.minorticks_off()
        ax.legend(loc="upper right")
    axes[0].set(ylabel="probability")
    style.footnote(fig, f"{model_label()}. A marker is the last token that a filter keeps.")


def closing_in(scores: Tensor, pivots: Sequence[float], cutoff: float) -> None:
    """The rounds of one search."""
    fig, (spread, rounds) = style.figure(
        f"{len(pivots)} rounds find the cutoff among {len(scores):,} scores",
        rows=2,
        size=(11, 5.4),
        alt="Above, a histogram of the scores, with the cutoff marked. Below, a line for each "
        "round, with its pivot and the range that is left. The range soon shrinks to a point.",
        sharex=True,
        height_ratios=[1, 2.2],
    )
    spread.hist(scores.tolist(), bins=120, color=style.GREY, log=True)
    style.log_axis(spread, "y")
    spread.set(ylabel="tokens")
    for ax in (spread, rounds):
        ax.axvline(cutoff, color=style.INK, ls="--", lw=1)
    spread.annotate(" the cutoff", (cutoff, 0.8), xycoords=("data", "axes fraction"))
    at_the_edge = rounds.get_yaxis_transform()
    is_in_range = scores.isfinite()
    for number, pivot in enumerate(pivots, 1):
        in_range = scores[is_in_range]
        rounds.hlines(number, float(in_range.min()), float(in_range.max()), style.SKY, lw=6)
        rounds.plot(pivot, number, "o", color=style.INK, ms=5)
        rounds.text(1, number, f"{len(in_range):,}", ha="right", va="center", transform=at_the_edge)
        is_in_range &= scores >= pivot if pivot <= cutoff else scores < pivot
    rounds.set(xlabel="score", ylabel="round", yticks=range(1, len(pivots) + 1, 2))
    rounds.margins(x=0.1)
    rounds.invert_yaxis()
    style.footnote(
        fig, "A bar is the range, and a dot is the pivot. On the right: the scores in range."
    )


def allowed_along(pieces: Sequence[str], counts: Mapping[str, Sequence[int]]) -> None:
    """How many tokens each kind of mask allowed, before each token of one output."""
    most = max(max(own) for own in counts.values())
    least = min(min(own) for own in counts.values())
    fig, ax = style.figure(
        f"Along one answer, a mask allows from {least:,} to {most:,} tokens",
        size=(11, 4.4),
        alt=f"For each token of an answer, bars for the number of tokens that these masks allowed "
        f"there: {' and '.join(counts)}. Very many are allowed inside the name, and few elsewhere.",
    )
    width = 0.8 / len(counts)
    for index, (name, own) in enumerate(counts.items()):
        places = np.arange(len(pieces)) + (index + 0.5) * width - 0.4
        ax.bar(places, own, width, label=name, hatch="//" * index, edgecolor="white")
    style.log_axis(ax, "y")
    ax.set(ylabel="tokens allowed", xlabel="the token that was then chosen", ylim=(0.5, None))
    ax.set_xticks(range(len(pieces)), [piece.replace(" ", "␣") for piece in pieces])
    ax.tick_params(axis="x", labelrotation=90 * (len(pieces) > 16))
    ax.grid(axis="y")
    ax.legend()
    style.footnote(fig, f"{model_label()}. The sign ␣ is a space.")


def masked_and_conditioned(
    prompt: str, masked: Mapping[str, int], conditioned: Mapping[str, float]
) -> None:
    """`masked` counts the draws of each answer, and `conditioned` gives its probability."""
    num_draws = sum(masked.values())
    shares = {
        "conditioned": [conditioned[answer] for answer in conditioned],
        f"masked, {num_draws} draws": [masked[answer] / num_draws for answer in conditioned],
    }
    told = [
        f"{answer.strip()}: {percent(exact)} conditioned and {percent(drawn)} masked"
        for answer, exact, drawn in zip(conditioned, *shares.values(), strict=True)
    ]
    fig, axes = style.figure(
        f"Masking is not conditioning: “{prompt} ...”",
        columns=2,
        size=(11, 3),
        alt=f"Two bar charts of each answer's share. {'. '.join(told)}.",
        sharey=True,
    )
    for ax, (name, own), colour in zip(axes, shares.items(), style.PALETTE, strict=False):
        bars = ax.barh([answer.strip() for answer in conditioned], own, color=colour)
        ax.bar_label(bars, [percent(share) for share in own], padding=4)
        ax.set(title=name, xlim=(0, 1.12), xticks=[])
        ax.spines["bottom"].set_visible(False)
    axes[0].invert_yaxis()
    style.footnote(fig, f"{model_label()}, at temperature 1.")


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def loops(title: str, runs: Mapping[str, Sequence[Span]]) -> None:
    """What the host and the simulated GPU did, in each loop."""
    ends = {name: max(span.end for span in spans) for name, spans in runs.items()}
    told = ", and ".join(f"{name!r} ends after {end} ms" for name, end in ends.items())
    fig, axes = style.figure(
        title,
        rows=len(runs),
        size=(11, 1.5 + 1.4 * len(runs)),
        alt=f"For each loop, a time line with a lane for the host and one for the GPU. {told}.",
        sharex=True,
        squeeze=False,
    )
    for ax, (name, spans) in zip(axes[:, 0], runs.items(), strict=True):
        for span in spans:
            colour, hatch, _ = WORK[span.work]
            y = int(span.lane == "host")
            length = span.end - span.start
            ax.barh(y, length, 0.75, span.start, color=colour, hatch=hatch, edgecolor=style.INK)
            if not hatch:
                label = f"{span.work[0].upper()}{span.step}"
                ax.text(span.start + length / 2, y, label, ha="center", va="center", fontsize=11)
        ax.set_title(name, loc="left")
        ax.set_yticks([0, 1], ["GPU", "host"])
    axes[-1, 0].set(xlabel="simulated ms")
    keys = [
        Patch(
            fc=colour,
            ec=style.INK,
            hatch=hatch,
            label=label if hatch else f"{work[0].upper()}: {label}",
        )
        for work, (colour, hatch, label) in WORK.items()
    ]
    fig.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def cost_of_a_schema(data: Recorded) -> None:
    """Tokens a second with a JSON schema and without, running ahead and not, for each shape."""
    speeds = {
        label: {
            name: data.where(shape=shape, name=name)[0]["tokens_per_second"]
            for name in SCHEMA_CASES
        }
        for shape, label in SCHEMA_SHAPES.items()
    }
    shares = []
    descriptions = []
    for label, repeats in speeds.items():
        medians = {name: statistics.median(own) for name, own in repeats.items()}
        shares.append(f"{medians['schema'] / medians['plain']:.0%} on {label}")
        bars = "; ".join(f"{name}: {rounded(each)}" for name, each in medians.items())
        descriptions.append(f"On {label}, {bars}.")
    fig, axes = style.figure(
        f"Of its plain speed, a batch with a schema keeps {' and '.join(shares)}",
        columns=len(speeds),
        size=(12, 4),
        alt=f"Four bars of tokens a second for each model shape. {' '.join(descriptions)}",
        sharex=True,
        sharey=True,
    )
    for ax, (label, repeats) in zip(axes, speeds.items(), strict=True):
        draw_speeds(ax, repeats)
        ax.set_title(f"{label} shape", loc="left")
    axes[0].invert_yaxis()
    style.footnote(
        fig,
        f"Medians, with a tick for each run.\nminillm with random weights, {data.label}.",
    )


def draw_speeds(ax: Axes, repeats: Mapping[str, Sequence[float]]) -> None:
    for y, (name, own) in enumerate(repeats.items()):
        median = statistics.median(own)
        has_schema = name.startswith("schema")
        colour = style.ORANGE if has_schema else style.BLUE
        ax.barh(y, median, color=colour, hatch="//" * has_schema, edgecolor="white")
        ax.plot(own, [y] * len(own), "|", color=style.INK, ms=12)
        ax.annotate(rounded(median), (max(own), y), (8, -4), textcoords="offset points")
    ax.set_yticks(range(len(repeats)), list(repeats))
    ax.set(xlabel="tokens a second")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.margins(x=0.18)


def rounded(value: float) -> str:
    """To three digits, since a few percent is what there is to see."""
    return f"{float(f'{value:.3g}'):,.0f}"
