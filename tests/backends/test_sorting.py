"""The native routine that sorts a row, called directly, against NumPy."""

import ctypes
from dataclasses import replace

import jax
import numpy as np
import pytest

import tensorweld as tw
from support.native import graph_of, load, narrower_machine
from tensorweld.backends.cpu.builder import ModuleBuilder
from tensorweld.backends.cpu.radix_sort import radix_digits
from tensorweld.backends.cpu.sorting import sort_function
from tensorweld.backends.cpu.tasks import define_scratch_bytes
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import SortKeys
from tensorweld.ir.types import U32, U64
from tensorweld.legalize import legalize
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.llvm import Library

GUARD = 64  # bytes on each side of a buffer, which the routine must leave alone
FEATURES = {16: set(), 32: {"avx2"}, 64: {"avx2", "avx512f"}}


def compiled(dtypes, length, keep, vector_bytes, spans):
    """Written for vectors of any width, and compiled for this processor."""
    module = ModuleBuilder(replace(host_machine(), features=frozenset(FEATURES[vector_bytes])))
    define_scratch_bytes(module, 0)
    function, scratch_bytes = sort_function(module, dtypes, 1, length, keep, spans)
    library = Library(str(module), [name := function.name.removeprefix("@")])
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)(library.address(name))

    def sort(*rows, scratch):
        task((ctypes.c_void_p * (1 + len(rows)))(scratch, *rows), 0, 1, 0)

    return scratch_bytes, library, sort


def guarded(size, misalignment):
    """A buffer that starts this far past a 64-byte boundary, and the bytes around it."""
    memory = np.full(size + 4 * GUARD, 0x5A, np.uint8)
    start = GUARD + -memory.ctypes.data % 64 + misalignment
    return memory[start : start + size], [memory[:start], memory[start + size :]]


def rows_to_try(dtypes, length):
    rng = np.random.default_rng(length)
    spread = [rng.integers(0, 2**dtype.bits, length, dtype.numpy) for dtype in dtypes]
    extremes = [np.array([0, 1, 2 ** (d.bits - 1), 2**d.bits - 1], d.numpy) for d in dtypes]
    tied = [rng.choice(values, length) for values in extremes]
    yield spread
    yield tied
    yield [tied[0], *spread[1:]]
    yield [np.sort(row) for row in spread]
    yield [np.sort(row)[::-1] for row in spread]
    yield [np.full(length, values[-1]) for values in extremes]


def check(dtypes, length, keep, vector_bytes, spans=()):
    scratch_bytes, _library, sort = compiled(dtypes, length, keep, vector_bytes, spans)
    for rows in rows_to_try(dtypes, length):
        buffers = [guarded(row.nbytes, row.itemsize) for row in rows]
        buffers.append(guarded(scratch_bytes, 0))
        for (buffer, _), row in zip(buffers, rows):
            buffer.view(row.dtype)[:] = row
        *addresses, scratch = (buffer.ctypes.data for buffer, _ in buffers)
        sort(*addresses, scratch=scratch)
        order = np.lexsort(rows[::-1])[:keep]
        for (buffer, _), row in zip(buffers, rows):
            np.testing.assert_array_equal(buffer.view(row.dtype)[:keep], row[order])
        assert all((side == 0x5A).all() for _, sides in buffers for side in sides)


each_width = pytest.mark.parametrize("vector_bytes", [16, 32, 64])
each_key = pytest.mark.parametrize("dtypes", [(U32,), (U64,), (U64, U32), (U32, U64)], ids=str)


@each_width
@each_key
@pytest.mark.parametrize(("length", "keep"), [(13, 13), (4099, 4099), (3001, 21)])
def test_short_long_and_filtered_rows(dtypes, length, keep, vector_bytes):
    check(dtypes, length, keep, vector_bytes)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 32, 33, 63, 64, 65, 128, 129, 700, 1024, 70_001])
def test_lengths_around_whole_blocks(length):
    check((U64,), length, length, 64)


@pytest.mark.parametrize("keep", [0, 1, 32, 33, 256, 257, 4095])
def test_any_number_kept(keep):
    check((U32, U32), 4096, keep, 32)


@pytest.mark.parametrize("dtypes", [(U32,), (U64, U32)], ids=str)
def test_long_rows_take_a_radix_sort(dtypes):
    spans, narrow = [(0, x.bits) for x in dtypes], replace(host_machine(), features=frozenset())
    assert len(radix_digits(narrow, dtypes, spans, 40_001)) == 3 * sum(x.bits for x in dtypes) // 32
    assert not radix_digits(narrow, dtypes, spans, 200)
    check(dtypes, 40_001, 40_001, 16, spans)


@pytest.mark.parametrize(("dtype", "length"), [(np.float16, 70_000), (np.float64, 20_000)])
def test_a_radix_sort_skips_the_positions_and_is_stable(dtype, length):
    x = np.random.default_rng(0).normal(size=(2, length)).round(2).astype(dtype)
    x[:, ::97] = np.nan
    graph = legalize(graph_of(jax.numpy.argsort, x), Numerics.DEFAULT)
    (sort,) = (node for node in graph.main.nodes if isinstance(node, SortKeys))
    assert sum(high - low for low, high in sort.spans) == 8 * x.itemsize
    (order,) = load(graph, machine=narrower_machine("avx512f"), checked=True)(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


def test_keeping_few_takes_little_scratch():
    assert sort_function(ModuleBuilder(host_machine()), (U64,), 1, 10**6, 10)[1] < 1024


def test_rows_are_gathered_by_offsets_of_which_few_bits_are_unknown():
    """LLVM once used a pair of 32-bit offsets as one address, where gathers go lane by lane."""
    x = np.random.default_rng(0).normal(size=(64, 8, 8)).astype(np.float32)
    module = tw.parse(jax.jit(lambda x: jax.numpy.sort(x, 1)).lower(x).as_text())
    np.testing.assert_array_equal(tw.compile(module, checked=True)(x)[0], np.sort(x, 1))
