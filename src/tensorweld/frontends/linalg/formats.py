"""The custom syntax of each op. Operands and attributes end up as in the generic syntax."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.frontends.linalg import arithmetic, named
from tensorweld.frontends.linalg.reader import TERMINATORS, Format, Reader
from tensorweld.frontends.linalg.syntax import LinalgBlock, Operation, SsaValue, Type
from tensorweld.ir.types import BOOL, I64, DType, scalar_type

FORMATS: dict[str, Format] = {}

_KEYWORDS = (
    "attrs", "dimensions", "indexing_maps", "inner_dims_pos", "kind", "outer_dims_perm",
    "permutation",
)  # fmt: skip
_REGION = re.compile(r"\{(?:\s|//.*)*+(?:[\^%]|\w+\.yield)")


def _scalar(dtype: DType) -> Type:
    return Type(scalar_type(dtype), is_scalar=True)


INDEX = _scalar(I64)


def syntax_of(*names: str) -> Callable[[Format], Format]:
    def register(read: Format) -> Format:
        FORMATS.update(dict.fromkeys(names, read))
        return read

    return register


def _last_type(r: Reader, op: Operation) -> Type:
    """Reads `{attributes} : type`, or several types between words, and returns the last."""
    op.attributes |= r.dictionary()
    r.skip(":")
    type_ = r.type()
    while r.token in (",", "to", "into", "->"):
        r.take()
        type_ = r.type()
    return type_


def _keyword_attributes(r: Reader, op: Operation) -> None:
    """Dictionaries and `name = value`, in any order."""
    while True:
        if r.token in _KEYWORDS:
            name = r.take()
            r.skip("=")
            op.attributes |= r.dictionary() if name == "attrs" else {name: r.attribute()}
        elif r.token[:1] in ("#", "{") and not _REGION.match(r.lexer.input.content, r.pos):
            op.attributes |= r.dictionary()
        else:
            return


@syntax_of("builtin.module")
def _module(r: Reader, op: Operation) -> Sequence[Type]:
    r.parse_optional_symbol_name()
    if r.accept("attributes"):
        r.dictionary()
    op.regions = [r.region()]
    return ()


@syntax_of("func.func")
def _func(r: Reader, op: Operation) -> Sequence[Type]:
    def entry() -> tuple[SsaValue, dict[str, Any]]:
        name = r.parameter() if r.token.startswith("%") else SsaValue(r.type())
        marks = r.dictionary()
        r.parse_optional_location()
        return name, marks

    if r.token in ("public", "private", "nested"):
        op.attributes["sym_visibility"] = r.take()
    op.attributes["sym_name"] = r.parse_symbol_name().data
    params = r.listed("(", entry)
    op.attributes["arg_attrs"] = [marks for _, marks in params]
    results = []
    if r.accept("->"):
        results = [x.type for x, _ in r.listed("(", entry)] if r.token == "(" else [r.type()]
    if r.accept("attributes"):
        r.dictionary()
    if r.token == "{":
        op.regions = [r.region([name for name, _ in params])]
        r.check(op.regions[0].results, results)
    return ()


@syntax_of(*TERMINATORS)
def _terminator(r: Reader, op: Operation) -> Sequence[Type]:
    condition = r.listed("(", r.operand) if op.name == "scf.condition" else []
    r.dictionary()
    op.operands = condition + r.typed_operands()
    return ()


@syntax_of("func.call")
def _call(r: Reader, op: Operation) -> Sequence[Type]:
    op.attributes["callee"] = r.parse_symbol_name().data
    op.operands = r.listed("(", r.operand)
    r.dictionary()
    return r.signature(op)


@syntax_of("cf.assert")
def _assert(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = [r.operand()]
    r.skip(",")
    op.attributes["msg"] = r.parse_str_literal()
    return ()


@syntax_of("arith.constant")
def _constant(r: Reader, op: Operation) -> Sequence[Type]:
    r.dictionary()
    op.attributes["value"], type_ = r.constant()
    return [type_]


@syntax_of("complex.constant")
def _complex_constant(r: Reader, op: Operation) -> Sequence[Type]:
    op.attributes["value"] = r.attribute()
    return [_last_type(r, op)]


@syntax_of("bufferization.dealloc_tensor")
def _dealloc(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = r.typed_operands()
    return ()


@syntax_of(*arithmetic.OPS)
def _arithmetic(r: Reader, op: Operation) -> Sequence[Type]:
    if predicates := arithmetic.PREDICATES.get(op.name):
        if (predicate := r.token.strip('"')) not in predicates:
            r.raise_error(f"{op.name} has no predicate {predicate}")
        op.attributes["predicate"] = predicates.index(r.take().strip('"'))
        r.skip(",")
    op.operands = r.operands()
    if r.accept("to"):
        op.operands += r.listed("[", r.operand)
    while r.token in ("fastmath", "overflow", "exact", "nneg", *arithmetic.ROUNDINGS):
        if (word := r.take()) in arithmetic.ROUNDINGS:
            op.attributes["roundingmode"] = arithmetic.ROUNDINGS.index(word)
        elif r.token == "<":
            r.skip_group("<", ">")
    type_ = _last_type(r, op)
    if op.name in arithmetic.OF_PARTS:
        return [type_._replace(tensor=type_.tensor.with_dtype(type_.tensor.dtype.real))]
    if op.name == "complex.powi":
        return [op.operands[0].type]
    if predicates or op.name.startswith("math.is") or op.name in ("complex.eq", "complex.neq"):
        return [type_._replace(tensor=type_.tensor.with_dtype(BOOL))]
    return [op.operands[0].type if op.name == "math.fpowi" and op.operands else type_]


@syntax_of("affine.apply", "affine.min", "affine.max")
def _affine(r: Reader, op: Operation) -> Sequence[Type]:
    op.attributes["map"] = r.attribute()
    op.operands = r.listed("(", r.operand) + (r.listed("[", r.operand) if r.token == "[" else [])
    return [INDEX]


@syntax_of("linalg.index")
def _index(r: Reader, op: Operation) -> Sequence[Type]:
    op.attributes["dim"] = r.parse_integer()
    return [_last_type(r, op)]


def ins_and_outs(r: Reader, op: Operation) -> list[Type]:
    """Returns the types of the outs."""
    _keyword_attributes(r, op)
    groups = {}
    for word in ("ins", "outs"):
        if r.accept(word):
            with r.in_parens():
                groups[word] = r.typed_operands()
    op.operands = groups.get("ins", []) + groups.get("outs", [])
    _keyword_attributes(r, op)
    return [name.type for name in groups.get("outs", [])]


@syntax_of("linalg.generic", "linalg.softmax", "linalg.transpose", "linalg.broadcast", *named.OPS)
def _structured(r: Reader, op: Operation) -> Sequence[Type]:
    if op.name == "linalg.softmax" and r.accept("dimension"):
        with r.in_parens():
            op.attributes["dimension"] = r.parse_integer()
    outs = ins_and_outs(r, op)
    if op.name == "linalg.generic":
        op.regions = [r.region()]
    written = r.types() if r.accept("->") else outs
    if written != outs:
        r.raise_error(f"the results of {op.name} must have the types of its outs")
    _keyword_attributes(r, op)
    return outs


@syntax_of("linalg.map", "linalg.reduce")
def _with_payload(r: Reader, op: Operation) -> Sequence[Type]:
    payload = None
    if r.accept("{"):
        payload = Operation(r.take(), op.location, attributes=r.dictionary())
        if payload.name not in arithmetic.OPS:
            r.raise_error(f"{payload.name} is not supported as the body of {op.name}")
        r.skip("}")
    outs = ins_and_outs(r, op)
    if payload is None:
        op.regions = [r.region(r.listed("(", r.parameter) if r.token == "(" else ())]
        return outs
    params = [SsaValue(_scalar(name.type.tensor.dtype)) for name in op.operands]
    payload.operands = params[:-1] if op.name == "linalg.map" else params[::-1]
    payload.results = [SsaValue(_scalar(type_.tensor.dtype)) for type_ in outs]
    op.regions = [LinalgBlock(params, [payload], payload.results)]
    return outs


@syntax_of("linalg.pack", "linalg.unpack")
def _pack(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = [r.operand()]
    if r.accept("padding_value"):
        with r.in_parens():
            op.operands += r.typed_operands()
    _keyword_attributes(r, op)
    r.skip("inner_tiles", "=")
    op.attributes["static_inner_tiles"] = r.mixed_values(op)
    r.skip("into")
    op.operands.insert(1, r.operand())
    return [_last_type(r, op)]


@syntax_of("tensor.empty", "bufferization.alloc_tensor")
def _empty(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = r.listed("(", r.operand)
    if r.accept("copy"):
        op.operands += r.listed("(", r.operand)
    return [_last_type(r, op)]


@syntax_of("tensor.dim", "tensor.rank", "tensor.cast", "tensor.from_elements", "tensor.splat")
@syntax_of("tensor.extract", "tensor.insert", "sparse_tensor.convert", "sparse_tensor.load")
def _tensor(r: Reader, op: Operation) -> Sequence[Type]:
    r.dictionary()
    op.operands = r.operands()
    if r.accept("into"):
        op.operands.append(r.operand())
    if r.token == "[":
        op.operands += r.listed("[", r.operand)
    type_ = _last_type(r, op)
    if op.name == "tensor.extract":
        return [_scalar(type_.tensor.dtype)]
    return [INDEX if op.name in ("tensor.dim", "tensor.rank") else type_]


@syntax_of("tensor.extract_slice", "tensor.insert_slice", "tensor.parallel_insert_slice")
def _slice(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = [r.operand()]
    if r.accept("into"):
        op.operands.append(r.operand())
    for name in ("static_offsets", "static_sizes", "static_strides"):
        op.attributes[name] = r.mixed_values(op)
    type_ = _last_type(r, op)
    return [] if "parallel" in op.name else [type_]


@syntax_of("tensor.expand_shape", "tensor.collapse_shape")
def _regroup(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands, op.attributes["reassociation"] = [r.operand()], r.attribute()
    if r.accept("output_shape"):
        op.attributes["static_output_shape"] = r.mixed_values(op)
    return [_last_type(r, op)]


@syntax_of("tensor.pad")
def _pad(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands = [r.operand()]
    r.accept("nofold")
    for side in ("low", "high"):
        r.skip(side)
        op.attributes[f"static_{side}"] = r.mixed_values(op)
    op.regions = [r.region()]
    return [_last_type(r, op)]


@syntax_of("tensor.generate")
def _generate(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands, op.regions = r.operands(), [r.region()]
    return [_last_type(r, op)]


@syntax_of("tensor.concat", "tensor.reshape", "bufferization.materialize_in_destination")
def _with_signature(r: Reader, op: Operation) -> Sequence[Type]:
    if r.accept("dim"):
        with r.in_parens():
            op.attributes["dim"] = r.parse_integer()
    op.operands = r.operands()
    if r.token == "(":
        op.operands += r.listed("(", r.operand)
    if r.accept("in"):
        r.accept("restrict")
        r.accept("writable")
        op.operands.append(r.operand())
    r.dictionary()
    return r.signature(op)


def _assignments(r: Reader, op: Operation) -> list[SsaValue]:
    """`(%inner = %outer, ...)`: the outer values join the operands."""

    def assignment() -> SsaValue:
        text = r.label()
        r.skip("=")
        op.operands.append(r.operand())
        return SsaValue(op.operands[-1].type, text)

    return r.listed("(", assignment)


@syntax_of("scf.for")
def _for(r: Reader, op: Operation) -> Sequence[Type]:
    if r.accept("unsigned"):
        op.attributes["unsignedCmp"] = True
    text = r.label()
    for word in ("=", "to", "step"):
        r.skip(word)
        op.operands.append(r.operand())
    carried = _assignments(r, op) if r.accept("iter_args") else []
    r.check(carried, r.arrow())
    counter = SsaValue(r.type() if r.accept(":") else INDEX, text)
    op.regions = [r.region([counter, *carried])]
    op.attributes |= r.dictionary()
    return [name.type for name in carried]


@syntax_of("scf.forall")
def _forall(r: Reader, op: Operation) -> Sequence[Type]:
    counters = [SsaValue(INDEX, text) for text in r.listed("(", r.label)]
    lower, step = (0,) * len(counters), (1,) * len(counters)
    if r.accept("in"):
        upper = r.mixed_values(op, "(")
    else:
        bounds = []
        for word in ("=", "to", "step"):
            r.skip(word)
            bounds.append(r.mixed_values(op, "("))
        lower, upper, step = bounds
    op.attributes |= {"staticLowerBound": lower, "staticUpperBound": upper, "staticStep": step}
    shared = _assignments(r, op) if r.accept("shared_outs") else []
    r.check(shared, r.arrow())
    op.regions = [r.region(counters + shared)]
    r.dictionary()
    return [name.type for name in shared]


@syntax_of("scf.forall.in_parallel", "scf.execute_region")
def _one_region(r: Reader, op: Operation) -> Sequence[Type]:
    types = r.arrow()
    r.accept("no_inline")
    op.regions = [r.region()]
    return types


@syntax_of("scf.if")
def _if(r: Reader, op: Operation) -> Sequence[Type]:
    op.operands, types = [r.operand()], r.arrow()
    op.regions = [r.region(), r.region() if r.accept("else") else LinalgBlock([], [], [])]
    r.dictionary()
    return types


@syntax_of("scf.while")
def _while(r: Reader, op: Operation) -> Sequence[Type]:
    carried = _assignments(r, op) if r.token == "(" else []
    types = r.signature(op)
    op.regions = [r.region(carried)]
    r.skip("do")
    op.regions.append(r.region())
    if r.accept("attributes"):
        r.dictionary()
    return types
