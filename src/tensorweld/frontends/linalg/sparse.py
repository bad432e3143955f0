"""Sparse matrices. A nest that uses one becomes a dense nest with a loop over its entries."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorweld.frontends.layers.scatters import nonzero
from tensorweld.frontends.linalg import nests, reductions
from tensorweld.frontends.linalg.nests import LoopNest, Output
from tensorweld.frontends.linalg.sizes import Sizes
from tensorweld.frontends.linalg.syntax import unsupported
from tensorweld.frontends.linalg.vectorization import IterationSpace, element, new_loops
from tensorweld.frontends.linalg.walks import nodes_since, replace_in
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region, parameters, scalar_parameters
from tensorweld.ir.types import I64, Shape, TensorType

_FEW_ROWS = 64


class Pattern(NamedTuple):
    """Where the entries are, in row-major order."""

    rows: Value
    columns: Value
    shape: Shape
    repeats: bool = False
    """A place may occur again, and its value is then zero."""
    starts: Value | None = None
    """The first entry of each row, and then their count. Only an argument comes with these."""

    @property
    def keys(self) -> Value:
        return ops.convert(self.rows, I64) * self.shape[1] + ops.convert(self.columns, I64)

    def place(self, entry: Value) -> tuple[Value, ...]:
        return tuple(ops.convert(element(x, [entry]), I64) for x in (self.rows, self.columns))

    def is_first(self, entry: Value) -> Value:
        return entry.eq(0) | element(self.keys, [entry]).ne(element(self.keys, [entry - 1]))


@dataclass(frozen=True)
class Sparse:
    pattern: Pattern
    values: Value
    by_columns: bool = False
    """The pattern is then that of its transpose."""

    @staticmethod
    def empty(type_: TensorType, by_columns: bool = False) -> Sparse:
        if by_columns:
            return Sparse.empty(type_.with_shape(type_.shape[::-1])).transposed
        none = ops.full((0,), 0, I64)
        return Sparse(Pattern(none, none, type_.shape), ops.full((0,), 0, type_.dtype))

    @property
    def shape(self) -> Shape:
        return self.pattern.shape[::-1] if self.by_columns else self.pattern.shape

    @property
    def transposed(self) -> Sparse:
        return replace(self, by_columns=not self.by_columns)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.values.dtype)

    @property
    def parts(self) -> tuple[Value, ...]:
        rows, columns, _, _, starts = self.pattern
        return self.values, rows, columns, *([starts] if starts else [])

    def find(self, positions: Sequence[Value]) -> Value:
        """The element, by a binary search among the entries."""
        count, keys = self.values.size, self.pattern.keys
        if not count:
            return ops.scalar(0, self.values.dtype)
        key = positions[0] * self.shape[1] + positions[1]
        entry: Value = ops.scalar(0, I64)
        for level in reversed(range(_search_depth(count))):  # A probe past the end reads the last.
            step = 1 << level
            entry = ops.Select(element(keys, [entry + (step - 1)]) < key, entry + step, entry)
        return ops.where(element(keys, [entry]).eq(key), element(self.values, [entry]), 0)


def compressed(x: Value, sizes: Sizes) -> Sparse:
    """The elements of a dense matrix that are not zero."""
    if not x.size:
        return Sparse.empty(x.type)
    flat = ops.reshape(x, [x.size])
    keys, count = nonzero(flat.ne(0))
    keys = ops.slice_axis(keys, 0, 0, sizes.of(count))
    width = ops.splat(x.shape[1], keys.type)
    return Sparse(Pattern(keys / width, ops.Rem(keys, width), x.shape), ops.take(flat, keys))


def _search_depth(count: int) -> int:
    """A dynamic count is guarded on only where its capacity changes anyway."""
    if not is_dynamic(count):
        return (count - 1).bit_length()
    return next(
        depth for depth in itertools.chain((6, 9), itertools.count(12)) if count <= 1 << depth
    )


class Read(NamedTuple):
    """`scalar` stands for the tensor's element at these positions."""

    scalar: Value
    tensor: Sparse
    positions: tuple[Value, ...]


