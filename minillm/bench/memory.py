"""The most memory that this process has held since a given moment."""

import re
from pathlib import Path

import torch


def restart_peak(device: torch.device) -> bool:
    """False where the system keeps no such count: for a CPU, anywhere but on Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_gb(device: torch.device) -> float | None:
    """On a GPU: tensors, the whole KV pool among them. On a CPU: all that is resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e9 if found else None
