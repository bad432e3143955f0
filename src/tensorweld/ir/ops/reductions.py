"""Ops that combine or order many elements with a scalar region."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.ir import dims
from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.ops.constants import Splat, scalar
from tensorweld.ir.ops.elementwise import (
    Add,
    And,
    Binary,
    Elementwise,
    Max,
    Min,
    Mul,
    Or,
    Xor,
    total_order_key,
    widen,
)
from tensorweld.ir.ops.shape import are_axes, dilated, other_axes, pad_array
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, I32, Array, DType, Shape, TensorType, scalar_type

MONOIDS = (Add, Mul, Max, Min, And, Or, Xor)


@functools.cache
def neutral_element(monoid: type[Binary], dtype: DType) -> Splat:
    """Of a float sum it is -0, which leaves either zero as it is."""
    low, high = dtype.limits if dtype.is_integer or dtype.is_bool else (-math.inf, math.inf)
    zero = complex(-0.0, -0.0) if dtype.is_complex else -0.0
    return scalar({Add: zero, Mul: 1, Max: low, Min: high, And: -1}.get(monoid, 0), dtype)


def combiner(op: type[Binary], dtype: DType) -> Region:
    return Region.of(scalar_parameters([dtype, dtype]), op)


def overwriting(dtype: DType) -> Region:
    """The combiner that keeps the new element."""
    params = scalar_parameters([dtype, dtype])
    return Region(params, params[1:])


def monoids_of(body: Region) -> tuple[type[Binary], ...] | None:
    """The op that combines each operand, if each has one of `MONOIDS` to itself."""
    count = len(body.results)
    found = []
    for result, old, new in zip(body.results, body.params, body.params[count:]):
        if not isinstance(result, MONOIDS) or set(result.operands) != {old, new}:
            return None
        found.append(type(result))
    return tuple(found)


def is_elementwise(body: Region) -> bool:
    simple = Elementwise | Splat | Parameter
    return all(isinstance(node, simple) and node.rank == 0 for node in body.nodes)


def apply_each(
    body: Region, *xs: Value, simplify: Callable[[Value], Value | None] = lambda value: None
) -> list[Value]:
    """An elementwise scalar region, as ops on tensors of one shape."""
    values: dict[Node, Value] = dict(zip(body.params, xs, strict=True))
    for node in body.nodes:
        if isinstance(node, Splat):
            values[node] = Splat(node.bits, node.type.with_shape(xs[0].shape))
        elif node not in values:
            made = node.with_operands(values[x] for x in node.operands)
            values[node] = simplify(made) or made
    return [values[result] for result in body.results]


def evaluate_each(body: Region, *arrays: Array) -> list[Array]:
    """A scalar region applied at each position of these arrays."""
    shape = np.broadcast_shapes(*[array.shape for array in arrays])
    if is_elementwise(body):
        return [np.broadcast_to(result, shape) for result in body.evaluate(*arrays)]
    arrays = np.broadcast_arrays(*arrays)
    results = [np.empty(shape, result.dtype.numpy) for result in body.results]
    for at in np.ndindex(shape):
        for result, value in zip(results, body.evaluate(*[a[(*at, ...)] for a in arrays])):
            result[at] = value
    return results


def _precisely(x: Array, dtype: DType) -> Array:
    """Long sums are the oracle's to get right, so they are taken in double precision."""
    if dtype.is_inexact:
        return x.astype(np.complex128 if dtype.is_complex else np.float64)
    return widen(x, dtype)


def _fold(body: Region, inits: Sequence[Array], rows: Sequence[Array]) -> Sequence[Array]:
    """Combine along the first axis, starting from `inits`."""
    totals = [np.broadcast_to(init, rows[0].shape[1:]) for init in inits]
    if monoids_of(body) is None:
        for step in range(len(rows[0])):
            totals = evaluate_each(body, *totals, *[row[step, ...] for row in rows])
        return totals
    results = []
    for op, total, row in zip(body.results, totals, rows):
        assert isinstance(op, Binary)
        terms = _precisely(np.concatenate([total[None], row]), op.dtype)
        while len(terms) > 1:
            half = len(terms) // 2
            pairs = op.compute(terms[:half], terms[half : 2 * half])
            terms = np.concatenate([pairs, terms[2 * half :]])
        results.append(terms[0, ...].astype(op.dtype.numpy))
    return results


class WithBody(MultiOp):
    body: Region

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Region]) -> Any:
        return self.replace(body=regions[0])


class Combining(WithBody):
    """`body` takes the accumulators and then the new elements, and returns accumulators."""

    xs: tuple[Value, ...]

    def check_combiner(self, xs: Sequence[Value], others: Sequence[Value]) -> None:
        self.require(xs and all(x.shape == xs[0].shape for x in xs), "the shapes differ")
        self.require([x.dtype for x in xs] == [o.dtype for o in others], "element types differ")
        scalars = tuple(scalar_type(x.dtype) for x in xs)
        fits = (self.body.param_types, self.body.result_types) == (scalars * 2, scalars)
        self.require(fits, "{} does not combine these elements", self.body)

    @property
    def monoid(self) -> type[Binary] | None:
        """The combining op, if there is one operand and the body is one of `MONOIDS`."""
        found = monoids_of(self.body)
        return found[0] if found and len(found) == 1 else None