def _vanishes(scalar: Value, zeros: Collection[Value]) -> bool:
    """Whether it is zero where these are. As in sparse algebra, zero times anything is zero."""
    known: dict[Node, Value] = {x: ops.scalar(0, x.dtype) for x in zeros}
    if isinstance(scalar, ops.Splat):
        return not scalar.value

    def is_zero(x: Node) -> bool:
        return isinstance(value := known.get(x), ops.Splat) and not value.value

    for node in nodes_since(zeros, [scalar], known):
        if not isinstance(node, ops.Elementwise) or node.rank:
            continue
        known.update({x: x for x in node.operands if isinstance(x, ops.Splat)})
        if (
            (isinstance(node, ops.Mul | ops.And) and any(map(is_zero, node.operands)))
            or (isinstance(node, ops.Div | ops.ShiftLeft) and is_zero(node.x))
            or (isinstance(node, ops.Select) and all(map(is_zero, node.operands[1:])))
        ):
            known[node] = ops.scalar(0, node.dtype)
        elif isinstance(node, ops.Select) and node.condition in known:
            if chosen := known.get(node.if_false if is_zero(node.condition) else node.if_true):
                known[node] = chosen
        elif all(x in known for x in node.operands):
            with np.errstate(all="ignore"):
                arrays = [known[x].evaluate() for x in node.operands]
                known[node] = ops.constant(node.evaluate(*arrays))
    return is_zero(scalar)


def _at_entry(
    nest: LoopNest,
    reads: Sequence[Read],
    pattern: Pattern,
    entry: Value,
    place: Mapping[Value, Value],
) -> LoopNest:
    """The nest without the two loops in `place`, which stand at the entry's row and column."""
    replacements = dict(place)
    for scalar, tensor, positions in reads:
        if tensor.pattern == pattern and positions == tuple(place):
            replacements[scalar] = element(tensor.values, [entry])
        else:
            replacements[scalar] = tensor.find(replace_in(positions, place))
    return nest.substitute(replacements)


def _on_entries(
    nest: LoopNest, reads: Sequence[Read], pattern: Pattern, at: Sequence[Value]
) -> LoopNest:
    """The nest with a first loop over the pattern's entries, in place of the two loops `at`."""
    if len(set(at)) != 2 or not set(at) <= nest.loops.keys():
        raise unsupported("a sparse tensor whose indices are not two loops")
    (entry,) = entries = new_loops(pattern.rows.shape)
    if not pattern.rows.size:
        return LoopNest(entries, nest.outputs)
    inner = _at_entry(nest, reads, pattern, entry, dict(zip(at, pattern.place(entry))))
    return LoopNest({**entries, **inner.loops}, inner.outputs)


def _sum(nest: LoopNest, reads: Sequence[Read], leader: Read, sizes: Sizes) -> Value:
    """A sum over the leader's entries. With the row starts, it can become a segmented sum."""
    pattern = leader.tensor.pattern
    total = _lower(_on_entries(nest, reads, pattern, leader.positions), sizes)
    if not (pattern.starts and pattern.shape[0] > _FEW_ROWS and pattern.rows.size):
        return total
    rows = ops.SegmentIds(pattern.starts, pattern.rows.size)
    return replace_in([total], {pattern.rows: rows})[0]


def _lower(nest: LoopNest, sizes: Sizes) -> Value:
    """A row's entries are in order, and so are a scatter's updates."""
    return nests.lower(nest, sizes, keeps_order=False)[0]


def dense_result(nest: LoopNest, reads: Sequence[Read], sizes: Sizes) -> Value:
    """For a nest with one output."""
    (output,) = nest.outputs
    reads = [x for x in reads if output.new in nest.dependents([x.scalar])[0]]
    if not reads:
        return _lower(nest, sizes)
    found = reductions.recognize(output.old, output.new, nest.dependents([output.old])[0])
    if found and found.monoid in (ops.Add, ops.Or, ops.Xor) and not found.dtype:
        terms = [part for term in found.terms for part in _addends(term, found.monoid)]
        leaders = [next((x for x in reads if _vanishes(t, [x.scalar])), None) for t in terms]
        if all(leaders):
            for term, leader in zip(terms, filter(None, leaders)):
                part = replace(nest, outputs=[output._replace(new=found.monoid(output.old, term))])
                output = output._replace(tensor=_sum(part, reads, leader, sizes))
            return output.tensor
    space = IterationSpace(nest.loops)
    if not space.is_injective(output.positions, space.axes):
        raise unsupported("a reduction over a sparse tensor in which the absent entries count")
    return _overlaid(nest, reads, sizes)


