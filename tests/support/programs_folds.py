"""Long reductions, windows and scatters with uncommon bodies, judged against a chain in f64.

The terms are well conditioned, so a sound accumulation is off by little more than the rounding of
its result. A chain in 16 bits is not, and nor is any tree that lets two terms change places.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.printer import format_graph
from tensorweld.ir.region import Region, parameters, scalar_parameters
from tensorweld.ir.types import BF16, C64, C128, DTYPES, F16, F32, F64, I32, U8, TensorType

F8 = DTYPES["f8E4M3FN"]
FLOATS = (F32, F32, F64, BF16, BF16, F16)
_ERROR = 256
"""In units of the accumulator's epsilon: what a chain of 512 terms may lose."""


class Body(NamedTuple):
    combine: Callable
    inits: tuple
    draw: Callable
    """From a generator and a shape, the terms of each operand."""
    dtypes: tuple = FLOATS


def _logaddexp(a, b):
    return ops.where(a.eq(b), a + math.log(2), ops.Max(a, b) + ops.Log1p(ops.Exp(-ops.Abs(a - b))))


def _welford(n, mean, spread, m, other, more):
    share, gap = m / ops.Max(n + m, ops.splat(1, n.type)), other - mean
    return n + m, mean + gap * share, spread + more + gap * gap * n * share


def _softmax_sum(top, total, other, more):
    new = ops.Max(top, other)
    return new, total * ops.Exp(top - new) + more * ops.Exp(other - new)


def _matrix_product(a, b, c, d, e, f, g, h):
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def _affine(a, b, c, d):
    return a * c, b * c + d


def _positive(rng, shape, count=1):
    return [rng.uniform(0.5, 1.5, shape) for _ in range(count)]


def _decays(rng, shape):
    return [np.where(rng.random(shape) < 0.02, 0.875, 1), *_positive(rng, shape)]


def _odd(rng, shape):
    return [rng.integers(0, 50, shape) * 2 + 1, rng.integers(0, 100, shape)]


def _shears(rng, shape):
    upper, lower = rng.integers(0, 9, (2, *shape))
    return [1 + upper * lower, upper, lower, np.ones(shape)]


def _sparse(rng, shape):
    return [rng.integers(1, 100, shape) * (rng.random(shape) < 0.01)]


def _turns(rng, shape):
    return [1j ** rng.integers(0, 4, shape) * np.where(rng.random(shape) < 0.01, 0.8 + 0.6j, 1)]


def _counted(rng, shape):
    return [np.ones(shape), *_positive(rng, shape), np.zeros(shape)]


BODIES = {
    "logaddexp": Body(_logaddexp, (-math.inf,), _positive),
    "hypot": Body(lambda a, b: ops.Sqrt(a * a + b * b), (0,), _positive, (*FLOATS, F8)),
    "sum": Body(ops.Add, (0,), _positive),
    "sum and maximum": Body(
        lambda a, b, c, d: (ops.Max(a, c), b + d), (0, 0), lambda rng, s: _positive(rng, s, 2)
    ),
    "welford": Body(_welford, (0, 0, 0), _counted),
    "softmax": Body(_softmax_sum, (-9, 0), lambda rng, shape: _positive(rng, shape, 2)),
    "affine": Body(_affine, (1, 0), _decays),
    "complex product": Body(ops.Mul, (1,), _turns, (C64,)),
    "integer affine": Body(_affine, (1, 0), _odd, (I32, U8)),
    "matrix product": Body(_matrix_product, (1, 0, 0, 1), _shears, (I32,)),
    "first": Body(lambda a, b: ops.Select(a.ne(0), a, b), (0,), _sparse, (I32, F32)),
    "last": Body(lambda a, b: ops.Select(b.ne(0), b, a), (0,), _sparse, (I32, BF16)),
    "squares": Body(lambda total, x: total + x * x, (0,), _positive),
    "average": Body(lambda total, x: total * 0.75 + x, (0,), _positive),
}  # fmt: skip
"""The last two are not associative, and mean a chain."""


@dataclass(frozen=True, repr=False)
class Fold:
    graph: Graph
    inputs: tuple
    expected: list
    recipe: str

    def __repr__(self):
        return f"{self.recipe}\n{format_graph(self.graph)}"

    def check(self, results):
        for actual, wanted, type_ in zip(
            results, self.expected, self.graph.main.result_types, strict=True
        ):
            actual, dtype = np.asarray(actual), type_.dtype
            assert (actual.shape, actual.dtype) == (type_.shape, dtype.numpy), self.recipe
            if dtype.is_integer:
                np.testing.assert_array_equal(actual, wanted, self.recipe)
                continue
            info, working = ml_dtypes.finfo(dtype.numpy), F64 if dtype is F64 else F32
            error = float(info.eps) + _ERROR * float(np.finfo(working.numpy).eps)
            absolute = float(info.tiny)
            np.testing.assert_allclose(
                actual.astype(wanted.dtype), wanted, error, absolute, err_msg=self.recipe
            )


