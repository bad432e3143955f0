"""Nodes: immutable, interned, and compared by identity.

A subclass lists its operands and attributes as annotated fields, as a dataclass does. Making a
node checks it (`infer`), so an ill-typed graph cannot exist. Making an equal node again returns
the first, which is all the common-subexpression elimination that the compiler needs.
"""

from __future__ import annotations

import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, dataclass_transform

from tensorweld.cached import cached_property
from tensorweld.errors import ShapeError
from tensorweld.ir.dims import dims_in
from tensorweld.ir.location import UNKNOWN, Location, current_location
from tensorweld.ir.types import Array, DType, Shape, TensorType

if TYPE_CHECKING:
    from tensorweld.ir.region import Region


class _Entry(weakref.ref["Node"]):
    """As in a `WeakValueDictionary`, which would run more Python for each of very many nodes."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


_NODES: dict[tuple[Any, ...], _Entry] = {}
_SERIALS = itertools.count()
_NO_SYMBOLS: frozenset[Any] = frozenset()


def _forget(entry: _Entry, nodes: dict[tuple[Any, ...], _Entry] = _NODES) -> None:
    if (found := nodes.pop(entry.key, entry)) is not entry:  # an equal node has been made since
        nodes[entry.key] = found


class _Derived:
    """What a node works out from its fields. None of it is part of the node's identity."""

    fields: tuple[Any, ...]
    operands: tuple[Node, ...]
    inputs: tuple[Value, ...]
    """The operands that are values, which is all of them except in a `Result`."""
    location: Location
    serial: int
    """Order of creation: a node's operands all have smaller serials."""
    symbols: frozenset[Any]
    """The loop counters and other symbols that a kernel's scalar expression depends on."""
    types: tuple[TensorType, ...]


if TYPE_CHECKING:

    @dataclass_transform(eq_default=False)
    class _HasFields(type): ...

else:
    _HasFields = type  # Any other metaclass makes every `isinstance` on a node slower.


class _Interned:
    field_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        own = (f for f, kind in inspect.get_annotations(cls).items() if "ClassVar" not in str(kind))
        inherited = (f for base in cls.__bases__ for f in getattr(base, "field_names", ()))
        cls.field_names = tuple(dict.fromkeys((*inherited, *own)))
        type.__setattr__(cls, "__match_args__", cls.field_names)

    def __new__(cls, /, *fields: Any, **named: Any) -> Self:
        names = cls.field_names
        if named or len(fields) != len(names):
            rest = names[len(fields) :]
            fields += tuple([named.pop(f) if f in named else getattr(cls, f) for f in rest])
            if named or len(fields) != len(names):
                raise TypeError(f"{cls.__name__} has the fields {names}")
        key = (cls, *fields)
        node: Any
        if (entry := _NODES.get(key)) is None or (node := entry()) is None:
            node = object.__new__(cls)
            node._set_up(fields)
            entry = _Entry(node, _forget)
            entry.key = key
            if (first := _NODES.setdefault(key, entry)()) is None:
                _NODES[key] = entry
            else:  # it may be another thread's
                node = first
        return node  # type: ignore[no-any-return]


