"""The C expression for each primitive of `maths`. None of them has undefined behaviour."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorweld.backends.gpu.dialects import Syntax
from tensorweld.ir import ops
from tensorweld.ir.types import BOOL, F16, F32, F64, I32, U8, U16, U32, U64, DType

_ON_BITS: dict[type, str] = {ops.And: "&", ops.Or: "|", ops.Xor: "^"}
_ON_FLOATS = {ops.Add: "+", ops.Sub: "-", ops.Mul: "*", ops.Div: "/"}
_ON_INTEGERS = {**_ON_BITS, ops.Add: "+", ops.Sub: "-", ops.Mul: "*"}
_ON_BOOLEANS: dict[type, str] = {**_ON_BITS, ops.Add: "|", ops.Max: "|", ops.Mul: "&", ops.Min: "&"}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_FLOAT_FUNCTIONS = {
    ops.Abs: "fabs",
    ops.Sqrt: "sqrt",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundEven: "rint",
    ops.Fma: "fma",
}
_NAMED = {BOOL: "bool", F32: "float", F64: "double"}


def carrier(dtype: DType) -> DType:
    """The type that holds it in memory. Narrow types are raw bits, in registers too."""
    if dtype.is_narrow or dtype.is_bool:
        return U8 if dtype.itemsize == 1 else U16
    return dtype


def c_type(dtype: DType) -> str:
    held = carrier(dtype)
    return _NAMED.get(dtype) or f"{'i' if held.is_signed else 'u'}{held.bits}"


def literal(syntax: Syntax, bits: bytes, dtype: DType) -> str:
    pattern = int.from_bytes(bits, "little") & (1 << dtype.bits) - 1
    if dtype.is_bool:
        return "true" if pattern else "false"
    held = carrier(dtype)
    if held.is_float:
        number = np.frombuffer(bits, dtype.numpy).item()
        if pattern << 1 & (1 << dtype.bits) - 1 and not (
            float(np.finfo(dtype.numpy).tiny) <= abs(number) < math.inf
        ):
            return syntax.as_float[dtype.bits].format(f"({c_type(dtype.unsigned)}){pattern:#x}u")
        text = repr(number) + "f" * (dtype is F32)
        return f"({text})" if text.startswith("-") else text
    signed = int.from_bytes(bits, "little", signed=True)
    if held.is_signed and signed > held.limits[0]:
        return str(signed) if held is I32 and signed >= 0 else f"(({c_type(held)}){signed})"
    return f"{pattern}u" if held is U32 else f"(({c_type(held)}){pattern}u)"


def reinterpret(syntax: Syntax, x: str, source: DType, target: DType) -> str:
    """The same bits as another type. `x` and the result can stand after a cast."""
    source, target = carrier(source), carrier(target)
    if source is target:
        return x
    if target.is_float:
        return syntax.as_float[target.bits].format(f"({c_type(target.unsigned)}){x}")
    x = syntax.as_bits[source.bits].format(x) if source.is_float else x
    return f"({c_type(target)}){x}"


def primitive(syntax: Syntax, node: ops.Elementwise, xs: Sequence[str]) -> str:
    """The operands are names or literals. The result is converted as it is assigned."""
    dtype = node.inputs[0].dtype
    match node:
        case ops.Select():
            return "{} ? {} : {}".format(*xs)
        case ops.Compare(direction=direction):
            return f"{xs[0]} {_COMPARISONS[direction]} {xs[1]}"
        case ops.Convert():
            return _convert(syntax, xs[0], dtype, node.dtype)
        case ops.Bitcast():
            return reinterpret(syntax, xs[0], dtype, node.dtype)
        case ops.WordDot():
            total = xs[0]
            for codes, signed in zip(xs[1:], xs[1 + len(node.xs) :]):
                total = f"byte_dot({codes}, {signed}, {total})"
            return total
    if dtype.is_bool:
        return (
            f"!{xs[0]}" if isinstance(node, ops.Not) else f" {_ON_BOOLEANS[type(node)]} ".join(xs)
        )
    if dtype.is_float:
        return _on_floats(syntax, node, xs)
    return f"({c_type(dtype)})({_on_integers(syntax, node, xs)})"


def _on_floats(syntax: Syntax, node: ops.Elementwise, xs: Sequence[str]) -> str:
    kind = type(node)
    if kind in _ON_FLOATS:
        return f" {_ON_FLOATS[kind]} ".join(xs)
    if kind in _FLOAT_FUNCTIONS:
        name = _FLOAT_FUNCTIONS[kind]
        return f"{syntax.single.format(name) if node.dtype is F32 else name}({', '.join(xs)})"
    if isinstance(node, ops.Neg):
        return f"-{xs[0]}"
    assert isinstance(node, ops.Max | ops.Min), f"{node} is not a primitive"
    is_max, (x, y) = isinstance(node, ops.Max), xs
    loses = "<" if is_max else ">"
    for bound, limit, other in ((node.y, y, x), (node.x, x, y)):
        if isinstance(bound, ops.Splat) and not math.isnan(bound.value):
            # Against a constant one comparison does: a NaN fails it, and of two zeros one is known.
            wins_ties = bound.value == 0 and (math.copysign(1, bound.value) > 0) == is_max
            return f"{other} {loses}{'=' * wins_ties} {limit} ? {limit} : {other}"
    bits = f" {'&' if is_max else '|'} ".join(syntax.as_bits[node.dtype.bits].format(z) for z in xs)
    tie = syntax.as_float[node.dtype.bits].format(f"({bits})")
    return f"{x} == {y} ? {tie} : {x} {loses} {y} || {y} != {y} ? {y} : {x}"


def _on_integers(syntax: Syntax, node: ops.Elementwise, xs: Sequence[str]) -> str:
    """Arithmetic is done on unsigned words, since only those may wrap in C."""
    dtype, kind = node.dtype, type(node)
    word = U64 if dtype.bits > 32 else U32
    casts = dict.fromkeys((c_type(word), c_type(dtype.unsigned)))
    words = xs if dtype is word else ["".join(f"({name})" for name in casts) + x for x in xs]
    x, y, negated = xs[0], xs[-1], f"0 - {words[0]}"
    if kind in _ON_INTEGERS:
        return f" {_ON_INTEGERS[kind]} ".join(words)
    match node:
        case ops.Neg():
            return negated
        case ops.Not():
            return f"~{x}"
        case ops.Abs():
            return f"{x} < 0 ? {negated} : {words[0]}" if dtype.is_signed else x
        case ops.Max() | ops.Min():
            return f"{x} {'>' if kind is ops.Max else '<'} {y} ? {x} : {y}"
        case ops.Popcount():
            return syntax.popcount[word.bits].format(words[0])
        case ops.CountLeadingZeros():
            return f"{syntax.leading_zeros[word.bits].format(words[0])} - {word.bits - dtype.bits}"
        case ops.Div() | ops.Rem():
            is_div = kind is ops.Div
            plain = f"({c_type(word)})({x} {'/' if is_div else '%'} {y})"
            by_zero, by_minus_one = (f"~({c_type(word)})0", negated) if is_div else (words[0], "0")
            if isinstance(node.y, ops.Splat):
                return {0: by_zero, -1: by_minus_one}.get(node.y.value, plain)
            plain = f"{y} == -1 ? {by_minus_one} : {plain}" if dtype.is_signed else plain
            return f"{y} == 0 ? {by_zero} : {plain}"
    assert isinstance(node, ops.ShiftLeft | ops.ShiftRightLogical | ops.ShiftRightArithmetic), node
    if isinstance(node, ops.ShiftRightArithmetic):
        shifted = f"({c_type(dtype.signed)}){x} >> "
        beyond = f"{shifted}{dtype.bits - 1}"
    else:
        shifted, beyond = f"{words[0]} {'<<' if kind is ops.ShiftLeft else '>>'} ", "0"
    if isinstance(node.y, ops.Splat):
        return f"{shifted}{node.y.value}" if 0 <= node.y.value < dtype.bits else beyond
    return f"{words[1]} < {dtype.bits} ? {shifted}{words[1]} : {beyond}"


def _convert(syntax: Syntax, x: str, source: DType, target: DType) -> str:
    cast = f"({c_type(target)}){x}"
    if target.is_bool:
        return f"{x} != 0"
    if F16 in (source, target):
        return f"{'from' if source is F16 else 'to'}_half({x})"
    if target.is_narrow:
        return f"{cast} & {target.limits[1]}"
    if target.is_float or not source.is_float:
        return cast
    low, high = target.limits

    def number(value: int, dtype: DType) -> str:
        return literal(syntax, ops.scalar(value, dtype).bits, dtype)

    below = f"{x} <= {number(low, source)} ? {number(low, target)}"
    above = f"{x} >= {number(high + 1, source)} ? {number(high, target)}"
    return f"{x} != {x} ? {number(0, target)} : {below} : {above} : {cast}"
