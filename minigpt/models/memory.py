"""The machine's total memory, used to reject oversized models before allocating them."""

from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import psutil

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_total_memory() -> int:
    """Return the size in bytes. In a container psutil reports the host's, so check cgroups too."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # the file is missing or contains "max"
            limits.append(int(Path(path).read_bytes()))
    return min(limits)


def format_gigabytes(byte_count: int) -> str:
    gb = Decimal(byte_count) / 10**9  # a mistyped option can be too large for a float
    return f"{gb:.1f}" if gb < 100 else f"{gb:,.0f}" if gb < 10**9 else f"{gb:.0e}"
