"""Finds the cores and memory that this process may use, container limits included."""

import ctypes
import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the physical cores that this process may use. One kernel thread keeps a core's vector units busy."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _cgroup_numbers("cpu.max")
    if len(quota) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    return int(min(limits))


def cpu_name() -> str:
    try:
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1] if named else platform.machine()


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    # The group's own usage figure counts the page cache, which is given up on demand.
    resident = psutil.Process().memory_info().rss
    limits += [
        limit - resident for limit in _cgroup_numbers("memory.max") + _cgroup_numbers("memory/memory.limit_in_bytes")
    ]
    return int(min(limits))


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep hundreds of megabytes of it after a model is packed."""
    with suppress(AttributeError, OSError, TypeError):  # only with glibc
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such group, or "max"
        return []
