"""With this folder on PYTHONPATH, Python behaves as if Triton were not installed."""

import sys

sys.modules["triton"] = None