class Reduce(Combining):
    inits: tuple[Value, ...]
    axes: Shape

    def infer(self) -> Iterable[TensorType]:
        self.check_combiner(self.xs, self.inits)
        self.require(all(init.rank == 0 for init in self.inits), "the inits must be scalars")
        fits = are_axes(self.axes, self.xs[0].rank) and list(self.axes) == sorted(self.axes)
        self.require(fits, "{} are not its axes in order", self.axes)
        return (x.type.with_shape(x.shape[axis] for axis in self.kept) for x in self.xs)

    @property
    def kept(self) -> Shape:
        return other_axes(self.xs[0].rank, self.axes)

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        return _fold(self.body, arrays[len(self.xs) :], self.rows(arrays[: len(self.xs)]))

    def rows(self, xs: Sequence[Array]) -> list[Array]:
        """The operands with their reduction axes as one, which comes first."""
        shape = math.prod(xs[0].shape[axis] for axis in self.axes), *self.types[0].shape
        return [x.transpose(self.axes + self.kept).reshape(shape) for x in xs]


class WindowAxis(NamedTuple):
    """How a window slides along one axis of an operand that is first dilated, then padded."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    dilation: int = 1

    def steps(self, extent: int) -> int:
        padded = self.low + dilated(extent, self.base_dilation) + self.high
        room = padded - dilated(self.size, self.dilation)
        return dims.maximum(room // self.stride + 1, 0)

    def taken(self, offset: int, steps: int) -> slice:
        """The padded elements that one position in the window passes over."""
        start = offset * self.dilation
        return slice(start, start + dilated(steps, self.stride), self.stride)


def pad_for_windows(x: Array, fill: Array, window: Sequence[WindowAxis]) -> Array:
    low, high = tuple(w.low for w in window), tuple(w.high for w in window)
    return pad_array(x, fill, low, high, tuple(w.base_dilation - 1 for w in window))


def _window_elements(x: Array, fill: Array, window: Sequence[WindowAxis]) -> Iterable[Array]:
    steps = [w.steps(n) for w, n in zip(window, x.shape)]
    padded = pad_for_windows(x, fill, window)
    for offsets in np.ndindex(*[w.size for w in window]):
        yield np.asarray(padded[tuple(map(WindowAxis.taken, window, offsets, steps))])


def slide(
    combine: Callable[..., Sequence[Array]], padded: Sequence[Array], window: Sequence[WindowAxis]
) -> Sequence[Array]:
    """Each window's elements in order, from runs that double, so that a scan is not quadratic."""
    for axis, w in reversed(list(enumerate(window))):
        runs: Sequence[Array] = [x.swapaxes(0, axis) for x in padded]
        steps = w._replace(low=0, high=0, base_dilation=1).steps(len(runs[0]))
        parts: list[Sequence[Array]] = []
        for bit in range(w.size.bit_length()):
            if bit:
                shift = w.dilation << bit - 1
                runs = combine(*[x[:-shift] for x in runs], *[x[shift:] for x in runs])
            if w.size >> bit & 1:
                parts.append([x[w.taken(w.size % (1 << bit), steps)] for x in runs])
        totals = functools.reduce(lambda left, right: combine(*left, *right), parts)
        padded = [x.swapaxes(0, axis) for x in totals]
    return padded


def _check_window(op: Node, x: Value, window: Sequence[WindowAxis]) -> Shape:
    sizes = [n for w in window for n in (w.size, w.stride, w.base_dilation, w.dilation)]
    positive = 0 not in sizes and all(n >= 0 for n in sizes)  # A scan of a count needs no guard.
    op.require(len(window) == x.rank and positive, "{} is not a window on it", window)
    return tuple(w.steps(n) for w, n in zip(window, x.shape))


class ReduceWindow(Combining):
    """Padding and the holes of a dilated operand hold the init value."""

    inits: tuple[Value, ...]
    window: tuple[WindowAxis, ...]

    def infer(self) -> Iterable[TensorType]:
        self.check_combiner(self.xs, self.inits)
        shape = _check_window(self, self.xs[0], self.window)
        return (x.type.with_shape(shape) for x in self.xs)

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        xs, inits = arrays[: len(self.xs)], arrays[len(self.xs) :]
        totals = [np.broadcast_to(init, self.types[0].shape) for init in inits]
        if totals[0].size == 0:
            return totals
        if monoids_of(self.body):
            return list(map(self._by_monoid, self.body.results, xs, inits))
        walks = [_window_elements(x, init, self.window) for x, init in zip(xs, inits)]
        for elements in zip(*walks):
            totals = evaluate_each(self.body, *totals, *elements)
        return totals

    def _by_monoid(self, op: Value, x: Array, init: Array) -> Array:
        assert isinstance(op, Binary)
        terms = _precisely(pad_for_windows(x, init, self.window), op.dtype)
        (terms,) = slide(lambda left, right: [op.compute(left, right)], [terms], self.window)
        return np.asarray(op.compute(_precisely(init, op.dtype), terms)).astype(op.dtype.numpy)


