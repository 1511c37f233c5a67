"""`speculative_config`, checked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minillm.speculation.proposer import Proposer
from minillm.validation import check_choice, check_int, refuse

COMMON_KEYS = ["num_speculative_tokens", "disable_by_batch_size"]
KEYS = {
    "draft_model": ["method", "model", *COMMON_KEYS],
    "ngram": ["method", "prompt_lookup_max", "prompt_lookup_min", *COMMON_KEYS],
    "proposer": COMMON_KEYS,
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str  # "draft_model", "ngram", or "proposer" for the user's own
    model: str | os.PathLike[str] = ""
    num_speculative_tokens: int = 4
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    disable_by_batch_size: int = 8

    def most_drafting(self, max_num_seqs: int) -> int:
        """The most sequences that have drafts in one step."""
        return min(self.disable_by_batch_size, max_num_seqs)

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, proposer: object) -> SpeculativeConfig:
        if not isinstance(proposer, Proposer | None):
            refuse("proposer", "an instance of a minillm.speculation.Proposer", proposer)
        if not isinstance(given, Mapping | None):
            refuse("speculative_config", "a dict", given)
        given = dict(given or {})
        method = "proposer"
        if proposer is None:
            method = given.get("method", "draft_model")
            check_choice("speculative_config['method']", method, ["draft_model", "ngram"])
        for key, value in list(given.items()):
            check_choice(f"each key of speculative_config for a {method}", key, KEYS[method])
            if key not in ("method", "model"):
                least = 0 if key == "num_speculative_tokens" else 1
                check_int(f"speculative_config[{key!r}]", value, least)
                given[key] = int(value)
        if method == "draft_model" and not given.get("model"):
            raise ValueError("speculative_config needs a 'model', or 'method': 'ngram'")
        # A default gives way to the other bound, if only that one is given.
        default_longest = max(cls.prompt_lookup_max, given.get("prompt_lookup_min", 0))
        longest = given.setdefault("prompt_lookup_max", default_longest)
        shortest = given.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, longest))
        if shortest > longest:
            refuse("prompt_lookup_min", f"at most prompt_lookup_max, {longest}", shortest)
        given["method"] = method
        return cls(**given)
