"""Scalar expressions: rank-0 graph nodes over loads, indices and variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.ir import index, ops
from tensorweld.ir.index import Affine, Clip, FloorDiv, Index, IndexCast, Mod, Within
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import BOOL, I8, I64, Array, DType, Shape, TensorType, scalar_type
from tensorweld.ir.walk import topological

if TYPE_CHECKING:
    from tensorweld.ir.kernel import Stage

_FOLDED_BYTES = 1024


@dataclass(eq=False)
class Tensor:
    """A materialized value. It is written once, perhaps in pieces, and bufferized later."""

    shape: Shape
    dtype: DType
    location: Location = UNKNOWN
    contents: Array | None = None
    """Set for a constant."""
    base: Tensor | None = None
    """The destination operand, if it starts as a copy of another tensor and is then updated."""
    name: str | None = None
    """Set for a weight, on whose contents the code must not depend."""
    initializers: tuple[Stage, ...] = ()
    """Set if it is computed from other constants once, when the program is loaded."""
    is_outlined: bool = False
    """Whether it is a constant that the code must load, however small."""

    @property
    def is_constant(self) -> bool:
        return self.contents is not None or bool(self.initializers)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def folded(self) -> Array | None:
        """A constant's contents, if they may be folded into the code, which is then specialized."""
        is_opaque = self.name is not None or self.is_outlined
        return None if is_opaque or self.nbytes > _FOLDED_BYTES else self.contents


class Load(Value):
    """The offset counts elements, and is always inside the tensor."""

    tensor: Tensor
    offset: Index

    def infer(self) -> TensorType:
        return scalar_type(self.tensor.dtype)


class Variable(Value):
    """A value that a statement defines, and that depends on the indices in `varies`."""

    name: object
    dtype: DType
    varies: tuple[Index, ...] = ()

    def infer(self) -> TensorType:
        vars(self)["symbols"] = self.symbols | {self}
        return scalar_type(self.dtype)


def new_variable(dtype: DType, varies: Iterable[Index] = ()) -> Variable:
    return Variable(index.fresh_name(), dtype, tuple(varies))


def load(tensor: Tensor, offset: Index) -> Value:
    if tensor.folded is not None and offset.is_constant:
        return ops.constant(tensor.folded.reshape(-1)[offset.lo, ...])
    return Load(tensor, offset)


def loads_in(roots: Iterable[Value]) -> list[Load]:
    return [node for node in topological(roots) if isinstance(node, Load)]


def first_load(x: Node) -> Load | None:
    """If x is one access to memory, perhaps widened: an element, or a word of adjacent ones."""
    if type(x) is Load:
        return x
    parts = x.parts if isinstance(x, ops.Word) else [x]
    first, *others = (part.x if isinstance(part, ops.Convert) else part for part in parts)
    if not isinstance(first, Load):
        return None
    adjacent = (Load(first.tensor, first.offset + n) for n in range(1, len(parts)))
    return first if others == [*adjacent] else None


def from_index(x: Index, dtype: DType) -> Value:
    if x.is_constant and dtype.is_integer:
        return ops.scalar(x.lo, dtype)
    return ops.Convert(x, dtype)


def _known_index(x: Node) -> Index | None:
    """The index that an integer expression is equal to, if there is one."""
    match x:
        case ops.Splat() if x.dtype.is_integer and abs(int(x.value)) < 1 << 48:
            return index.const(int(x.value))
        case ops.Convert(Index() as inner, dtype) if dtype.is_integer and _fits(inner, dtype):
            return inner
    return None


def _fits(x: Index, dtype: DType) -> bool:
    low, high = dtype.limits
    return max(low, -1 << 48) <= x.lo and x.hi <= min(high, 1 << 48)


def to_index(x: Value) -> Index:
    return _known_index(x) or IndexCast(ops.convert(x, I8) if x.dtype.is_narrow else x)


def multiply(x: Index, y: Index) -> Index:
    """For factors that are never negative, and may both be known only at run time."""
    if x.is_constant or y.is_constant:
        return y * x.lo if x.is_constant else x * y.lo
    product = IndexCast(from_index(x, I64) * from_index(y, I64))
    return index.clip(product, x.lo * y.lo, x.hi * y.hi)


