"""The processors that an executable can be saved for, and how it tests for their features."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.ir.machine import Machine
from tensorweld.runtime.host import host_machine


class FeatureBit(NamedTuple):
    """Where `cpuid` reports a feature. On AArch64, `leaf` is an entry of the auxiliary vector."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0
    """The bits of XCR0 by which the system says that it saves the feature's registers."""


def _bits(leaf: int, subleaf: int, register: str, bits: dict[str, int]) -> dict[str, FeatureBit]:
    def state(name: str) -> int:
        uses_ymm = name.startswith("avx") or name in ("fma", "f16c")
        return 0xE6 if name.startswith("avx512") else 0x6 * uses_ymm

    at = "abcd".index(register)
    return {name: FeatureBit(leaf, subleaf, at, bit, state(name)) for name, bit in bits.items()}


FEATURE_BITS = {
    **_bits(1, 0, "c", {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}),
    **_bits(1, 0, "c", {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29}),
    **_bits(7, 0, "b", {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}),
    **_bits(7, 0, "b", {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
    **_bits(7, 0, "c", {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11}),
    **_bits(7, 1, "a", {"avxvnni": 4, "avx512bf16": 5}),
    **_bits(0x80000001, 0, "c", {"lzcnt": 5}),
    "dotprod": FeatureBit(16, 0, 0, 20),
}
"""Saved code uses no optional feature but these."""

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V1 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_V2 = _V1 | {"cx16", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ICELAKE = _V4 | {"avx512vnni", "avx512vbmi", "avx512vbmi2"}
_NEON = frozenset({"neon", "fp-armv8"})

_X86_PROCESSORS = {  # the features, and the KiB of L1 and L2
    "x86-64": (_V1, 32, 256),
    "x86-64-v2": (_V2, 32, 256),
    "x86-64-v3": (_V3, 32, 512),
    "x86-64-v4": (_V4, 32, 1024),
    "haswell": (_V3, 32, 256),
    "skylake": (_V3, 32, 256),
    "alderlake": (_V3 | {"avxvnni"}, 48, 1280),
    "skylake-avx512": (_V4, 32, 1024),
    "cascadelake": (_V4 | {"avx512vnni"}, 32, 1024),
    "icelake-server": (_ICELAKE, 48, 1280),
    "sapphirerapids": (_ICELAKE | {"avxvnni", "avx512bf16"}, 48, 2048),
    "znver2": (_V3, 32, 512),
    "znver3": (_V3, 32, 512),
    "znver4": (_ICELAKE | {"avx512bf16"}, 32, 1024),
    "znver5": (_ICELAKE | {"avxvnni", "avx512bf16"}, 48, 1024),
}
_ARM_PROCESSORS = {"aarch64": _NEON, "aarch64-dotprod": _NEON | {"dotprod"}}
NAMES = ("native", *_X86_PROCESSORS, *_ARM_PROCESSORS)


def processor_named(name: object = None) -> Machine:
    """By default this machine's, less the features that a saved executable does not test for."""
    host = host_machine()
    if name is None or name == "native":
        if "linux" not in host.triple:
            raise UnsupportedError("an executable can be saved only for Linux: name a processor")
        if host.is_x86:
            return _restricted(replace(host, features=host.features & {*FEATURE_BITS, *_V1}))
        features = _NEON | host.features & {"dotprod"}
        return replace(host, name="generic", features=features, missing=frozenset())
    if not isinstance(name, str) or name not in NAMES:
        raise ArgumentError(f"cpu must be one of {', '.join(NAMES)}, not {name!r}")
    if name in _ARM_PROCESSORS:
        return Machine("generic", _ARM_PROCESSORS[name], _ARM, l1_bytes=64 << 10, l1_ways=4)
    features, l1, l2 = _X86_PROCESSORS[name]
    # Only an x86 host has LLVM's list of all that a name may imply.
    known = name if host.is_x86 else "x86-64"
    caches = {"l1_bytes": l1 << 10, "l2_bytes": l2 << 10, "l1_ways": l1 // 4}
    return _restricted(replace(Machine(known, features, _X86), **caches))  # type: ignore[arg-type]


def _restricted(machine: Machine) -> Machine:
    """With every other feature turned off that its name would turn on."""
    host = host_machine()
    known = host.features | host.missing if host.is_x86 else frozenset()
    return replace(machine, missing=known - machine.features)


def baseline(machine: Machine) -> Machine:
    """What every processor of its architecture can run."""
    return processor_named("x86-64" if machine.is_x86 else "aarch64")


def architecture(machine: Machine) -> str:
    """As `uname -m` has it."""
    return machine.triple.partition("-")[0]
