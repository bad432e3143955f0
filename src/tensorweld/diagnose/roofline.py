"""This machine's roofline: its peak multiply-adds a second, and bytes a second."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorweld.runtime.host import host_machine, memory_bytes
from tensorweld.runtime.llvm import Library

_CHAINS = 12
"""Enough independent sums to hide the latency of a multiply-add."""
_PAGE = 4096
_SMALLEST = 16 << 10
_BEYOND_CACHES = 1 << 28
_ROUND_SECONDS, _ROUNDS = 0.002, 12
_PROBE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _probe(name: str, vector: str, update: Callable[[int], str]) -> str:
    """`@name(data, trips, repeats)`. On each trip, `update(n)` makes %next<n> from %sum<n>."""

    def lines(form: str) -> str:
        return "\n".join(form.format(n=n, vector=vector) for n in range(_CHAINS))

    updates = "\n".join(map(update, range(_CHAINS)))
    signature = '(ptr %data, i64 %trips, i64 %repeats) "min-legal-vector-width"="512"'
    return f"""define void @{name}{signature} {{
entry:
{lines("%first{n} = load volatile {vector}, ptr %data")}
br label %again
again:
%repeat = phi i64 [0, %entry], [%repeated, %end]
{lines("%start{n} = phi {vector} [%first{n}, %entry], [%next{n}, %end]")}
br label %each
each:
%trip = phi i64 [0, %again], [%following, %each]
{lines("%sum{n} = phi {vector} [%start{n}, %again], [%next{n}, %each]")}
{lines(f"%at{{n}} = getelementptr [{_CHAINS} x {{vector}}], ptr %data, i64 %trip, i64 {{n}}")}
{updates}
%following = add i64 %trip, 1
%is_last = icmp eq i64 %following, %trips
br i1 %is_last, label %end, label %each
end:
%repeated = add i64 %repeat, 1
%is_done = icmp eq i64 %repeated, %repeats
br i1 %is_done, label %done, label %again
done:
{lines("store volatile {vector} %next{n}, ptr %data")}
ret void
}}"""


@functools.cache
def _library() -> Library:
    nbytes = host_machine().vector_bytes
    words = f"<{nbytes // 8} x i64>"

    def read(n: int) -> str:
        return f"%x{n} = load {words}, ptr %at{n}\n%next{n} = xor {words} %sum{n}, %x{n}"

    parts = [
        _probe("read", words, read),
        _probe("update", words, lambda n: f"{read(n)}\nstore {words} %next{n}, ptr %at{n}"),
    ]
    for bits, element in ((32, "float"), (64, "double")):
        lanes = 8 * nbytes // bits
        vector = f"<{lanes} x {element}>"
        fused = f"{vector} @llvm.fmuladd.v{lanes}f{bits}"
        form = f"%next{{0}} = call {fused}({vector} %first0, {vector} %first1, {vector} %sum{{0}})"
        parts += [
            f"declare {fused}({vector}, {vector}, {vector})",
            _probe(f"f{bits}", vector, form.format),
        ]
    return Library("\n".join(parts), ["read", "update", "f32", "f64"])


def _trips_a_second(name: str, buffers: Sequence[np.ndarray], trips: int) -> float:
    """The joint rate of one thread per buffer. Noise only slows a round, so take the best."""
    probe, barrier = _PROBE(_library().address(name)), threading.Barrier(len(buffers))

    def timed(repeats: int, buffer: np.ndarray) -> tuple[float, float]:
        barrier.wait()
        start = time.perf_counter()
        probe(buffer.ctypes.data + -buffer.ctypes.data % _PAGE, trips, repeats)
        return start, time.perf_counter()

    rates: list[float] = []
    repeats = 1
    with ThreadPoolExecutor(len(buffers)) as pool:
        while len(rates) < _ROUNDS:
            starts, ends = zip(*pool.map(functools.partial(timed, repeats), buffers))
            if not rates and min(end - start for start, end in zip(starts, ends)) < _ROUND_SECONDS:
                repeats *= 2
            else:
                rates.append(len(buffers) * trips * repeats / (max(ends) - min(starts)))
    return max(rates)


@functools.cache
def flop_peak(bits: int, threads: int) -> float:
    buffers = [np.zeros(2 * _PAGE, np.uint8) for _ in range(threads)]
    lanes = 8 * host_machine().vector_bytes // bits
    return 2 * lanes * _CHAINS * _trips_a_second(f"f{bits}", buffers, 1024)


def largest_working_set() -> int:
    return min(_BEYOND_CACHES, 1 << (memory_bytes() // 8).bit_length() - 1)


def bandwidth_peak(nbytes: int, threads: int) -> float:
    """For data of about this size, which caches may hold. Bytes read and written both count."""
    rounded = max(1 << max(nbytes.bit_length() - 1, 0), _SMALLEST * threads)
    return _bandwidth(min(rounded, largest_working_set()), threads)


@functools.cache
def _bandwidth(nbytes: int, threads: int) -> float:
    trip = _CHAINS * host_machine().vector_bytes
    trips = max(nbytes // threads // trip, 1)
    buffers = [np.ones(trips * trip + _PAGE, np.uint8) for _ in range(threads)]
    reading, updating = (_trips_a_second(name, buffers, trips) for name in ("read", "update"))
    return trip * max(reading, 2 * updating)