class Node(_Derived, _Interned, metaclass=_HasFields):
    """An operation. It is either a `Value` or a `MultiOp`."""

    def _set_up(self, fields: tuple[Any, ...]) -> None:
        operands: tuple[Node, ...] = ()
        for field in fields:
            if isinstance(field, Node):
                operands += (field,)
            elif type(field) is tuple and field and isinstance(field[0], Node):
                operands += field
        symbols = _NO_SYMBOLS
        for operand in operands:
            if (more := operand.symbols) is not symbols and not more <= symbols:
                symbols = symbols | more if symbols else more
        own = self.__dict__
        own.update(zip(self.field_names, fields))
        own["fields"], own["operands"], own["symbols"] = fields, operands, symbols
        own["inputs"] = () if type(self) is Result else operands
        own["location"], own["serial"] = current_location.get(), next(_SERIALS)
        self._set_types()

    def _set_types(self) -> None:
        raise TypeError("an op derives from Value or MultiOp")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("nodes are immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def __repr__(self) -> str:
        return f"{type(self).__name__}#{self.serial}{list(self.types)}"

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for nodes that are the same op on operands of the same types."""
        firsts = (f[0] if type(f) is tuple and f else f for f in self.fields)
        attributes = (f for f, first in zip(self.fields, firsts) if not isinstance(first, Node))
        return type(self), *attributes, *(operand.types for operand in self.operands)

    @cached_property
    def dynamic_dims(self) -> tuple[Any, ...]:
        """Those in its attributes, in its own and its operands' types, and in its regions."""
        types = itertools.chain(self.types, *[operand.types for operand in self.operands])
        found = dims_in((self.fields, *[type_.shape for type_ in types]))
        for region in self.regions:
            found += (size for inner in region.nodes for size in inner.dynamic_dims)
        return tuple(dict(zip(map(id, found), found)).values())

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    def with_regions(self, regions: Sequence[Region]) -> Node:
        return self

    def replace(self, **changes: Any) -> Any:
        """The same op with some fields changed."""
        return type(self)(**dict(zip(type(self).field_names, self.fields)) | changes)

    def with_operands(self, operands: Iterable[Node]) -> Any:
        """The same op on other operands, given in the order of `operands`."""
        if self.fields == self.operands:
            return type(self)(*operands)
        remaining = iter(operands)
        fields = []
        for field in self.fields:
            if isinstance(field, Node):
                field = next(remaining)
            elif type(field) is tuple and field and isinstance(field[0], Node):
                field = tuple(itertools.islice(remaining, len(field)))
            fields.append(field)
        return type(self)(*fields)

    def require(self, condition: object, problem: str, *details: object) -> None:
        """Reject this node, naming it, its operands and its place.

        `details` fill the problem's `{}`, and are formatted only then.
        """
        if not condition:
            problem = problem.format(*details) if details else problem
            given = ", ".join(str(value.type) for value in self.inputs)
            place = "" if self.location == UNKNOWN else f"{self.location}: "
            raise ShapeError(f"{place}{type(self).__name__}({given}): {problem}")


Operand: TypeAlias = "Value | int | float | complex"
"""A Python number beside a value stands for a splat of that value's type."""


def _operator(name: str, *attributes: str, flip: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(value: Value, other: Operand) -> Value:
        from tensorweld.ir import ops  # the ops are subclasses of Value

        pair = value, other if isinstance(other, Value) else ops.splat(other, value.type)
        result: Value = getattr(ops, name)(*(pair[::-1] if flip else pair), *attributes)
        return result

    return apply


class _Typed:
    type: TensorType
    shape: Shape
    dtype: DType


class Value(Node, _Typed):
    """An op with one result, and that result. Operators are elementwise, as in StableHLO."""

    evaluate: ClassVar[Callable[..., Array]]
    """The op's meaning on NumPy arrays, one for each operand."""
    infer: ClassVar[Callable[..., TensorType]]
    """Checks the fields and returns the result's type."""

    def _set_types(self) -> None:
        own, result = self.__dict__, self.infer()
        own["type"], own["types"] = result, (result,)
        own["shape"], own["dtype"], _ = result

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    __add__, __radd__ = _operator("Add"), _operator("Add", flip=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", flip=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", flip=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", flip=True)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    __lt__, __le__ = _operator("Compare", "LT"), _operator("Compare", "LE")
    __gt__, __ge__ = _operator("Compare", "GT"), _operator("Compare", "GE")
    eq, ne = _operator("Compare", "EQ"), _operator("Compare", "NE")
    __lshift__ = _operator("ShiftLeft")

    def __rshift__(self, count: Operand) -> Value:
        name = "ShiftRightArithmetic" if self.dtype.is_signed else "ShiftRightLogical"
        return _operator(name)(self, count)

    def __neg__(self) -> Value:
        from tensorweld.ir.ops import Neg

        return Neg(self)

    def __invert__(self) -> Value:
        from tensorweld.ir.ops import Not

        return Not(self)


class MultiOp(Node):
    """An op with any number of results, each read through a `Result`."""

    evaluate: ClassVar[Callable[..., Sequence[Array]]]
    infer: ClassVar[Callable[..., Iterable[TensorType]]]

    def _set_types(self) -> None:
        vars(self)["types"] = tuple(self.infer())

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(Result(self, index) for index in range(len(self.types)))


class Result(Value):
    op: MultiOp
    index: int

    def infer(self) -> TensorType:
        return self.op.types[self.index]

    def evaluate(self, results: Sequence[Array]) -> Array:
        return results[self.index]


class Forward(MultiOp):
    """Stands for a `MultiOp` whose results are now these values. `transform` dissolves it."""

    values: tuple[Value, ...]

    def infer(self) -> Iterable[TensorType]:
        return (value.type for value in self.values)

    def evaluate(self, *values: Array) -> Sequence[Array]:
        return values

    @property
    def results(self) -> tuple[Value, ...]:
        return self.values


class Parameter(Value):
    """An input of a region. Those of different regions differ by `scope`."""

    scope: object
    index: int
    type: TensorType

    def infer(self) -> TensorType:
        return self.type