def _addends(term: Value, monoid: type[ops.Binary]) -> list[Value]:
    if isinstance(term, ops.Sub) and monoid is ops.Add:
        return [term.x, -term.y]
    return list(term.inputs) if isinstance(term, monoid) else [term]


def _overlaid(nest: LoopNest, reads: Sequence[Read], sizes: Sizes) -> Value:
    """The result as if nothing were stored, and over that the elements where something is."""
    (output,) = nest.outputs
    nest = nest.substitute({output.old: element(output.tensor, output.positions)})
    result = _lower(
        nest.substitute({x.scalar: ops.scalar(0, x.scalar.dtype) for x in reads}), sizes
    )
    for pattern, at in dict.fromkeys((x.tensor.pattern, x.positions) for x in reads):
        if pattern.rows.size:
            stored = _on_entries(nest, reads, pattern, at)
            space, (_, positions, _, new) = IterationSpace(stored.loops), stored.outputs[0]
            if pattern.repeats:  # a write outside the tensor is dropped
                moved = ops.where(pattern.is_first(next(iter(stored.loops))), positions[0], -1)
                positions = moved, *positions[1:]
            result = space.write(result, positions, space.vectorize(new))
    return result


def sparse_result(nest: LoopNest, reads: Sequence[Read], start: Sparse, sizes: Sizes) -> Sparse:
    """For a nest with one output, which starts as `start` and whose own `tensor` is not used."""
    (output,) = nest.outputs
    at, used = output.positions, nest.dependents([output.old])[0]
    aligned = [x for x in reads if set(x.positions) == set(at)]
    always = [] if start.values.size else [output.old]
    if start.values.size and output.new in used:
        aligned.insert(0, Read(output.old, start, at))
    sources: dict[tuple[Pattern, Sequence[Value]], list[Value]] = {}
    for scalar, tensor, positions in aligned:
        sources.setdefault((tensor.pattern, positions), []).append(scalar)
    needed = [key for key, scalars in sources.items() if _vanishes(output.new, always + scalars)]
    if not needed and not _vanishes(output.new, always + [x.scalar for x in aligned]):
        raise unsupported("a sparse result with entries where its sparse operands have none")
    if not sources:
        return Sparse.empty(start.type)
    pattern = _union([(p, where == at) for p, where in needed[:1] or sources], start.shape)

    def values(new: Value, tensor: Value, loops: LoopNest, known: Sequence[Read]) -> Value:
        part = LoopNest(loops.loops, [Output(tensor, (), output.old, new)])
        stored = _on_entries(part, known, pattern, at)
        positions = (next(iter(stored.loops)),)
        return _lower(
            replace(stored, outputs=[stored.outputs[0]._replace(positions=positions)]), sizes
        )

    result: Value = ops.full(pattern.rows.shape, 0, start.values.dtype)
    if start.values.size and output.new in used:
        (old,) = parameters([output.old.type])
        plane = LoopNest({counter: nest.loops[counter] for counter in at}, ())
        result = values(old, result, plane, [Read(old, start, at)])
    result = values(output.new, result, nest, reads)
    if pattern.repeats and result.size:
        space = IterationSpace(entries := new_loops(result.shape))
        result = ops.where(space.vectorize(pattern.is_first(*entries)).value, result, 0)
    return Sparse(pattern, result)


def _union(patterns: Sequence[tuple[Pattern, bool]], shape: Shape) -> Pattern:
    """Each pattern comes with whether it is to be taken as it is, and not transposed."""
    if len(patterns) == 1 and patterns[0][1]:
        return patterns[0][0]
    turned = (p if is_upright else Pattern(p.columns, p.rows, shape) for p, is_upright in patterns)
    keys = ops.concat([pattern.keys for pattern in turned], 0)
    less = Region.of(scalar_parameters([I64, I64]), lambda x, y: x < y)
    (keys,) = ops.Sort(less, (keys,), 0).results
    width = ops.splat(shape[1], keys.type)
    repeats = len(patterns) > 1 or patterns[0][0].repeats
    return Pattern(keys / width, ops.Rem(keys, width), shape, repeats)
