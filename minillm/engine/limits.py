from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that the scheduler and the block pool work within, settled at start."""

    num_blocks: int
    block_size: int
    max_model_len: int  # prompt plus output; never more than the pool holds
    max_num_seqs: int
    max_num_batched_tokens: int  # the token budget of one step
    enable_prefix_caching: bool = True
