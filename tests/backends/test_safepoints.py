"""Long kernels reach safepoints, leave at the first that says so, and compute what they did."""

import ctypes
from ctypes import CFUNCTYPE, c_int32, c_int64

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from tensorweld.backends.cpu import safepoints, sorting, tasks

N = 1 << 16
X, KEYS = native.normal(N), np.arange(N, dtype=np.int32) * 7 % 1000
PROGRAMS = {
    "all pairs": (lambda x: jnp.sin(x[:, None] * x).sum(), X[:1500]),
    "product": (lambda x: x @ x, X.reshape(256, 256)),
    "ordered fold": (lambda x: lax.reduce(x, np.float32(0), lambda a, b: a / 2 + b, [0]), X),
    "scatter": (lambda x, keys: x[:1000].at[keys].set(x), X, KEYS),
    "copy": (lambda x: x, X),
    "sort": (jnp.sort, X[:-3]),
    "short sorts": (jnp.sort, X.reshape(-1, 16)),
    "top k": (lambda x: lax.top_k(x, 3), X),
    "fft": (jnp.fft.fft, X.astype(np.complex64)),
}


def make_everything_long(monkeypatch):
    monkeypatch.setattr(safepoints, "LONG", 1 << 12)
    monkeypatch.setattr(safepoints, "BETWEEN_SAFEPOINTS", 1 << 8)
    monkeypatch.setattr(sorting, "_ENTRIES_BETWEEN_SAFEPOINTS", 1 << 9)
    monkeypatch.setattr(tasks, "_COPIED_BETWEEN_SAFEPOINTS", 1 << 10)


def safepoints_reached(program, arrays, is_cancelled):
    """For each cancellable job, with all its tasks run by one call on this thread."""
    counts = []

    @CFUNCTYPE(c_int32, c_int64)
    def safepoint(_):
        counts[-1] += 1
        return is_cancelled

    @CFUNCTYPE(c_int32, *[c_int64] * 6)
    def run_cancellable(_context, _watch, task, arguments, count, _is_threaded):
        counts.append(0)
        CFUNCTYPE(None, *[c_int64] * 5)(task)(arguments, 0, count, 0, ctypes.addressof(safepoint))
        return 0

    program.record.run_cancellable = ctypes.cast(run_cancellable, ctypes.c_void_p)
    program(*arrays)
    return counts


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_long_kernel_can_be_cancelled(name, monkeypatch):
    function, *arrays = PROGRAMS[name]
    graph = native.graph_of(function, *arrays)
    ordinary = native.load(graph)
    assert safepoints_reached(ordinary, arrays, False) == []
    make_everything_long(monkeypatch)
    long = native.load(graph, threads=3)
    assert [x.tobytes() for x in long(*arrays)] == [x.tobytes() for x in ordinary(*arrays)]
    counts = safepoints_reached(long, arrays, False)
    assert min(counts) >= 8 and max(counts) >= 60, counts
    # A sort's recursion meets one more on its way out.
    assert max(safepoints_reached(long, arrays, True)) <= 2


@pytest.mark.parametrize("name", ["all pairs", "sort", "fft"])
def test_checked_mode_takes_safepoints(name, monkeypatch):
    make_everything_long(monkeypatch)
    function, x = PROGRAMS[name]
    graph, inputs = native.graph_of(function, x[:1024]), [x[:1024]]
    checked = native.load(graph, checked=True)
    np.testing.assert_array_equal(checked(*inputs), native.run(graph, inputs))
    assert max(safepoints_reached(checked, inputs, False), default=0) > 0


def test_an_arm_brings_the_next_poll_nearer_only_if_it_runs():
    def loop(x, period):
        return lax.fori_loop(0, 600, lambda n, x: lax.cond(n % period, lambda: x, lambda: -x), x)

    x = np.ones(1 << 16, np.float32)
    program = native.load(native.graph_of(loop, x, np.int32(1)))
    assert native.count_polls(program, x, np.array(1, np.int32)) >= 8
    assert native.count_polls(program, x, np.array(600, np.int32)) == 0


def test_a_long_run_of_short_kernels_polls(monkeypatch):
    def chain(x):
        return [lax.optimization_barrier(x[n:] + 1) for n in range(40)]

    graph = native.graph_of(chain, X)
    assert native.count_polls(native.load(graph), X) == 0
    monkeypatch.setattr(safepoints, "LONG", 16 * N)
    assert native.count_polls(program := native.load(graph), X) >= 4
    assert safepoints_reached(program, [X], False) == []