class SelectAndScatter(Value):
    """Each element of `source` goes to the element that `select` prefers in its window of x."""

    x: Value
    source: Value
    init: Value
    window: tuple[WindowAxis, ...]
    select: Region
    scatter: Region

    def infer(self) -> TensorType:
        shape = _check_window(self, self.x, self.window)
        self.require(self.source.shape == shape, "the source must have shape {}", shape)
        self.require(self.init.type == scalar_type(self.source.dtype), "the init does not fit")
        return self.x.type.with_dtype(self.source.dtype)

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.select, self.scatter

    def with_regions(self, regions: Sequence[Region]) -> Any:
        return self.replace(select=regions[0], scatter=regions[1])

    def evaluate(self, x: Array, source: Array, init: Array) -> Array:
        result = np.full(x.size, init)
        if source.size == 0:
            return result.reshape(x.shape)
        best, chosen = np.zeros(source.shape, x.dtype), np.full(source.shape, -1)
        values = _window_elements(x, np.zeros((), x.dtype), self.window)
        places = _window_elements(np.arange(x.size).reshape(x.shape), np.array(-1), self.window)
        for value, place in zip(values, places):
            (stays,) = evaluate_each(self.select, best, value)
            moves = (place >= 0) & ((chosen < 0) | ~stays)
            best, chosen = np.where(moves, value, best), np.where(moves, place, chosen)
        for at, value in zip(chosen.flat, source.flat):
            if at >= 0:
                (result[at],) = self.scatter.evaluate(result[at, ...], np.asarray(value))
        return result.reshape(x.shape)


class Sort(WithBody):
    """A stable sort. `body` takes a left and a right element of each operand: is left less?"""

    xs: tuple[Value, ...]
    axis: int

    def infer(self) -> Iterable[TensorType]:
        self.require(all(x.shape == self.xs[0].shape for x in self.xs), "the shapes differ")
        self.require(0 <= self.axis < self.xs[0].rank, "no axis {}", self.axis)
        pairs = tuple(scalar_type(x.dtype) for x in self.xs for _ in "lr")
        fits = (self.body.param_types, self.body.result_types) == (pairs, (scalar_type(BOOL),))
        self.require(fits, "{} does not compare these elements", self.body)
        return (x.type for x in self.xs)

    def evaluate(self, *xs: Array) -> Sequence[Array]:
        """A merge sort in which every element finds its place by bisection, all at once."""
        rows = [np.moveaxis(x, self.axis, -1) for x in xs]
        length, run = rows[0].shape[-1], 1
        position = np.arange(length)
        while run < length:
            in_right_run = position // run % 2 == 1
            first = np.minimum((position // run ^ 1) * run, length)
            low = np.broadcast_to(first, rows[0].shape)
            high = np.minimum(low + run, length)
            for _ in range(run.bit_length()):
                middle = np.minimum((low + high) // 2, length - 1)
                others = [np.take_along_axis(row, middle, -1) for row in rows]
                # Ties keep their order, so always ask whether the later element is less.
                pairs = [
                    np.where(in_right_run, *pair)
                    for own, other in zip(rows, others)
                    for pair in ((own, other), (other, own))
                ]
                ahead = evaluate_each(self.body, *pairs)[0] != in_right_run
                searching = low < high
                low = np.where(searching & ahead, middle + 1, low)
                high = np.where(searching & ~ahead, middle, high)
            places = position // (2 * run) * 2 * run + position % run + low - first
            order = np.argsort(places, axis=-1, kind="stable")
            rows, run = [np.take_along_axis(row, order, -1) for row in rows], 2 * run
        return [np.moveaxis(row, -1, self.axis) for row in rows]


class TopK(MultiOp):
    """The k greatest of each row in total order, and their positions. Earlier ties come first."""

    x: Value
    k: int

    def infer(self) -> Iterable[TensorType]:
        self.require(self.x.rank and 0 <= self.k <= self.x.shape[-1], "k = {} is too large", self.k)
        values = self.x.type.with_shape((*self.x.shape[:-1], self.k))
        return values, values.with_dtype(I32)

    def evaluate(self, x: Array) -> Sequence[Array]:
        key = (total_order_key if self.x.dtype.is_float else widen)(x, self.x.dtype)
        order = np.argsort(~key, axis=-1, kind="stable")[..., : self.k]
        return np.take_along_axis(x, order, -1), order.astype(np.int32)