def _index_arithmetic(node: Node, xs: Sequence[Index]) -> Index | None:
    last, far = xs[-1], 1 << 48
    match node:
        case ops.Add():
            return xs[0] + last
        case ops.Sub():
            return xs[0] - last
        case ops.Neg():
            return last * -1
        case ops.Convert():
            return last
        case ops.Mul() if xs[0].is_constant:
            return last * xs[0].lo
        case _ if not last.is_constant:
            return None
        case ops.Mul():
            return xs[0] * last.lo
        case ops.Div() | ops.Rem() if xs[0].lo >= 0 and last.lo > 0:
            return xs[0] // last.lo if isinstance(node, ops.Div) else xs[0] % last.lo
        case ops.Max():
            return index.clip(xs[0], last.lo, far)
        case ops.Min():
            return index.clip(xs[0], -far, last.lo)
        case ops.Clamp() if xs[0].is_constant and xs[0].lo <= last.lo:
            return index.clip(xs[1], xs[0].lo, last.lo)
    return None


def _decide(direction: str, difference: Index) -> Value | None:
    signs = {"LT": difference.lo < 0, "GT": difference.hi > 0}
    signs["EQ"] = difference.lo <= 0 <= difference.hi
    accepted = {"LE": ("LT", "EQ"), "GE": ("GT", "EQ"), "NE": ("LT", "GT")}
    outcomes = {sign in accepted.get(direction, (direction,)) for sign in signs if signs[sign]}
    return ops.scalar(outcomes.pop(), BOOL) if len(outcomes) == 1 else None


def simplify(node: Any) -> Any:
    """An equal expression. Arithmetic on indices stays index arithmetic if it cannot wrap."""
    if node.dtype.is_float and type(node) is not ops.Select and type(node) is not ops.Convert:
        return node
    match node:
        case ops.Select(ops.Splat() as condition, if_true, if_false):
            return if_true if condition.value else if_false
        case ops.And(x, y) | ops.Or(x, y) if node.dtype is BOOL:
            for fixed, other in ((x, y), (y, x)):
                if isinstance(fixed, ops.Splat):
                    return other if fixed.value == isinstance(node, ops.And) else fixed
        case ops.Convert(Index() as x, dtype):
            return from_index(x, dtype)
        case ops.Elementwise() if node.inputs[0].dtype.is_integer:
            xs = [known for operand in node.operands if (known := _known_index(operand))]
            if len(xs) < len(node.operands):
                return node
            if isinstance(node, ops.Compare):
                return _decide(node.direction, xs[0] - xs[1]) or node
            result = _index_arithmetic(node, xs) if node.dtype.is_integer else None
            if result and _fits(result, node.dtype):
                return from_index(result, node.dtype)
    return node


_REBUILDERS: dict[type[Node], Callable[[Any, list[Any]], Value]] = {
    Affine: lambda node, xs: index.linear(zip(xs, node.coefficients), node.offset),
    FloorDiv: lambda node, xs: xs[0] // node.divisor,
    Mod: lambda node, xs: xs[0] % node.divisor,
    Clip: lambda node, xs: index.clip(xs[0], node.low, node.high),
    Within: lambda node, xs: index.within(xs[0], node.low, node.high),
    IndexCast: lambda node, xs: to_index(xs[0]),
    Load: lambda node, xs: load(node.tensor, xs[0]),
}


def rebuilt(node: Node, operands: list[Any]) -> Any:
    """The node on other operands, simplified."""
    rebuild = _REBUILDERS.get(type(node))
    return rebuild(node, operands) if rebuild else simplify(node.with_operands(operands))


class Substitution:
    """Replaces symbols, or loads that depend on some, and simplifies what uses them."""

    def __init__(self, replacements: Mapping[Any, Value]) -> None:
        self._new: dict[Node, Any] = dict(replacements)
        self._symbols = frozenset().union(*[node.symbols for node in replacements])

    def __call__(self, root: Value) -> Any:
        new, is_untouched = self._new, self._symbols.isdisjoint
        if root in new or is_untouched(root.symbols):
            return new.get(root, root)
        path: list[tuple[Node, Iterator[Node]]] = [(root, iter(root.operands))]
        while path:
            node, unvisited = path[-1]
            for x in unvisited:
                if x not in new and not is_untouched(x.symbols):
                    path.append((x, iter(x.operands)))
                    break
            else:
                new[path.pop()[0]] = rebuilt(node, [new.get(x, x) for x in node.operands])
        return new[root]
