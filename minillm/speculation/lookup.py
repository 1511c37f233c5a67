"""Prompt lookup (Saxena, 2023): guess that the text will repeat itself."""

from minillm.speculation.proposer import Proposer


class PromptLookup(Proposer):
    def __init__(self, longest: int = 4, shortest: int = 2) -> None:
        self.longest = longest
        self.shortest = shortest

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """What followed the latest earlier copy of the longest ending that has one."""
        text = "".join(map(chr, token_ids))  # a character per token, for Python's fast search
        for size in range(min(self.longest, len(text) - 1), self.shortest - 1, -1):
            found = text.rfind(text[-size:], 0, len(text) - 1)
            if found >= 0:
                following = token_ids[found + size : found + size + limit]
                return (following * limit)[:limit]  # if it runs into the end, it is a cycle
        return []
