"""Monte Carlo arithmetic: injects into each op the rounding errors that a compiler may make.

Cancellation or a comparison can magnify a last bit without bound, so no fixed tolerance is sound.
How far the perturbed results deviate shows what rounding can explain, element by element.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from tensorweld.fusion.reductions import ReducingOp, reduction_shape
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Forward, MultiOp, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, Array, DType, TensorType, dtype_of
from tensorweld.ir.walk import transform

_FUNCTION_ERROR = 4
_ARITHMETIC_ERROR = 2
_NARROW_ERROR = 1.5
_GRAIN = 16
"""Short sums and products of small multiples of its inverse are exact in any order."""

_BY_NORM = (
    ops.Cholesky
    | ops.TriangularSolve
    | ops.Fft
    | ops.ForeignCall
    | ops.Factorization
    | ops.QuantizedDot
)
"""Their errors are relative to the largest element, and to how sensitive the problem is."""
_ABSOLUTE = ops.Logistic | ops.Tanh | ops.Erf | ops.Sin | ops.Cos | ops.Log1p | ops.Expm1
"""Other compilers give these to a few units of 1, however small the result."""

Errors = Callable[[Sequence[Array], Array], Any]
"""From an op's operands and one of its results, that result's error in units of epsilon."""


class _Perturbed(MultiOp):
    run: Callable[..., Sequence[Array]]
    xs: tuple[Value, ...]
    result_types: tuple[TensorType, ...]

    def infer(self) -> Iterable[TensorType]:
        return self.result_types

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        return self.run(*arrays)


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _working(dtype: DType) -> Any:
    """The limits of the type in which its arithmetic is done."""
    return np.finfo(F32.numpy if dtype.is_narrow else dtype.numpy)


class Perturbation:
    """Samples 2n and 2n + 1 err in opposite directions, so one crosses any nearby threshold."""

    def __init__(self, numerics: Numerics, sample: int) -> None:
        self._numerics, self._random = numerics, np.random.default_rng(sample // 2)
        self._direction = -1 if sample % 2 else 1
        self._flushes = numerics.reorders and sample % 2

    def graph(self, graph: Graph) -> Graph:
        return replace(graph, main=self._region(graph.main))

    def _region(self, region: Region) -> Region:
        return Region(region.params, transform(region.results, self._visit))

    def _visit(self, node: Node) -> Node | None:
        if isinstance(node, ops.While | ops.Case):
            rebuilt: Node = node.with_regions([self._region(region) for region in node.regions])
            return rebuilt
        if not any(t.dtype.is_inexact for t in node.types) or not (errors := self._errors(node)):
            return None

        def run(*arrays: Array) -> Sequence[Array]:
            if errors is _by_norm:
                arrays = tuple(self._with_noise(x, _relative((), x)) for x in arrays)
            arrays = tuple(map(self._flushed, arrays))
            return [self._with_noise(x, errors(arrays, x)) for x in _evaluate(node, arrays)]

        results = _Perturbed(run, node.inputs, node.types).results
        return results[0] if isinstance(node, Value) else Forward(results)

    def _errors(self, node: Node) -> Errors | None:
        dtype, is_fast = node.types[0].dtype, self._numerics is Numerics.FAST
        if isinstance(node, _BY_NORM) or (
            isinstance(node, ops.HostCall) and node.function.callback is None
        ):
            return _by_norm
        if isinstance(node, ops.Lgamma | ops.Digamma):  # near their zeros, larger terms cancel
            return lambda xs, y: _FUNCTION_ERROR * (abs(widened(y)) + abs(widened(xs[0])) + 1)
        if is_fast and isinstance(node, _ABSOLUTE):
            return lambda xs, y: _FUNCTION_ERROR * (abs(widened(y)) + 1)
        if isinstance(node, ops.Function) or (
            isinstance(node, ops.Mul | ops.Div | ops.Abs | ops.Sign) and node.x.dtype.is_complex
        ):
            return lambda xs, y: _FUNCTION_ERROR * abs(widened(y))
        if isinstance(node, ops.Dot | ops.Convolution | ops.Combining):
            monoids = ops.monoids_of(node.body) if isinstance(node, ops.Combining) else [ops.Add]
            if monoids is None:
                is_selection = not any(map(self._errors, node.regions[0].nodes))
                return None if is_selection else _by_norm
            return self._of_sums(node) if {ops.Add, ops.Mul}.intersection(monoids) else None
        may_contract = isinstance(node, ops.Mul) and self._numerics.reorders and not dtype.is_narrow
        if may_contract or (is_fast and isinstance(node, ops.Mul | ops.Fma)):
            return lambda xs, y: _unless_exact(xs, y, _relative(xs, y))
        if is_fast and isinstance(node, ops.Add | ops.Sub):
            return lambda xs, y: _unless_exact(xs, y, _relative(xs, xs[0]) + _relative(xs, xs[1]))
        narrows = (
            isinstance(node, ops.Convert)
            and node.x.dtype.is_float
            and node.x.dtype.bits > dtype.bits
        )
        return _relative if is_fast and (narrows or isinstance(node, ops.Div)) else None

    def _of_sums(self, node: Node) -> Errors:
        def errors(arrays: Sequence[Array], result: Array) -> Any:
            sizes = [abs(x).astype(x.dtype) if dtype_of(x.dtype).is_inexact else x for x in arrays]
            alike = (x for x in _evaluate(node, sizes) if x.dtype == result.dtype)
            magnitude, terms = abs(widened(next(alike))), term_count(node)
            # Errors add up like a random walk, but drift in a long sum that is taken in order.
            growth = math.sqrt(terms) / 2 + (0 if self._numerics.reorders else terms / 16)
            error = _ARITHMETIC_ERROR * magnitude + growth * abs(widened(result))
            return _unless_exact(arrays, magnitude.astype(result.dtype), error)

        return errors

    def _flushed(self, x: Array) -> Array:
        if not self._flushes or not (dtype := dtype_of(x.dtype)).is_float:
            return x
        is_subnormal = abs(widened(x)) < _working(dtype).tiny
        return np.where(is_subnormal, (widened(x) * 0).astype(x.dtype), x)

    def _with_noise(self, x: Array, errors: Any) -> Array:
        if not (dtype := dtype_of(x.dtype)).is_inexact:
            return x
        wide = widened(x)
        reach = errors * float(_working(dtype).eps)
        if dtype.is_narrow:
            reach += (errors > 0) * _NARROW_ERROR * float(ml_dtypes.finfo(x.dtype).eps) * abs(wide)
        noise = self._noise(x.shape) + (1j * self._noise(x.shape) if dtype.is_complex else 0)
        moved = np.asarray(wide + reach * noise).astype(x.dtype)
        return self._flushed(
            np.where(np.isfinite(reach) & np.isfinite(wide) & (reach > 0), moved, x)
        )

    def _noise(self, shape: tuple[int, ...]) -> Any:
        """Between a half and one in size, so that rounding never undoes it."""
        uniform = self._random.uniform(-0.5, 0.5, shape)
        return self._direction * (uniform + np.copysign(0.5, uniform))


def _evaluate(node: Node, arrays: Sequence[Array]) -> list[Array]:
    assert isinstance(node, Value | MultiOp)
    found = node.evaluate(*arrays)
    return list(map(np.asarray, [found] if isinstance(node, Value) else found))


def term_count(node: Node) -> int:
    """At most how many terms make one element of a sum or a scatter."""
    return (
        math.prod(reduction_shape(node)) if isinstance(node, ReducingOp) else node.inputs[-1].size
    )


def _relative(operands: Sequence[Array], result: Array) -> Any:
    return _ARITHMETIC_ERROR * abs(widened(result))


def _by_norm(operands: Sequence[Array], result: Array) -> Any:
    sizes = abs(widened(result))
    return _FUNCTION_ERROR * (sizes + sizes[np.isfinite(sizes)].max(initial=0))


def _unless_exact(operands: Sequence[Array], magnitude: Array, errors: Any) -> Any:
    """Counts and positions are often held in floats, and a compiler has no excuse with those."""
    floats = (widened(x) * _GRAIN for x in operands if dtype_of(x.dtype).is_inexact)
    if not all(np.array_equal(x, np.round(x)) for x in floats):
        return errors
    room = 2 ** ml_dtypes.finfo(magnitude.dtype).nmant / _GRAIN**2
    return np.where(abs(widened(magnitude)) <= room, 0, errors)
