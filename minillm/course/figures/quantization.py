"""The figures of lesson 14 that show numbers."""

from collections.abc import Mapping, Sequence

from matplotlib.ticker import LogLocator
from torch import Tensor

from minillm.course import style
from minillm.course.figures.experts import Curves, draw


def levels(formats: Curves) -> None:
    """`formats` has each one's positive levels."""
    fig, (linear, logarithmic) = style.figure(
        "An integer's levels are evenly spaced, and a float's spread out as they grow",
        columns=2,
        size=(11, 3.6),
        alt=f"The positive levels of {', '.join(formats)}, as ticks on a line. On a linear axis "
        "the integers are evenly spaced, and the floats crowd towards 0. On a log axis the floats "
        "are evenly spaced, and e4m3 reaches about 2,000 times further down than int8.",
        sharey=True,
    )
    for ax in (linear, logarithmic):
        for line, values in enumerate(formats.values()):
            shares = [value / max(values) for value in values]
            ax.vlines(shares, line - 0.3, line + 0.3, color=style.PALETTE[line], lw=1)
    linear.set_yticks(range(len(formats)), list(formats))
    linear.set(xlabel="level ÷ largest level", ylim=(len(formats) - 0.4, -0.6))
    logarithmic.set(xlabel="the same, on a log axis")
    style.log_axis(logarithmic, "x")
    logarithmic.set_xticks([1e-4, 1e-2, 1])
    style.footnote(fig, "Each format also has 0, and the same levels below 0.")


def weight_outliers(weight: Tensor, name: str) -> None:
    weight = weight.cpu() / float(weight.std())
    largest = float(weight.abs().max())
    each_output = weight.abs().amax(dim=1)
    fig, (weights, outputs) = style.figure(
        f"The largest weight is {largest:.0f} standard deviations out, but a typical output's "
        f"largest is {each_output.median():.0f}",
        columns=2,
        size=(11, 4),
        alt="On the left, a histogram of one matrix's weights, with counts on a log axis. Nearly "
        "all lie in a narrow bell. On the right, the largest absolute weight of each output. "
        f"{int((each_output > largest / 2).sum())} of {len(weight):,} outputs reach half of the "
        "matrix's largest.",
    )
    weights.hist(weight.flatten().numpy(), bins=121, range=(-largest, largest))
    style.log_axis(weights, "y")
    weights.set(xlabel="weight, in standard deviations", ylabel="weights", ylim=(0.5, None))
    outputs.plot(each_output, ".", markersize=4)
    outputs.set(xlabel="output", ylabel="its largest, in the same unit", ylim=(0, None))
    style.footnote(fig, f"{name}, the matrix whose largest weight stands out most.")


def gains(counts: Sequence[int], products: Curves, steps: Curves, context: int) -> None:
    """Both have seconds for each of the first `counts`, and their first curve is 16 bits."""
    plain = next(iter(steps.values()))
    speeds = {
        name: [before / after for before, after in zip(plain, own, strict=True)]
        for name, own in steps.items()
    }
    told = [f"{name} from {own[0]:.1f} to {own[-1]:.1f}" for name, own in speeds.items()]
    fig, (times, gain) = style.figure(
        "Smaller weights pay for a few requests, and the gain fades as the batch grows",
        columns=2,
        size=(11, 4.8),
        alt="On the left, the least time for the layers' products against the tokens, on log "
        "axes. Each format is flat at first, lower for fewer bits. The weight-only formats then "
        "join the 16-bit line, and W8A8 stays at half of it. On the right, the gain of a whole "
        f"decode step, from 1 to {counts[len(plain) - 1]} requests: {', '.join(told[1:])}.",
    )
    draw(times, counts, {name: [1e3 * each for each in own] for name, own in products.items()})
    style.log_axis(times, "y")
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    times.set(title="the layers' products alone", xlabel="tokens in the step")
    times.set(ylabel="least time, ms", xticks=counts[::2])
    times.legend(loc="upper left")
    draw(gain, counts[: len(plain)], speeds)
    gain.set(title=f"a decode step, with contexts of {context:,} tokens", xlabel="requests")
    gain.set(ylabel="times as fast as 16 bits", ylim=(0, None), xticks=counts[: len(plain) : 2])
    style.footnote(
        fig,
        "Calculated for Llama 3.1 8B from an H100's rates, and not measured.\n"
        "W8A16 is hidden by W8A8 up to 128 tokens. From 256 on, 16 bits, W8A16 and W4A16 coincide.",
    )


def activation_outliers(by_feature: Tensor, by_token: Tensor, names: Sequence[str]) -> None:
    """Two products' inputs, [tokens, features]."""
    features = by_feature.cpu().abs().median(dim=0).values  # a few tokens could make a mean
    tokens = by_token.abs().amax(dim=1).cpu()
    fig, (left, right) = style.figure(
        f"One feature is {features.max() / features.median():.0f} times the typical one, and one "
        f"token {tokens.max() / tokens.median():,.0f} times",
        columns=2,
        size=(11, 4.2),
        alt="On the left, each feature's median absolute value over the tokens. A typical one is "
        f"{features.median():.2f}, and feature {features.argmax()} has {features.max():.1f}. On "
        "the right, each token's largest absolute value, on a log axis. The median is "
        f"{tokens.median():.1f}, and the token at position {tokens.argmax()} has "
        f"{tokens.max():,.0f}.",
    )
    left.plot(features, lw=1.2)
    left.set(title=names[0], xlabel="feature", ylabel="median absolute value", ylim=(0, None))
    right.plot(tokens, ".", color=style.RED)
    style.log_axis(right, "y")
    right.set(title=names[1], xlabel="position of the token", ylabel="largest absolute value")
    style.footnote(fig, f"The inputs of two products, for the {len(tokens)} tokens of our text.")


def rotation(before: Tensor, after: Tensor, size: int) -> None:
    """One token's features."""
    vectors = {"as it is": before.cpu(), f"rotated, {size} features at a time": after.cpu()}
    largest = [float(vector.abs().max()) for vector in vectors.values()]
    _, axes = style.figure(
        f"The rotation takes the largest value from {largest[0]:.1f} to {largest[1]:.1f}",
        columns=2,
        size=(11, 3.8),
        alt="One token's features, before and after the rotation, on the same axis. Before it, "
        f"the tallest spike is at feature {before.abs().argmax()}. After it, each spike is shared "
        f"among {size} neighbours.",
        sharey=True,
    )
    for ax, (name, vector) in zip(axes, vectors.items(), strict=True):
        ax.vlines(range(len(vector)), 0, vector, lw=1)
        ax.set(title=name, xlabel="feature")
    axes[0].set_ylabel("value")


def divergences(measured: Mapping[str, float], num_tokens: int) -> None:
    ranked = dict(sorted(measured.items(), key=lambda item: -item[1]))
    told = [f"{name}: {value:.2g}" for name, value in reversed(ranked.items())]
    fig, ax = style.figure(
        "With well-placed scales, eight bits cost little, and four cost far more",
        size=(11, 1.4 + 0.34 * len(ranked)),
        alt=f"The KL divergence of each choice, on a log axis. {'; '.join(told)}.",
    )
    ax.plot(list(ranked.values()), list(ranked), "o")
    for name, value in ranked.items():
        ax.annotate(f"{value:.2g}", (value, name), (8, 0), textcoords="offset points", va="center")
    style.log_axis(ax, "x")
    ax.set(xlabel="KL divergence from the unrounded model")
    ax.margins(x=0.12)
    ax.grid(axis="x")
    style.footnote(fig, f"Means over {num_tokens} tokens of one text. Lower is better.")
