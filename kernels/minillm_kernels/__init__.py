"""Triton twins of the operations in `minillm.ops`, one family to a file.

`card` and `shapes` import no Triton, so that the PyTorch side can share them.
"""
