"""Import for a graph that is printed again, perhaps for other devices.

Nothing is lost on the way. An op that the graph has no node for, that has a type or an attribute
which its node cannot hold, or that would print as several ops, becomes an `Opaque` node.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from tensorweld.dataclass import dataclass
from tensorweld.errors import Error, UnsupportedError
from tensorweld.frontends.declared import DYNAMIC, is_static
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.stablehlo.enzyme_syntax import DIFFERENTIATION
from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops import translate
from tensorweld.frontends.stablehlo.ops.table import HANDLERS, ONE_DEVICE
from tensorweld.frontends.stablehlo.syntax import (
    Attribute,
    Declared,
    ForeignType,
    Function,
    HloBlock,
    Operation,
)
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.mlir_syntax import CHECK, foreign_type, mlir_name, mlir_type
from tensorweld.ir.node import Result, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, TOKEN, Array, TensorType

_UNDERSTOOD_ATTRIBUTES = frozenset(
    """amount batch_shape fn lhs rhs
    algorithm base_dilations batch_dims batch_group_count broadcast_dimensions broadcast_sizes
    callee compare_type comparison_direction dim dimension dimension_numbers dimensions
    dot_dimension_numbers edge_padding_high edge_padding_low einsum_config exponent_bits
    feature_group_count fft_length fft_type index indices_are_sorted interior_padding iota_dimension
    is_stable k known_expanding_dimensions known_nonexpanding_dimensions left_side lhs_dilation
    limit_indices lower mantissa_bits padding permutation precision_config rhs_dilation
    rng_algorithm scatter_dimension_numbers slice_sizes start_indices strides transpose_a
    unique_indices unit_diagonal value window_dilations window_dimensions window_reversal
    window_strides""".split()  # noqa: SIM905
)
_DEFAULT_ACCURACY = re.compile(r"#stablehlo\.result_accuracy<.*\bDEFAULT>>")
_MAY_HAVE_EFFECTS = frozenset(
    {
        "func.call",
        "stablehlo.composite",
        "stablehlo.custom_call",
        "stablehlo.rng",
        "enzyme.batch",
        *DIFFERENTIATION,
    }
)
_SHAPE_HELPERS = ("stablehlo.dynamic_", "shape_assertion")
"""The targets of custom calls that disappear once shapes are known."""


def graph_type(declared: Declared) -> TensorType:
    """The type that a value has in a portable graph."""
    if isinstance(declared, TensorType):
        return declared if is_static(declared) else foreign_type(mlir_type(declared))
    if isinstance(declared, ForeignType):
        return foreign_type(declared.text)
    return foreign_type(f"tuple<{', '.join(mlir_type(graph_type(part)) for part in declared)}>")


def is_hint(attribute: str) -> bool:
    """Enzyme-JAX caches its analyses in attributes, which would not survive rewriting anyway."""
    return attribute.startswith("enzymexla.")


def attribute_entries(attributes: Mapping[str, Attribute], leaving: Container[str] = ()) -> str:
    kept = (name for name in attributes if name not in leaving)
    return ", ".join(f"{mlir_name(name)} = {attributes[name].text}" for name in kept)


def import_function(
    functions: Mapping[str, Function],
    name: str,
    kept_calls: Container[str] = (),
    constants: Mapping[int, Array] | None = None,
    may_refine: bool = False,
) -> Region:
    """The function without the parameters that are bound to `constants`.

    With `may_refine`, the dynamic dimensions of its results are made static where that is possible.
    """
    function = functions[name]
    if function.body is None:
        raise UnsupportedError(f"{function.location}: @{name} must have a body of one block")
    with located(function.location):
        if may_refine and _can_refine(function.body, functions, constants or {}):
            with contextlib.suppress(Error):
                refining = _Translator(kept_calls, refines=True)
                return refining.region_of(functions, function.body, constants or {})
        return _Translator(kept_calls).region_of(functions, function.body, constants or {})


def _is_dynamic(declared: Declared) -> bool:
    return isinstance(declared, TensorType) and DYNAMIC in declared.shape and not declared.bounded


def _can_refine(body: HloBlock, functions: Mapping[str, Function], bound: Container[int]) -> bool:
    if any(_is_dynamic(type_) for at, type_ in enumerate(body.param_types) if at not in bound):
        return False
    everything = (op for f in functions.values() if f.body for op, _ in f.body.walk())
    return any(_is_dynamic(type_) for op in everything for type_ in op.types)


@dataclass
class _Translator:
    kept_calls: Container[str]
    refines: bool = False

    def region_of(
        self, functions: Mapping[str, Function], body: HloBlock, constants: Mapping[int, Array]
    ) -> Region:
        free = [at for at in range(len(body.params)) if at not in constants]
        *params, order = parameters([*(graph_type(body.param_types[at]) for at in free), ORDER])
        arguments: dict[int, Value] = dict(zip(free, params))
        for at, array in constants.items():
            arguments[at] = ops.constant(array)
            if not self.refines and _is_dynamic(body.param_types[at]):
                raise UnsupportedError(
                    f"cannot specialize argument {at} and keep its dynamic shape"
                )
        importer = Importer(functions, self, ImportContext(None, True), True, self.refines, order)
        results = _values(importer.run(body, [arguments[at] for at in sorted(arguments)]))
        if importer.order is order:
            return Region(tuple(params), results)
        return Region((*params, order), (*results, importer.order))

    def __call__(self, importer: Importer, op: Operation, *xs: Value) -> Any:
        match op.name, xs:
            case "stablehlo.get_tuple_element", [Result(ops.Opaque("stablehlo.tuple", parts))]:
                return parts[op["index"]]
        if self._has_node(op, xs):
            state = importer.order, importer.values
            try:
                return translate(importer, op, *xs)
            except UnsupportedError:
                importer.order, importer.values = state
        if self.refines and (op.callee or any(map(_is_dynamic, _types_in(op)))):
            raise op.unsupported("may need a shape to stay dynamic")
        return _as_opaque(importer, op, xs)

    def _has_node(self, op: Operation, xs: Sequence[Value]) -> bool:
        if op.name == "stablehlo.custom_call":
            return self.refines and op["call_target_name"].startswith(_SHAPE_HELPERS)
        for name in op.attributes.keys() - _UNDERSTOOD_ATTRIBUTES:
            if not is_hint(name) and not _DEFAULT_ACCURACY.fullmatch(op.attributes[name].text):
                return False
        if op.name == "func.call":
            return op.callee not in self.kept_calls
        if any(x.type.is_token and x.type != TOKEN for x in xs):
            return False
        return all(graph_type(t) == t or (self.refines and _is_dynamic(t)) for t in _types_in(op))


def _types_in(op: Operation) -> list[Declared]:
    return [*op.types, *(type_ for block in op.regions for type_ in block.param_types)]


def _values(items: Sequence[Any]) -> tuple[Value, ...]:
    assert all(isinstance(item, Value) for item in items)
    return tuple(items)


def _as_opaque(importer: Importer, op: Operation, xs: tuple[Value, ...]) -> Sequence[Value]:
    outside = dict(zip(op.captures, _values([importer.values[n] for n in op.captures])))
    captures = tuple(dict.fromkeys(x for x in outside.values() if not importer.constant_for(x)))
    bodies = [_closed(importer, op, block, outside, captures) for block in op.regions]
    types = tuple(map(graph_type, op.types))
    is_pure = op.name in HANDLERS and op.name not in ONE_DEVICE | _MAY_HAVE_EFFECTS
    is_pure = is_pure and CHECK not in op.attributes
    if is_pure := is_pure and all(body.results[-1] is body.params[-1] for body in bodies):
        bodies = [Region(body.params[:-1], body.results[:-1]) for body in bodies]
    else:
        captures, types = (*captures, importer.order), (*types, ORDER)
    attributes, ends = attribute_entries(op.attributes), tuple(b.terminator for b in op.regions)
    results = ops.Opaque(
        op.name, xs, types, attributes, op.properties, captures, tuple(bodies), ends
    ).results
    if not is_pure:
        importer.order = results[-1]
    return results[: len(op.types)]


def _closed(
    importer: Importer,
    op: Operation,
    block: HloBlock,
    outside: Mapping[int, Value],
    captures: Sequence[Value],
) -> Region:
    """The block as a region that takes the captures and an order token, and returns the token."""
    if not block.terminator.endswith((".return", ".yield")):
        raise op.unsupported("has a region that does not end by returning its results")
    own = list(map(graph_type, block.param_types))
    params = parameters([*own, *(x.type for x in captures), ORDER])
    passed = dict(zip(captures, params[len(own) :]))
    visible = {n: importer.constant_for(x) or passed[x] for n, x in outside.items()}
    outer, importer.order = importer.order, params[-1]
    results = _values(importer.run(block, params[: len(own)], visible))
    after, importer.order = importer.order, outer
    return Region(params, (*results, after))
