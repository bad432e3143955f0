"""Chooses capacities. A bucket of sizes is one compile, so they are as coarse as memory allows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorweld.frontends.dynamic.environment import Bucket, ShapeEnvironment
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Symbol, is_dynamic
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.types import TensorType

_UNBOUNDED = ops.Sort | ops.TopK | ops.Fft
"""Their work is that of the capacity, whatever the count."""
_MOST_UNBOUNDED = 1 << 17
"""Elements. Past this, that work is worth the compiles of finer buckets."""


_WIDE, _NARROW = Bucket(512, 8), Bucket(64, 8)
_DOUBLING, _FINE = Bucket(2, 2), Bucket(2, 2, 8)
_DOUBLED_BYTES = 1 << 30


def choose_capacities(
    nodes: Sequence[Node], results: Sequence[Value], environment: ShapeEnvironment, spare: int
) -> None:
    """Finer buckets are tried while the arguments, results and largest tensor are too large.

    A tensor that extends an argument shares its bucket, so that it can come back as one.
    """
    nodes = [*nodes, *results]
    sizes = {dims.key_of(size): size for node in nodes for size in node.dynamic_dims}
    found = (symbol for size in sizes.values() for symbol in environment.backed_symbols_in(size))
    symbols = list(filter(environment.lacks_capacity, dict.fromkeys(found)))
    extended = {dims.key_of(n): n for node in nodes if (n := extended_size(node)) is not None}
    totals = [n for n in extended.values() if set(dims.symbols_in(n)).issubset(symbols)]
    in_totals = {symbol for total in totals for symbol in dims.symbols_in(total)}
    roots = [*totals, *(dims.from_atom(x) for x in symbols if x not in in_totals)]
    types = {type_ for node in nodes for type_ in node.types if any(map(is_dynamic, type_.shape))}
    ends = [x.type for x in {*results, *(x for x in nodes if isinstance(x, Parameter))}]

    def padded_bytes(type_: TensorType) -> int:
        return math.prod(map(environment.capacity, type_.shape)) * type_.dtype.itemsize

    tiers = {_WIDE: spare // 4, _NARROW: spare, _DOUBLING: max(spare, _DOUBLED_BYTES), _FINE: 0}
    for bucket, limit in tiers.items() if roots else ():
        for size in roots:
            environment.choose_bucket(size, bucket)
        largest = max(map(padded_bytes, types), default=0)
        if largest + sum(padded_bytes(type_) for type_ in ends if type_ in types) <= limit:
            break
    shapes = [node.inputs[0].shape for node in nodes if isinstance(node, _UNBOUNDED)]
    for shape, bucket in itertools.product(shapes, (_NARROW, _DOUBLING)):
        if math.prod(map(environment.capacity, shape)) > _MOST_UNBOUNDED:
            own = {symbol for size in shape for symbol in environment.backed_symbols_in(size)}
            for size in (root for root in roots if own.intersection(dims.symbols_in(root))):
                environment.choose_bucket(size, bucket)


def extended_size(node: Node) -> int | None:
    """The new extent, if the node adds to a dynamic axis of an argument."""
    if isinstance(node, ops.Concat | ops.Pad) and isinstance(node.inputs[0], Parameter):
        for old, new in zip(node.inputs[0].shape, map(dims.resolved, node.shape)):
            if is_dynamic(old) and not dims.same([old], [new]) and _is_sum(new):
                return new
    return None


def _is_sum(size: int) -> bool:
    terms = dims.terms_of(size).items()
    return all(n > 0 and [*map(type, monomial)] in ([], [Symbol]) for monomial, n in terms)