def make(name, dtype, shape, form, inits=None, seed=0):
    """`form` makes the op from its body, operands and inits. Inits that are given are arguments."""
    body = BODIES[name]
    arrays = [
        np.asarray(x).astype(dtype.numpy) for x in body.draw(np.random.default_rng(seed), shape)
    ]
    arrays += [np.array(x, dtype.numpy) for x in inits or ()]
    count = len(body.inits)

    def region(dtype):
        def fold(*xs):
            combiner = Region.of(scalar_parameters([dtype] * 2 * count), body.combine)
            starts = xs[count:] or tuple(ops.scalar(x, dtype) for x in body.inits)
            terms = (
                ops.splat(given.flat[0], x.type) if (given == given.flat[0]).all() else x
                for x, given in zip(xs[:count], arrays)
            )
            made = form(combiner, tuple(terms), starts)
            return made if isinstance(made, Value) else made.results

        return Region.of(parameters(TensorType(x.shape, dtype) for x in arrays), fold)

    wide = dtype if dtype.is_integer else C128 if dtype.is_complex else F64
    expected = region(wide).evaluate(*[x.astype(wide.numpy) for x in arrays])
    return Fold(Graph(region(dtype)), tuple(arrays), expected, f"{name} of {dtype}{list(shape)}")


def reduction(*axes):
    return lambda body, xs, inits: ops.Reduce(body, xs, inits, axes)


def windows(*window):
    return lambda body, xs, inits: ops.ReduceWindow(body, xs, inits, window)


def scan(axis, backwards=False):
    def form(body, xs, inits):
        extent, window = xs[0].shape[axis], [ops.WindowAxis(1)] * xs[0].rank
        window[axis] = ops.WindowAxis(extent, **{"high" if backwards else "low": extent - 1})
        return ops.ReduceWindow(body, xs, inits, tuple(window))

    return form


def scatter(rows, used):
    """The operands' rows go to a few rows of a table, or outside it."""

    def form(body, xs, inits):
        lanes, *rest = xs[0].shape
        places = np.random.default_rng(rows).integers(-1, used, lanes) * (rows // used)
        tables = tuple(ops.broadcast(init, (rows, *rest)) for init in inits)
        dims = ops.IndexingDims(tuple(range(1, xs[0].rank)), (0,), (0,), 1)
        return ops.Scatter(body, tables, ops.constant(places.astype(np.int32)), xs, dims)

    return form


def generate(seed):
    rng = random.Random(f"folds {seed}")
    name = rng.choice(list(BODIES))
    body, kind = (
        BODIES[name],
        rng.choice(["reduce", "reduce", "scan", "scan", "windows", "scatter"]),
    )
    length = rng.choice([rng.randint(100, 999), rng.randint(1000, 4500), 1 << rng.randint(8, 12)])
    shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    axis = 0 if kind == "scatter" else rng.randint(0, len(shape))
    shape.insert(axis, min(length, 1500) if kind in ("scan", "windows") else length)
    if kind == "reduce":
        axes = [at for at in range(len(shape)) if at == axis or rng.random() < 0.5]
        others = math.prod(shape[at] for at in axes if at != axis)
        shape[axis] = max(length // others, 2)
        form = reduction(*axes)
    elif kind == "scan":
        form = scan(axis, rng.random() < 0.5)
    elif kind == "scatter":
        form = scatter(rng.choice([3, 100, 20_000]), rng.randint(1, 3))
    else:
        window = [ops.WindowAxis(rng.randint(1, min(n, 2))) for n in shape]
        dilation, stride = rng.choice([1, 1, 2]), rng.choice([1, 1, 3, 50, 400])
        size = rng.randint(shape[axis] // 4, shape[axis]) // dilation
        low, high = (rng.choice([0, 0, 5, size // 2]) for _ in "lh")
        window[axis] = ops.WindowAxis(size, stride, low, high, rng.choice([1, 1, 1, 2]), dilation)
        form = windows(*window)
    # A window's padding holds the init, and many copies of another one would overflow.
    inits = [rng.choice([1, 2, 3]) for _ in body.inits] if rng.random() < 0.4 else None
    inits = (
        inits
        if kind in ("reduce", "scatter") or (len(body.inits) == 1 and name != "complex product")
        else None
    )
    fold = make(name, rng.choice(body.dtypes), tuple(shape), form, inits, seed)
    return replace(fold, recipe=f"{kind}: {fold.recipe}")
