"""Who holds which block of the KV cache.

Blocks and block tables are from PagedAttention (Kwon et al., 2023). Naming a block by the hash
of its whole prefix is how vLLM caches prefixes.
"""

import hashlib
from array import array
from collections import OrderedDict

from minillm.engine.plan import Limits
from minillm.engine.request import Request


def hash_block(parent: bytes, token_ids: list[int]) -> bytes:
    """Name a full block. Its keys depend on every earlier token, so its name does too."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes()).digest()


class BlockPool:
    """Invariant: a block is in `free` exactly when its reference count is 0.

    A free block keeps its contents and its hash until it is handed out again, so the free
    list is the prefix cache, and taking from its front evicts the least recently used block.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.block_size = limits.block_size
        self.ref_counts = [0] * limits.num_blocks
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(limits.num_blocks))
        self.block_of_hash: dict[bytes, int] = {}
        self.hash_of_block: dict[int, bytes] = {}

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def admit(self, request: Request) -> bool:
        """Give a request blocks for all its tokens, cached ones first. False if they don't fit."""
        hits = self.find_prefix(request)
        shared = sum(self.ref_counts[block] > 0 for block in hits)  # these cost no free block
        if self.blocks_for(request.num_tokens) - shared > len(self.free):
            return False
        for block in hits:
            self.free.pop(block, None)
            self.ref_counts[block] += 1
        request.blocks = hits
        request.num_published = len(hits)
        request.num_computed = len(hits) * self.block_size
        return self.grow(request, request.num_tokens)

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Make a request's blocks hold `num_tokens`. False, and no change, if they cannot."""
        if num_tokens <= len(request.blocks) * self.block_size:
            return True
        missing = self.blocks_for(num_tokens) - len(request.blocks)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            block = self.evict()
            self.ref_counts[block] = 1
            request.blocks.append(block)
        return True

    def evict(self) -> int:
        """Take the free block that has gone unused for longest, and forget what it held."""
        block, _ = self.free.popitem(last=False)
        if block in self.hash_of_block:
            del self.block_of_hash[self.hash_of_block.pop(block)]
        return block

    def release(self, request: Request) -> None:
        # Last block first, so that it is evicted first: a tail is no use without its head.
        for block in reversed(request.blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free[block] = None
                if block not in self.hash_of_block:  # nothing in it to keep
                    self.free.move_to_end(block, last=False)
        request.blocks = []
        request.num_computed = 0
        request.num_published = 0

    def find_prefix(self, request: Request) -> list[int]:
        """The cached blocks that a request begins with."""
        if not self.shares(request):
            return []
        # A hit gives keys and values but no logits, so it ends before the first token to need any.
        limit = request.unscored.start if request.unscored else len(request.token_ids) - 1
        hits: list[int] = []
        for index in range(limit // self.block_size):
            block = self.block_of_hash.get(self.hash_at(request, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def publish(self, request: Request) -> None:
        """Offer to later requests each full block whose ids are known and whose write is planned.

        Even a request of the same step may use it: a layer writes all keys before it attends.
        """
        if request.num_computed < (request.num_published + 1) * self.block_size:
            return  # as in most steps, no further block is full
        num_full = min(request.num_computed, len(request.token_ids)) // self.block_size
        while request.num_published < min(num_full, len(request.blocks)) and self.shares(request):
            name = self.hash_at(request, request.num_published)
            if name not in self.block_of_hash:
                block = request.blocks[request.num_published]
                self.block_of_hash[name] = block
                self.hash_of_block[block] = name
            request.num_published += 1

    def unpublish(self, request: Request, start: int) -> None:
        """Withdraw a request's blocks from position `start` on: they are unwritten, or spoilt."""
        for name in request.block_hashes[start // self.block_size :]:
            if name in self.block_of_hash:
                del self.hash_of_block[self.block_of_hash.pop(name)]

    def shares(self, request: Request) -> bool:
        return self.limits.enable_prefix_caching or request.params.n > 1

    def hash_at(self, request: Request, index: int) -> bytes:
        """The hash of a request's block `index`. Callers ask in order, and each is made once."""
        hashes = request.block_hashes
        size = self.block_size
        if index == len(hashes):
            # Without prefix caching, a root of their own still lets n samples share their prompt.
            root = b"" if self.limits.enable_prefix_caching else repr(request.request_id).encode()
            token_ids = request.token_ids[index * size : (index + 1) * size]
            hashes.append(hash_block(hashes[-1] if hashes else root, token_ids))
        return hashes[index]
