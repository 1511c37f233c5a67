"""A small model that guesses for a large one."""

from minillm.engine import Chunk, Limits, Plan
from minillm.runner.stepper import Stepper
from minillm.speculation.proposer import Proposer


class DraftModel(Proposer):
    """Writes its guesses straight into the request rows, so the host never waits for them.

    It has a paged cache of its own, addressed through the target's block tables. It samples from
    the same rows as the target too, so with the same penalties, filters and noise.
    """

    def __init__(self, stepper: Stepper, limits: Limits) -> None:
        self.stepper, self.budget = stepper, limits.max_num_batched_tokens
        self.context = stepper.step.model.config.max_positions
        self.num_computed = [0] * limits.max_num_seqs  # of each row, in the draft's cache
        self.hash_of_block: dict[int, bytes] = {}  # of the blocks that the draft has filled

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        return [0] * min(limit, self.context - len(token_ids))  # places, which before_step fills

    def before_step(self, plan: Plan) -> None:
        for chunk in plan.admitted:
            self.num_computed[chunk.request.row] = 0
        for chunk in plan.chunks:  # where the target went back, past rejected drafts, so do we
            row = chunk.request.row
            self.num_computed[row] = min(self.num_computed[row], chunk.start)
        chunks = [chunk for chunk in plan.chunks if chunk.num_drafts]
        for chunk in chunks:
            self.catch_up(chunk)
        for depth in range(max((chunk.num_drafts for chunk in chunks), default=0)):
            spans = []
            for chunk in chunks:
                if depth < chunk.num_drafts:
                    row, end = chunk.request.row, chunk.start + depth + 1
                    spans.append((row, self.num_computed[row], end, 1))
                    self.num_computed[row] = end
            self.stepper.run(spans)

    def catch_up(self, chunk: Chunk) -> None:
        """Compute the prompt, or whatever was generated while the batch was too large to draft."""
        request, size = chunk.request, self.stepper.step.state.block_size
        hashes = request.block_hashes[: min(request.num_published, chunk.start // size)]
        done = self.num_computed[request.row]
        for index in range(done // size, len(hashes)):  # the draft's own prefix hits
            if self.hash_of_block.get(request.blocks[index]) != hashes[index]:
                break
            done = (index + 1) * size
        # One token behind is usual, after a round that accepted everything. That one can wait.
        while done < chunk.start - 1:
            start, done = done, min(done + self.budget, chunk.start)
            self.stepper.run([(request.row, start, done, 0)])
        self.num_computed[request.row] = done
        for block in request.blocks[done // size :]:  # which this round may write to
            self.hash_of_block.pop(block, None)
        self.hash_of_block.update(zip(request.blocks, hashes[: done // size], strict=False))

    def close(self) -> None:
        self.stepper.close()
