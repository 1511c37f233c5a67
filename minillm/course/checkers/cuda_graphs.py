"""The exercises of lesson 09."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minillm.course.exercises import Mistake
from minillm.ops import sampling

EOS = 0


def sample(answer: Callable[..., Tensor]) -> None:
    generator, count = torch.Generator().manual_seed(0), 64
    scores = torch.randn(count, 50, generator=generator)
    rows, positions = torch.randperm(count, generator=generator).int(), torch.arange(count).int()
    seeds, cold = torch.arange(count), torch.zeros(count)
    varied = torch.tensor([0.0, 0.7, 1.0, 3.0]).repeat(count // 4)
    none, top_3 = torch.full([count], -torch.inf), scores.topk(3).values[:, -1]
    cases = [
        ("greedy rows", none, cold, "At temperature 0 the noise must vanish. Multiply by it."),
        ("mixed temperatures", none, varied, "Look temperatures and seeds up through `rows`."),
        ("cutoffs", top_3, varied, "Compare the cutoff with the score before adding the noise."),
    ]
    for name, cutoffs, temperatures, hint in cases:
        arguments = scores, cutoffs, rows, positions, temperatures, seeds
        got = answer(*(each.clone() for each in arguments))
        if not isinstance(got, Tensor) or got.shape != (count,):
            raise Mistake("It does not return one token for each row.", "Take `argmax(-1)`.")
        if wrong := int((got != sampling.sample(*arguments)).sum()):
            raise Mistake(f"With {name}, {wrong} of {count} tokens are not the engine's.", hint)
    try:  # a meta tensor has a shape and no values, so whatever needs a value fails
        answer(*(each.to("meta") for each in arguments))
    except (RuntimeError, TypeError):
        raise Mistake(
            "Its tokens are right, but it needs a tensor's values on the host.",
            "Use no `if` on a tensor, `.item()`, `.tolist()`, `nonzero` or indexing by a mask. "
            "Compute every row in the same way, on the device of `scores`.",
        ) from None


def choose_sizes(answer: Callable[[int, float], list[int]]) -> None:
    for most, slack in [(4, 0.0), (8, 1.0), (20, 0.5), (256, 0.25), (100, 0.125)]:
        got, given = list(answer(most, slack)), f"For most={most} and slack={slack}"
        if not got or got != sorted(set(got)) or got[-1] != most:
            raise Mistake(f"{given}, it gives {got}.", "The sizes must rise, and end at `most`.")
        for batch in range(1, most + 1):
            if (size := next(size for size in got if size >= batch)) > batch * (1 + slack):
                hint = "The batch that suffers most is one larger than the size before."
                raise Mistake(f"{given}, a batch of {batch} is padded to {size}.", hint)
        fewest, uncovered = 0, 1
        while uncovered <= most:
            fewest, uncovered = fewest + 1, int(uncovered * (1 + slack)) + 1
        if len(got) > fewest:
            hint = "Make each size as large as the smallest batch that it serves allows."
            raise Mistake(f"{given}, it takes {len(got)} graphs where {fewest} would do.", hint)


class Script:
    """A device with fixed tokens, which notes how many steps were launched at each wait."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.launched = tokens, 0
        self.launched_at_wait: dict[int, int] = {}

    def launch(self) -> Any:
        script, step = self, self.launched
        self.launched += 1
        if step >= 100:
            raise Mistake("It never stops launching.", "Stop at `max_tokens`, or after EOS.")

        class Step:
            def result(self) -> int:
                script.launched_at_wait.setdefault(step, script.launched)
                return script.tokens[step] if step < len(script.tokens) else 99

        return Step()


def ahead_until_eos(answer: Callable[[Any, int, int], list[int]]) -> None:
    cases = [([5, 6, 7, 8], 4), ([5], 1), ([5, 6, EOS], 9), ([EOS], 9), ([5, 6, EOS], 3)]
    for tokens, max_tokens in cases:
        device = Script(tokens)
        got = answer(device, max_tokens, EOS)
        given = f"With tokens {tokens}, eos={EOS} and max_tokens={max_tokens}"
        if device.launched > max_tokens:
            hint = "The limit is known beforehand, and a step past it would have no cache slot."
            raise Mistake(f"{given}, it launches {device.launched} steps.", hint)
        if got != tokens:
            hint = "Keep EOS, drop the token after it, and collect the last step too."
            raise Mistake(f"{given}, it returns {got}.", hint)
        if device.launched > len(tokens) + 1:
            hint = "Launch nothing once you have seen EOS."
            raise Mistake(f"{given}, it launches {device.launched} steps.", hint)
        for step in range(len(tokens)):
            launched, wanted = device.launched_at_wait.get(step, 0), min(step + 2, max_tokens)
            if launched != wanted:
                what = f"{given}, it waits for step {step} having launched {launched}"
                raise Mistake(f"{what}, not {wanted}.", "Launch one step more, and then wait.")
