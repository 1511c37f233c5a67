"""Saving a benchmark's rows with what they were measured on."""

import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from minillm.course.recorded import FORMAT_VERSION

DATA = Path(__file__).parents[1] / "figures" / "data"


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


class Record:
    """Prints each row, and keeps figures/data/NAME.json up to date with the rows so far."""

    def __init__(self, name: str) -> None:
        self.path = DATA / f"{name}.json"
        packages = ["torch", "transformers"] + (["triton"] if torch.cuda.is_available() else [])
        command = ["python -m", f"benchmarks.{Path(sys.argv[0]).stem}", *sys.argv[1:]]
        self.rows: list[dict[str, Any]] = []
        self.content = {
            "version": FORMAT_VERSION,
            "command": " ".join(command),
            "hardware": hardware(),
            "packages": {package: metadata.version(package) for package in packages},
            "rows": self.rows,
        }

    def add(self, **row: Any) -> None:
        row = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        print(json.dumps(row), flush=True)
        self.rows.append(row)
        self.path.write_text(json.dumps(self.content, indent=1) + "\n")


def median_seconds(contenders: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            runs[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in runs.items()}
