"""Saving a benchmark's rows with what they were measured on."""

import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1
ROOT = Path(__file__).parents[2]
DATA = ROOT / "figures" / "data"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text(encoding="utf-8").splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    threads = torch.get_num_threads()
    return f"{names[0] if names else platform.processor()}, {threads} thread{'s' * (threads > 1)}"


def version_of(package: str) -> str | None:
    """A package that is on the path, but was never installed, has only its own word for it."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return getattr(sys.modules.get(package), "__version__", None)


def commit() -> str | None:
    """Of the clone that this runs from. MINILLM_COMMIT names it for a copy made without git."""
    if named := os.environ.get("MINILLM_COMMIT"):
        return named
    if not (ROOT / ".git").exists():
        return None
    describe = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(describe, cwd=ROOT, stderr=subprocess.PIPE).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


class Report:
    """Writes the file anew after each row, so that a run that is cut short keeps what it had."""

    def __init__(
        self, path: Path | None, command: str, device: torch.device, packages: Sequence[str] = ()
    ) -> None:
        used = ["torch", "transformers", *(["triton"] if device.type == "cuda" else []), *packages]
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self.content = {
            "version": FORMAT_VERSION,
            "command": command,
            "hardware": hardware(device),
            "packages": {package: version_of(package) for package in used},
            "commit": commit(),
            "rows": self.rows,
        }

    def add(self, **row: Any) -> None:
        self.rows.append({name: rounded(value) for name, value in row.items()})
        if self.path is not None:
            self.path.write_text(json.dumps(self.content, indent=1) + "\n", encoding="utf-8")


class Record(Report):
    """For a script in benchmarks/: prints each row, and keeps them in figures/data/NAME.json."""

    def __init__(self, name: str) -> None:
        command = ["python", "-m", f"benchmarks.{Path(sys.argv[0]).stem}", *sys.argv[1:]]
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        super().__init__(DATA / f"{name}.json", shlex.join(command), device)

    def add(self, **row: Any) -> None:
        super().add(**row)
        print(json.dumps(self.rows[-1]), flush=True)


def median_seconds(contenders: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            runs[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in runs.items()}
