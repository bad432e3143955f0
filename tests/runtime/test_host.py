"""Reading the machine: vector widths, thread counts and cgroup limits."""

import os

import numpy as np
import pytest

from tensorweld.errors import ArgumentError
from tensorweld.ir.machine import Machine
from tensorweld.runtime.host import available_cores, cache_geometry, memory_bytes, thread_count


@pytest.mark.parametrize(
    ("features", "triple", "expected"),
    [
        ({"avx2", "avx512f"}, "x86_64-unknown-linux-gnu", (64, 32)),
        ({"avx2"}, "x86_64-unknown-linux-gnu", (32, 16)),
        ({"sse2"}, "x86_64-apple-darwin", (16, 16)),
        ({"neon"}, "aarch64-unknown-linux-gnu", (16, 32)),
    ],
)
def test_vector_width_and_registers(features, triple, expected):
    cpu = Machine("generic", frozenset(features), triple)
    assert (cpu.vector_bytes, cpu.vector_registers) == expected


def test_a_request_comes_before_the_environment_and_that_before_the_cores(monkeypatch):
    monkeypatch.setenv("TENSORWELD_THREADS", "13")
    assert (thread_count(np.int32(5)), thread_count()) == (5, 13)
    monkeypatch.setenv("TENSORWELD_THREADS", "")
    assert thread_count() == available_cores()


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "many", 10**6])
def test_a_bad_thread_count_names_its_source(bad, monkeypatch):
    with pytest.raises(ArgumentError, match=r"^threads must be"):
        thread_count(bad)
    monkeypatch.setenv("TENSORWELD_THREADS", str(bad))
    with pytest.raises(ArgumentError, match=r"^TENSORWELD_THREADS must be"):
        thread_count()


def machine(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("3:cpu:/job", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_the_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert available_cores(machine(tmp_path, cgroup, files)) == expected


def test_memory_follows_the_limit(tmp_path):
    files = {"memory.max": "max", "job/memory.max": "1048576"}
    assert memory_bytes(machine(tmp_path, "0::/job", files)) == 1 << 20


def caches(root, *entries):
    names = "level", "type", "size", "ways_of_associativity", "coherency_line_size"
    for number, entry in enumerate(entries):
        folder = root / f"sys/devices/system/cpu/cpu0/cache/index{number}"
        folder.mkdir(parents=True)
        for name, text in zip(names, entry.split()):
            (folder / name).write_text(text + "\n")
    return Machine(**cache_geometry(root))


def test_data_caches_are_read(tmp_path):
    levels = "1 Data 48K 12 128", "1 Instruction 32K 8 64", "2 Unified 1280K 20 64"
    found = caches(tmp_path, *levels, "3 Unified 55296K 12 64", "4 Unified 131072K 16 64")
    sizes = {"l1_bytes": 48 << 10, "l2_bytes": 1280 << 10, "l3_bytes": 54 << 20}
    assert found == Machine(l1_ways=12, line_bytes=128, **sizes)


@pytest.mark.parametrize("entries", [[], ["1 Data", "2 Unified 0K 0 0", "3"]])
def test_caches_that_are_not_reported_keep_their_defaults(entries, tmp_path):
    assert caches(tmp_path, *entries) == Machine()
