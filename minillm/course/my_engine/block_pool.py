"""Who holds which block of the KV cache (PagedAttention: Kwon et al., 2023)."""

import hashlib
import math
from collections import OrderedDict

from .request import Request


def hash_block(parent: bytes, token_ids: list[int]) -> bytes:
    """Name a full block. Its keys depend on all earlier tokens, so its name includes `parent`."""
    return hashlib.sha256(parent + repr(token_ids).encode()).digest()


class BlockPool:
    """A block is in `free` exactly when no request holds it. It keeps its contents until reused."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.free = OrderedDict.fromkeys(range(num_blocks))  # the least recently used first
        self.ref_counts = [0] * num_blocks
        self.tables: dict[Request, list[int]] = {}  # each request's blocks, in order
        self.hashes: dict[Request, list[bytes]] = {}  # of its blocks that are full and computed
        self.block_of_hash: dict[bytes, int] = {}  # the prefix cache
        self.hash_of_block: dict[int, bytes] = {}

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)

    def evict(self) -> int:
        """Take the free block that has gone unused for longest, and forget what it held."""
        block, _ = self.free.popitem(last=False)
        if block in self.hash_of_block:
            name = self.hash_of_block.pop(block)
            del self.block_of_hash[name]
        return block

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Make a request's blocks hold `num_tokens`. False, and no change, if they cannot."""
        table = self.tables[request]
        num_missing = self.blocks_for(num_tokens) - len(table)
        if num_missing > len(self.free):
            return False
        for _ in range(num_missing):
            block = self.evict()
            self.ref_counts[block] = 1
            table.append(block)
        return True

    def release(self, request: Request) -> None:
        """Take back a request's blocks. The last goes first, as it is no use without the rest."""
        for block in reversed(self.tables.pop(request)):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free[block] = None
        del self.hashes[request]
        request.num_computed = 0

    def next_hash(self, request: Request, hashes: list[bytes]) -> bytes:
        """The name of the request's block that follows those named in `hashes`."""
        start = len(hashes) * self.block_size
        parent = hashes[-1] if hashes else b""
        return hash_block(parent, request.token_ids[start : start + self.block_size])

    def publish(self, request: Request) -> None:
        """Enter in the prefix cache each block of a request that has become full and computed."""
        hashes = self.hashes[request]
        while len(hashes) < request.num_computed // self.block_size:
            block = self.tables[request][len(hashes)]
            name = self.next_hash(request, hashes)
            hashes.append(name)
            if name not in self.block_of_hash:  # another request may have been quicker
                self.block_of_hash[name] = block
                self.hash_of_block[block] = name

    def find_prefix(self, request: Request) -> list[bytes]:
        """The names of the cached blocks that a request begins with.

        Its last token is never among them, since sampling needs that token's logits.
        """
        hashes: list[bytes] = []
        while len(hashes) < (len(request.token_ids) - 1) // self.block_size:
            name = self.next_hash(request, hashes)
            if name not in self.block_of_hash:
                break
            hashes.append(name)
        return hashes

    def admit(self, request: Request) -> bool:
        """Give a request blocks for all its tokens, cached ones first. False if they do not fit."""
        hashes = self.find_prefix(request)
        hits = [self.block_of_hash[name] for name in hashes]
        num_shared = sum(self.ref_counts[block] > 0 for block in hits)  # these cost no free block
        if self.blocks_for(len(request.token_ids)) - num_shared > len(self.free):
            return False
        for block in hits:
            self.free.pop(block, None)
            self.ref_counts[block] += 1
        self.tables[request] = hits
        self.hashes[request] = hashes
        request.num_computed = len(hits) * self.block_size
        return self.grow(request, len(request.token_ids))
