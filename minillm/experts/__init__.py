"""Mixtures of experts: a block that takes the place of a layer's MLP.

    block.py     the block
    layouts.py   the ways in which checkpoints name and stack its weights
    checks.py    which of a user's ops keep it out of a graph

The arithmetic is in `minillm.ops.experts`, and its kernels are in `minillm_kernels.experts`.
"""
