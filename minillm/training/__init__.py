"""Sharing an engine with a trainer.

    updates.py   takes the trainer's new weights
    sleep.py     lends it the KV cache's memory
    device.py    what both ask of a GPU

Each of these changes runs between steps, with no request unfinished. Each empties the prefix
cache, whose keys and values are then out of date or gone.
"""
