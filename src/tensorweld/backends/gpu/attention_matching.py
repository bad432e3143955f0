"""Finds attention in a graph, however its heads, masks and biases are spelled.

The weights of a product are followed element by element, through views and elementwise ops, to a
softmax and on to a product of queries and keys. What else they read is an operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.backends.gpu.library import is_large, narrow_operands
from tensorweld.ir import ops
from tensorweld.ir.index import ZERO, Coordinates, Index, counter, flatten, fresh_name, unflatten
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops.gpu import Attention
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.scalars import Load, Tensor, Variable, from_index, new_variable
from tensorweld.ir.types import BF16, F16, F32, Array, Shape, TensorType
from tensorweld.ir.walk import rebuild, topological

_LEAST_SCORES = 1 << 18
_MOST_STORED_SCORES = 1 << 27
_LEAST_ROWS = 16
_WIDEST_HEAD = 256
_FLOATS = F16, BF16, F32


@dataclass(frozen=True, eq=False)
class Formula:
    """Scalar expressions, whose loads are of `tensors`, one for each operand."""

    tensors: tuple[Tensor, ...]
    batch: Coordinates
    rows: Coordinates
    key_at: Index
    depth: Index
    channel: Index
    query: Value
    key: Value
    value: Value
    score: Variable
    logit: Value
    """It is computed from the score."""
    normalizes: bool
    """Whether the weights are divided by their total."""
    offsets: tuple[Index, Index]
    """In the first result, and in the second, which has each row's total."""
    reference: Region

    def __str__(self) -> str:
        return "softmax"

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        return self.reference.result_types

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        return self.reference.evaluate(*arrays)


class _Mismatch(Exception):
    pass


class _Softmax(NamedTuple):
    exponentials: Value
    logits: Value
    at: Coordinates
    axes: Shape


def with_fused_attention(main: Region, has_blas: bool) -> Region:
    if any(node.regions and not isinstance(node, ops.WithBody) for node in main.nodes):
        main = _replaced(main, lambda x: _in_regions(x, has_blas))
    declined: set[Node] = set()
    while any(isinstance(node, ops.Exp) for node in main.nodes):
        dots = (x for x in main.nodes if isinstance(x, ops.Dot) and x not in declined)
        for dot in (x for x in dots if not (has_blas and _suits_matrix_units(x))):
            with located(dot.location):
                fused = _fused(main, dot, True) or _fused(main, dot, False)
            if fused and should_run(OptKind.CANONICALIZE, dot, dot):
                main = fused
                break
            declined.add(dot)
        else:
            break
    return main


def _suits_matrix_units(dot: ops.Dot) -> bool:
    """In 16 bits the library's products repay storing the scores, for as long as those are few."""
    largest, narrow = max(dot.lhs.size, dot.rhs.size), narrow_operands(dot)[0].dtype in (F16, BF16)
    return narrow and largest <= _MOST_STORED_SCORES and is_large(dot)


def _in_regions(node: Node, has_blas: bool) -> Node | None:
    if not isinstance(node, ops.While | ops.Case):
        return None
    regions = [with_fused_attention(x, has_blas) for x in node.regions]
    return None if regions == [*node.regions] else node.with_regions(regions)


def _replaced(main: Region, find: Callable[[Node], Node | None]) -> Region:
    new: dict[Node, Value] = {}
    for old in main.nodes:
        with located(old.location):
            node = rebuild(old, [new[x] for x in old.operands])
        new[old] = find(old) or node  # type: ignore[assignment]
    return Region(main.params, tuple(new[x] for x in main.results))


def _fused(main: Region, dot: ops.Dot, weights_first: bool) -> Region | None:
    try:
        matcher = _Matcher(main, dot, weights_first)
        replacements = matcher.replacements()
    except _Mismatch:
        return None
    fused = _replaced(main, replacements.get)
    # If something else needs the scores, such as a gradient, they are stored anyway.
    return None if matcher.scores in fused.nodes else fused


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _source(x: Value, at: Coordinates) -> tuple[Value, Coordinates]:
    """The same element, beneath the views that only rearrange."""
    while isinstance(x, ops.Transpose | ops.Reshape | ops.Broadcast):
        if isinstance(x, ops.Transpose):
            at = tuple(at[x.perm.index(axis)] for axis in range(x.rank))
        elif isinstance(x, ops.Reshape):
            at = tuple(unflatten(flatten(at, x.shape), x.x.shape))
        else:
            at = tuple(at[axis] if n > 1 else ZERO for axis, n in zip(x.dims, x.x.shape))
        x = x.x
    return x, at


