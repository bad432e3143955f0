"""The custom syntax of the ops that torch-mlir and IREE write beside linalg's."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.linalg import extensions, hal
from tensorweld.frontends.linalg.formats import INDEX, ins_and_outs, syntax_of
from tensorweld.frontends.linalg.reader import Reader
from tensorweld.frontends.linalg.syntax import Operation, Type

_SETTINGS = "dimension", "inclusive", "unique_indices", "is_stable"


@syntax_of(*extensions.OPS)
def _extension(r: Reader, op: Operation) -> Sequence[Type]:
    while r.token not in ("ins", "outs"):
        if r.accept("<"):
            op.attributes |= r.listed("", lambda: _property(r))
            r.skip(">")
        elif r.token in _SETTINGS:
            name = r.take()
            with r.in_parens():
                op.attributes[name] = r.attribute()
        elif r.token == "{":
            op.attributes |= r.dictionary()
        else:
            op.attributes |= [_property(r)]
    outs = ins_and_outs(r, op)
    if r.accept("index_base"):
        with r.in_parens():
            op.operands += r.typed_operands()
    if r.token == "{":
        op.regions = [r.region()]
    if r.accept("->") or r.accept(":"):
        r.types()
    return outs


def _property(r: Reader) -> tuple[str, object]:
    name = r.parse_identifier()
    return name, r.attribute() if r.accept("=") else True


@syntax_of("util.global")
def _global(r: Reader, op: Operation) -> Sequence[Type]:
    while not r.token.startswith("@"):
        r.parse_identifier()
    op.attributes["sym_name"] = r.parse_symbol_name().data
    r.dictionary()
    if r.accept(":"):
        op.attributes["type"] = r.type()
    if (is_enclosed := r.accept("(")) or r.accept("="):
        op.attributes["value"], op.attributes["type"] = r.constant()
    if is_enclosed:
        r.skip(")", ":")
        r.type()
    if r.token == "{":
        r.dictionary()
    return ()


@syntax_of("util.initializer")
def _initializer(r: Reader, op: Operation) -> Sequence[Type]:
    if r.accept("attributes"):
        r.dictionary()
    op.regions = [r.region()]
    return ()


@syntax_of("util.global.load", "util.global.store")
def _access(r: Reader, op: Operation) -> Sequence[Type]:
    r.accept("immutable")
    if r.token.startswith("%"):
        op.operands = [r.operand()]
        r.skip(",")
    op.attributes["global"] = r.parse_symbol_name().data
    if r.accept("="):
        op.operands = [r.operand()]
    r.dictionary()
    r.skip(":")
    type_ = r.type()
    return [type_] * (op.name == "util.global.load")


@syntax_of("util.optimization_barrier", "util.assume.int", "hal.tensor.barrier")
def _pass_through(r: Reader, op: Operation) -> Sequence[Type]:
    def operand() -> None:
        op.operands.append(r.operand())
        if r.token in ("<", "["):  # What is assumed of it.
            r.skip_group(r.token, ">" if r.token == "<" else "]")

    if r.accept("join"):
        with r.in_parens():
            op.operands = r.typed_operands()
        r.skip("=", ">")
        r.operand()
    else:
        r.listed("", operand)
    r.skip(":")
    r.types()
    return [x.type for x in op.operands]


def _sized_type(r: Reader, op: Operation) -> Type:
    """A type, perhaps with its dynamic sizes in braces. Those of the last join the operands."""
    type_ = r.type()
    del op.operands[1:]
    if r.accept("{"):
        op.operands += r.operands()
        r.skip("}")
    return type_


@syntax_of(
    "flow.tensor.reshape", "flow.tensor.bitcast", "iree_tensor_ext.bitcast", "flow.tensor.clone",
    "flow.tensor.tie_shape",
)  # fmt: skip
def _reinterpretation(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = [r.operand()]
    r.skip(":")
    type_ = _sized_type(r, op)
    return [_sized_type(r, op) if r.accept("->") else type_]


@syntax_of("hal.tensor.import", "hal.tensor.export", "hal.tensor.alias")
def _boundary(r: Reader, op: Operation) -> Sequence[Type]:
    if r.accept("wait"):
        r.listed("(", r.operand)
        r.skip("=", ">")
    r.accept("consume")
    op.operands = [r.operand()]
    r.parse_optional_str_literal()
    r.skip(":")
    if op.name == "hal.tensor.import":
        r.type()
        r.skip("->")
    op.attributes["encoding"] = type_ = _sized_type(r, op)
    if r.accept("as"):
        type_ = _sized_type(r, op)
    del op.operands[1:]
    if op.name == "hal.tensor.export":
        r.skip("->")
        return [r.type()]
    if r.accept("to"):
        op.operands += r.typed_operands()
    return [type_]


@syntax_of("hal.buffer_view.dim")
def _view_dim(r: Reader, op: Operation) -> Sequence[Type]:
    with r.in_angle_brackets():
        op.operands = r.typed_operands()
    (op.attributes["index"],) = r.listed("[", r.parse_integer)
    r.skip(":", "index")
    return [INDEX]


@syntax_of(*hal.SYNCHRONIZATION)
def _synchronization(r: Reader, op: Operation) -> Sequence[Type]:
    """Only its result's type is kept, since a call here runs to its end before it returns."""
    if op.name == "hal.fence.signal":
        r.skip_group("<", ">")
        return ()
    while not (r.accept(":") or r.accept("->")):
        r.skip_group("(", ")") if r.token == "(" else r.take()
    return [r.type()]
