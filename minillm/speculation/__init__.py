"""Speculative decoding (Leviathan et al., 2023; Chen et al., 2023): guess, then verify at once.

The engine's verifier is the ordinary sampler followed by `minillm.ops.tokens.commit`.
"""

from minillm.speculation.lookup import PromptLookup
from minillm.speculation.proposer import Proposer
from minillm.speculation.rejection import rejection_sample

__all__ = ["PromptLookup", "Proposer", "rejection_sample"]
