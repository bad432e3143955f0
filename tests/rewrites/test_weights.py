"""Weights, prefixes and quantized products among loops and branches, under all the rules."""

import numpy as np
import pytest

from support import native
from support.loops import branch, fori, nodes_of, read, total, until, write
from support.quantized import Matrix, weight
from support.rewriting import arg, assert_rewrites, assert_unchanged, region_of
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.types import F32

RANDOM = np.random.default_rng(0)
MATRIX = Matrix(64, 64)
TABLE = weight(RANDOM.normal(size=(160, 64)).astype(np.float32))
ROWS = weight(RANDOM.integers(-3, 163, 9000).astype(np.int32))
X, N = arg("f32[6,64]"), arg("i32[]")


def times(x):
    return MATRIX.times(x, rounds=False)


def first(x, count):
    return ops.Prefix(x, 0, count, ops.scalar(0, F32))


def picked(i):
    return read(TABLE, ops.reshape(read(ROWS, i), ()))


PROGRAMS = {
    "rows": fori(6, lambda i, y, x: write(y, times(read(x, i)), i), [X], [X]),
    "recurrence": until(N, lambda i, x: ops.Tanh(times(x)), [X]),
    "invariant": until(N, lambda i, y, x: y * 0.5 + times(x), [X], [X]),
    "lookups": fori(6, lambda i, y: write(y, picked(i) * 2, i), [X]),
    "carried": fori(3, lambda i, w, x: write(w, read(x, i), i), [TABLE], [X]),
    "prefixes": fori(6, lambda i, s, x: s + total(first(x, i), (0,)), [total(X, (0,))], [X]),
    "branches": branch(N, [X, N], lambda x, n: times(x), first, lambda x, n: x + read(TABLE, n, 6)),
    "alike": branch(N, [X], lambda x: times(-x), lambda x: times(x * x)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_native_code_agrees_with_the_interpreter(name):
    main = region_of(PROGRAMS[name].results[-1])
    program, x = native.load(Graph(main), rewrites=True), RANDOM.normal(size=X.shape).astype("f4")
    for count in range(3):
        inputs = [x if param is X else np.array(count, np.int32) for param in main.params]
        np.testing.assert_allclose(program(*inputs)[0], main.evaluate(*inputs)[0], atol=1e-4)


def test_arithmetic_on_a_weight_leaves_a_loop():
    loop = until(N, lambda i, w: w * (TABLE + 1), [arg("f32[160,64]")])
    (hoisted,) = nodes_of(assert_rewrites("hoist_invariants", loop, inputs={N: 2}), ops.While)
    assert TABLE + 1 in hoisted.captures


def test_a_quantized_product_leaves_a_loop_that_may_not_run():
    results = assert_rewrites("hoist_invariants", PROGRAMS["invariant"], inputs={N: 2})
    assert times(X) in nodes_of(results, ops.While)[0].captures


def test_a_prefix_stays_beside_its_reduction():
    def step(i, y, x, n):
        return ops.Dot(first(y, n), first(x, n), ops.DotDims((0,), (0,)), F32)

    square = arg("f32[64,64]")
    assert_unchanged("hoist_invariants", fori(3, step, [square], [square, N]), native=True)
