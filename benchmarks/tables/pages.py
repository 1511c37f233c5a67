"""Which blocks each page has, and how they are put in. A page marks a block's place like this:

<!-- generated: race -->
<!-- end -->
"""

import re
from collections.abc import Callable

from benchmarks.tables import engines, experts, features, kernels, quantization, race, serving

Blocks = dict[str, Callable[[], str]]

PAGES: dict[str, Blocks] = {
    "README.md": {
        "headline": race.headline,
        "cpu-headline": engines.cpu_headline,
    },
    "docs/performance.md": {
        "workloads": race.workloads,
        "headline": race.headline,
        "race": race.times,
        "side-by-side": race.side_by_side,
        "roofline": race.roofline,
        "race-commands": race.commands,
        "batch-invariance": features.batch_invariance,
        "constraints": features.constraints,
        "weight-update": features.weight_update,
        "experts": experts.workloads,
        "experts-touched": experts.touched,
        "expert-kernels": experts.kernels,
        "granite": experts.granite,
        "ladder": engines.ladder,
        "cpu": engines.cpu,
        "queue": engines.queue,
        "small-engine": engines.small_engine,
        "speculation": features.speculation,
        "speculation-costs": features.speculation_costs,
        "quantized-race": quantization.race,
        "quantized-products": quantization.products,
        "quantized-cpu": quantization.cpu,
        "fp8-cache": features.fp8_cache,
        "kernels": kernels.kernels,
        "serving": serving.throughput,
        "serving-load": serving.under_load,
        "lm-eval": serving.lm_eval,
    },
    "docs/quantization.md": {"quantized-perplexity": quantization.perplexity},
}
BLOCK = re.compile(r"<!-- generated: (\S+) -->\n(?:(?!<!-- generated).)*?<!-- end -->", re.DOTALL)


def filled(page: str, blocks: Blocks) -> str:
    """The page with each block written anew, and the rest as it was."""
    found = BLOCK.findall(page)
    if sorted(found) != sorted(blocks):
        wrong = [name for name in {*found, *blocks} if found.count(name) != (name in blocks)]
        raise ValueError(
            f"these blocks are unknown, or not marked exactly once: {', '.join(sorted(wrong))}"
        )

    def write(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- generated: {name} -->\n\n{blocks[name]()}\n\n<!-- end -->"

    return BLOCK.sub(write, page)
