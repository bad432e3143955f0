"""Which ops a back end implements itself, and how every other is written in those."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F16, F32, U2, U4, U8, DType
from tensorweld.maths import exact, exponentials, logarithms, narrow, powers, special, trigonometry

_DEFINITIONS: dict[type[Node], Callable[..., Value]] = {
    ops.Atan2: trigonometry.atan2,
    ops.Cbrt: powers.cbrt,
    ops.Clamp: lambda low, x, high: ops.Min(ops.Max(x, low), high),
    ops.Cos: trigonometry.cos,
    ops.Digamma: special.digamma,
    ops.Erf: special.erf,
    ops.Exp: exponentials.exp,
    ops.Exp2: exponentials.exp2,
    ops.Expm1: exponentials.expm1,
    ops.Imag: lambda x: ops.splat(0, x.type),
    ops.IsFinite: exact.is_finite,
    ops.Lgamma: special.lgamma,
    ops.Log: logarithms.log,
    ops.Log1p: logarithms.log1p,
    ops.Log2: logarithms.log2,
    ops.Logistic: exponentials.logistic,
    ops.Pow: powers.power,
    ops.Real: lambda x: x,
    ops.RoundAway: exact.round_away,
    ops.Rsqrt: powers.rsqrt,
    ops.Sign: exact.sign,
    ops.Sin: trigonometry.sin,
    ops.Tan: trigonometry.tan,
    ops.Tanh: exponentials.tanh,
}
_USUAL: dict[type[Node], Callable[[Value], tuple[Value, Value]]] = {
    ops.Exp: exponentials.usual_exp,
    ops.Log: logarithms.usual_log,
}


def is_primitive(node: Node, converts_halves: bool = False) -> bool:
    """Whether a back end emits this node as it is. That holds of all that are not elementwise.

    `converts_halves` says that the processor converts between f16 and f32 itself.
    """
    if not isinstance(node, ops.Elementwise) or (kind := type(node)) in (ops.Select, ops.Bitcast):
        return True
    if kind is ops.Word or kind is ops.WordDot:
        return False
    dtype = node.inputs[0].dtype
    if dtype.is_narrow or node.dtype.is_narrow:
        pair = {dtype, node.dtype}
        direct = pair in ({U2, U8}, {U4, U8}) or (converts_halves and pair == {F16, F32})
        return direct and isinstance(node, ops.Convert)
    match node:
        case ops.Rem():
            return dtype.is_integer
        case ops.Compare():
            return not node.total_order
        case powers.WholePower():
            return False
    return kind not in _DEFINITIONS and kind is not ops.ReducePrecision


def expand(node: Value, converts_halves: bool = False) -> Value:
    """An equal expression over a rank-0 node's own operands, made only of primitives."""
    if is_primitive(node, converts_halves):
        return node
    return expansion_of(node, converts_halves).inline(*node.inputs)[0]


def expand_scalar(node: Value, converts_halves: bool = False) -> Value:
    """The same bits, with a branch to the special cases, which a chain then does not wait for."""
    if type(node) not in _USUAL or node.dtype.is_narrow:
        return expand(node, converts_halves)
    return _with_a_branch(type(node), node.dtype).inline(*node.inputs)[0]


@functools.cache
def _with_a_branch(op: type[ops.Unary], dtype: DType) -> Region:
    (x,) = scalar_parameters([dtype])
    is_usual, result = _USUAL[op](x)
    return Region((x,), (ops.SlowPath(~is_usual, result, (x,), expansion_of(op(x))),))


def expansion_of(node: Value, converts_halves: bool = False) -> Region:
    """What the op computes from one element of each operand, in primitives."""
    operands: list[Value] = [*scalar_parameters(x.dtype for x in node.inputs)]
    match node:
        case ops.Pow(_, ops.Splat() as exponent) if powers.is_special_exponent(exponent):
            operands[1] = ops.broadcast(exponent, ())
        case ops.Atan2(_, ops.Splat(value=1) as one):
            operands[1] = ops.broadcast(one, ())
        case ops.Rem(_, ops.Splat() as divisor) if exact.is_moderate(divisor):
            operands[1] = ops.broadcast(divisor, ())
    return _expansion(node.with_operands(operands), converts_halves)


@functools.cache
def _expansion(op: ops.Elementwise, converts_halves: bool) -> Region:
    def expand_all(node: Node) -> Node:
        if isinstance(node, ops.SlowPath):
            return ops.SlowPath(
                node.condition, node.usual, node.xs, node.slow.transform(expand_all)
            )
        return expand(node, converts_halves) if isinstance(node, Value) else node

    params = scalar_parameters(x.dtype for x in op.inputs)
    return Region(params, (_define(op),)).transform(expand_all)


def _define(op: ops.Elementwise) -> Value:
    """The op in terms of simpler ones, which need not be primitive yet."""
    match op:
        case ops.Convert(x, dtype):
            return narrow.convert_narrow(x, dtype)
        case ops.Compare(total_order=True):
            return exact.compare_in_total_order(op)
        case ops.WordDot():
            return narrow.word_dot(op)
        case ops.Word():
            return narrow.word(op)
        case ops.ReducePrecision():
            return exact.reduce_precision(op)
        case _ if op.inputs[0].dtype.is_narrow:
            return narrow.compute_wide(op)
        case ops.Atan2(y, ops.Splat(value=1)):
            return trigonometry.atan(y)
        case powers.WholePower():
            return powers.whole_power(op)
        case ops.Rem(x, y):
            return exact.remainder(x, y)
    return _DEFINITIONS[type(op)](*op.inputs)
