"""What this machine has: its processor, its share of the cores and its memory."""

from __future__ import annotations

import ctypes
import math
import os
import resource
from collections.abc import Iterator
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from tensorweld.errors import ArgumentError
from tensorweld.ir.machine import Machine

MAX_THREADS = 1024
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@cache
def host_machine() -> Machine:
    from llvmlite import binding  # loading LLVM takes a while, and only this needs it

    flags = binding.get_host_cpu_features()
    present = frozenset(feature for feature, enabled in flags.items() if enabled)
    triple = binding.get_process_triple()
    if triple.startswith("arm64-apple") or (
        triple.startswith("aarch64") and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
    ):
        present |= {"dotprod"}  # LLVM leaves it out of its list
    name = binding.get_host_cpu_name()
    return Machine(name, present, triple, frozenset(flags) - present, **cache_geometry())


def cache_geometry(root: Path = Path("/")) -> dict[str, Any]:
    """The fields of `Machine` that Linux reports: for the first core, whichever one is running."""
    found = {}
    for folder in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
        files = "level", "type", "size", "ways_of_associativity", "coherency_line_size"
        level, kind, size, ways, line = (_read(folder / file).strip() for file in files)
        if kind in ("Data", "Unified") and level in ("1", "2", "3"):
            found[f"l{level}_bytes"] = size.removesuffix("K"), 1024
            found |= {"l1_ways": (ways, 1), "line_bytes": (line, 1)} if level == "1" else {}
    return {key: int(n) * unit for key, (n, unit) in found.items() if n.isdecimal() and int(n)}


def thread_count(requested: object = None) -> int:
    """The checked number of threads: as requested, else TENSORWELD_THREADS, else every core."""
    source = "threads"
    if requested is None:
        setting = os.environ.get("TENSORWELD_THREADS", "").strip()
        if not setting:
            return min(available_cores(), MAX_THREADS)
        source, requested = "TENSORWELD_THREADS", int(setting) if setting.isdecimal() else setting
    is_flag = isinstance(requested, bool)
    if isinstance(requested, Integral) and not is_flag and 1 <= int(requested) <= MAX_THREADS:
        return int(requested)
    raise ArgumentError(
        f"{source} must be a whole number from 1 to {MAX_THREADS}, not {requested!r}"
    )


def available_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if its cgroup has a quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


@cache
def memory_bytes(root: Path = Path("/")) -> int:
    """The physical memory, or less if this process's cgroup has a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def address_space_bytes() -> float:
    """The most that this process may map, as `ulimit -v` and `ulimit -d` set it."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=math.inf)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(folder: Path, *names: str) -> list[int]:
    """The positive numbers in these files. "max" and -1 mean no limit, and are left out."""
    words = [word for name in names for word in _read(folder / name).split()]
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
