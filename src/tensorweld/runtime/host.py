"""What this machine has: its processor, its share of the cores and its memory."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from pathlib import Path

from tensorweld.errors import ArgumentError

MAX_THREADS = 1024


@dataclass(frozen=True)
class Cpu:
    """A processor to generate code for, in LLVM's names."""

    name: str
    features: frozenset[str]
    """The features that it has, such as "avx2"."""
    triple: str
    missing: frozenset[str] = frozenset()
    """Features known to be absent. A virtual machine may hide some that `name` implies."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def converts_halves(self) -> bool:
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def feature_flags(self) -> str:
        absent = [f"-{feature}" for feature in sorted(self.missing)]
        return ",".join(absent + [f"+{feature}" for feature in sorted(self.features)])


@cache
def host_cpu() -> Cpu:
    from llvmlite import binding  # loading LLVM takes a while, and only this needs it

    flags = binding.get_host_cpu_features()
    present = frozenset(feature for feature, enabled in flags.items() if enabled)
    triple = binding.get_process_triple()
    if triple.startswith("arm64-apple") or (
        triple.startswith("aarch64") and "asimddp" in _read(Path("/proc/cpuinfo")).split()
    ):
        present |= {"dotprod"}  # LLVM leaves it out of its list
    return Cpu(binding.get_host_cpu_name(), present, triple, frozenset(flags) - present)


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