def _unrounded(x: Value, at: Coordinates) -> tuple[Value, Coordinates]:
    x, at = _source(x, at)
    while isinstance(x, ops.Convert) and x.x.dtype in _FLOATS and x.dtype in _FLOATS:
        x, at = _source(x.x, at)
    return x, at


def _placed(rank: int, *groups: tuple[Shape, Sequence[Index]]) -> Coordinates:
    found = {axis: x for axes, coordinates in groups for axis, x in zip(axes, coordinates)}
    return tuple(found[axis] for axis in range(rank))


def _axes(x: Value, axes: Shape) -> Coordinates:
    return tuple(counter(fresh_name(), x.shape[axis]) for axis in axes)


def _reduction(x: Value, monoid: type[Node], start: float) -> ops.Reduce | None:
    op = x.op if isinstance(x, Result) else None
    if not isinstance(op, ops.Reduce) or len(op.xs) != 1 or op.monoid is not monoid:
        return None
    return op if isinstance(op.inits[0], ops.Splat) and op.inits[0].value == start else None


class _Matcher:
    scores: ops.Dot | None = None

    def __init__(self, main: Region, dot: ops.Dot, weights_first: bool) -> None:
        dims, self._main, self._dot = dot.dims, main, dot
        sides = [
            (dot.lhs, dims.lhs_batch, dot.lhs_free, dims.lhs_contracting),
            (dot.rhs, dims.rhs_batch, dot.rhs_free, dims.rhs_contracting),
        ]
        (weights, *of_weights), (values, *of_values) = sides if weights_first else sides[::-1]
        _require(len(of_weights[2]) == len(of_values[1]) == 1 and weights.size >= _LEAST_SCORES)
        _require(dot.dtype in _FLOATS)
        self._batch, self._rows, (self._key,) = groups = [_axes(weights, x) for x in of_weights]
        (self._channel,) = _axes(values, of_values[1])
        rows = math.prod(x.hi + 1 for x in self._rows)
        _require(rows >= _LEAST_ROWS and self._channel.hi < _WIDEST_HEAD and self._key.hi)
        self._weights = weights, _placed(weights.rank, *zip(of_weights, groups))
        own = self._batch, (self._channel,), (self._key,)
        self._values = values, _placed(values.rank, *zip(of_values, own))
        free = (*self._rows, self._channel) if weights_first else (self._channel, *self._rows)
        self._result_at = *self._batch, *free
        self._operands: dict[Value, Tensor] = {}
        self._score = new_variable(F32)
        self._score_at: Coordinates | None = None
        self._elements: dict[tuple[Value, Coordinates], Value] = {}

    def replacements(self) -> dict[Node, Value]:
        x, at = _unrounded(*self._weights)
        divisor = _unrounded(x.y, at) if isinstance(x, ops.Div) else None
        softmax, row = self._softmax(*(_unrounded(x.x, at) if isinstance(x, ops.Div) else (x, at)))
        totals = [x for x in self._main.nodes if isinstance(x, Value) and _is_total(x, softmax)]
        _require(not divisor or (divisor[0] in totals and divisor[1] == row))
        self._scores_size = softmax.logits.size
        logit = ops.convert(self._element(softmax.logits, softmax.at), F32)
        depth, query, key = self._factors()
        value = self._loaded(*self._values)
        total = totals[0] if totals else ops.reduce(ops.Add, softmax.exponentials, softmax.axes)
        params = parameters(x.type for x in self._operands)
        reference = _rebuilt((self._dot, total), dict(zip(self._operands, params)))
        formula = Formula(
            tuple(self._operands.values()), self._batch, self._rows, self._key, depth,
            self._channel, query, key, value, self._score, logit, bool(divisor),
            (flatten(self._result_at, self._dot.shape), flatten(row, total.shape)),
            Region(params, reference),
        )  # fmt: skip
        mixed, total = Attention(tuple(self._operands), formula).results
        return {self._dot: mixed, **{x: ops.convert(total, x.dtype) for x in totals}}

    def _softmax(self, x: Value, at: Coordinates) -> tuple[_Softmax, Coordinates]:
        """`exp(logits - max(logits))` along the keys, and where the row is among the totals."""
        if not isinstance(x, ops.Exp) or not isinstance(x.x, ops.Sub) or x.dtype not in _FLOATS:
            raise _Mismatch
        logits, (peak, row) = x.x.x, _source(x.x.y, at)
        if not (op := _reduction(peak, ops.Max, -math.inf)):
            raise _Mismatch
        axes = tuple(axis for axis, each in enumerate(at) if each is self._key)
        _require(len(axes) == len(op.axes) == 1 and logits.size == self._weights[0].size)
        reduced, (axis,) = op.xs[0], op.axes  # It may see the logits through another view.
        _require(reduced.shape[axis] == self._key.hi + 1)
        _require(_source(reduced, (*row[:axis], self._key, *row[axis:])) == _source(logits, at))
        row = tuple(at[axis] for axis in ops.other_axes(x.rank, axes))
        _require(not any(self._key in each.symbols for each in row))
        moving = set().union(*(each.symbols for each in row))
        _require(all(axis is ZERO or axis in moving for axis in (*self._batch, *self._rows)))
        return _Softmax(x, logits, at, axes), row

    def _element(self, x: Value, at: Coordinates) -> Value:
        x, at = _source(x, at)
        if (x, at) not in self._elements:
            self._elements[x, at] = self._new_element(x, at)
        return self._elements[x, at]

    def _new_element(self, x: Value, at: Coordinates) -> Value:
        if isinstance(x, ops.Splat):
            return ops.splat(x.value, x.type.with_shape(()))
        if isinstance(x, ops.Iota):
            return from_index(at[x.axis], x.dtype)
        if isinstance(x, ops.Dot) and x.size == self._scores_size and self.scores in (None, x):
            _require(self._score_at in (None, at) and x.dtype in _FLOATS)
            self.scores, self._score_at = x, at
            return ops.convert(self._score, x.dtype)
        # What does not vary with both the query and the key is cheaper to store than to repeat.
        moving = set().union(*(each.symbols for each in at))
        if isinstance(x, ops.Elementwise) and self._key in moving and moving & set(self._rows):
            operands = (self._element(y, at if y.rank else ()) for y in x.inputs)
            element: Value = x.with_operands(list(operands))
            return element
        return self._load(x, at)

    def _load(self, x: Value, at: Coordinates) -> Value:
        tensor = self._operands.setdefault(x, Tensor(x.shape, x.dtype))
        return Load(tensor, flatten(at, x.shape))

    def _loaded(self, x: Value, at: Coordinates) -> Value:
        _require(x.dtype in _FLOATS)
        x, at = _source(x, at)
        if isinstance(x, ops.Convert) and x.dtype is F32:
            x, at = _source(x.x, at)
        return ops.convert(self._load(x, at), F32)

    def _factors(self) -> tuple[Index, Value, Value]:
        """The axis that scores are sums along, an element of a query, and one of a key."""
        if not (dot := self.scores) or not (at := self._score_at):
            raise _Mismatch
        dims, split = dot.dims, len(dot.dims.lhs_batch) + len(dot.lhs_free)
        _require(len(dims.lhs_contracting) == 1 and dot.lhs.size > 0)
        depth, batch = _axes(dot.lhs, dims.lhs_contracting), at[: len(dims.lhs_batch)]
        left = (dims.lhs_batch, batch), (dot.lhs_free, at[len(batch) : split])
        right = (dims.rhs_batch, batch), (dot.rhs_free, at[split:])
        query = self._loaded(dot.lhs, _placed(dot.lhs.rank, *left, (dims.lhs_contracting, depth)))
        key = self._loaded(dot.rhs, _placed(dot.rhs.rank, *right, (dims.rhs_contracting, depth)))
        query, key = (key, query) if self._key in query.symbols else (query, key)
        _require(self._key not in query.symbols and key.symbols.isdisjoint(self._rows))
        _require(depth[0].hi < _WIDEST_HEAD)
        return depth[0], query, key


def _is_total(x: Value, softmax: _Softmax) -> bool:
    if not (op := _reduction(x, ops.Add, 0)) or op.axes != softmax.axes:
        return False
    terms = op.xs[0]
    is_widened = isinstance(terms, ops.Convert) and terms.dtype is F32
    return (terms.operands[0] if is_widened else terms) is softmax.exponentials


def _rebuilt(roots: Sequence[Value], given: dict[Value, Value]) -> tuple[Value, ...]:
    new: dict[Node, Value] = dict(given.items())
    for node in topological(roots, given):
        new[node] = rebuild(node, [new[x] for x in node.operands])  # type: ignore[assignment]
    return tuple(new[root] for root in roots)
