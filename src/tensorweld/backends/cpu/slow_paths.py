"""The slow paths of the maths library: out of line, and one lane at a time if they loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    element_type,
    from_bits,
    joined,
)
from tensorweld.backends.cpu.primitives import emit_primitive
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result
from tensorweld.ir.region import Region

_BY_LANES = ops.While | ops.Lookup
"""A region with neither runs on all lanes, whatever they hold."""


def emit_slow_path(out: FunctionBuilder, node: ops.SlowPath, xs: Sequence[Register]) -> Register:
    condition, usual = xs[:2]
    module, width = out.module, usual.width
    is_whole = width == 1 or not any(isinstance(x, _BY_LANES) for x in node.slow.nodes)
    if not (callee := module.maths.get(key := (node.slow, *(x.type for x in xs)))):
        if is_whole:
            callee = module.maths[key] = _function(module, node.slow, width)
        else:
            callee = module.maths[key] = _lane_by_lane(module, node.slow, xs)

    def slow() -> Register:
        call = f"call {usual.type} {out.use(callee)}({joined(xs[2:] if is_whole else xs)})"
        result = out.compute(usual.element, width, call)
        return out.select(condition, result, usual) if is_whole and width > 1 else result

    return out.if_any_lane(condition, usual, slow)


def _define(out: FunctionBuilder, params: Sequence[Register], result: Register) -> str:
    out.add(f"ret {result}")
    return out.define(result.type, params, f"cold noinline nounwind {WIDE_VECTORS}")


def _function(module: ModuleBuilder, region: Region, width: int = 1) -> str:
    out = FunctionBuilder(module)
    params = [Register(element_type(param.dtype), width, out.fresh()) for param in region.params]
    return _define(out, params, _emit_region(out, region, params)[0])


def _lane_by_lane(module: ModuleBuilder, region: Region, xs: Sequence[Register]) -> str:
    out = FunctionBuilder(module)
    params = [x._replace(name=out.fresh()) for x in xs]
    condition, usual, *arguments = params
    cell = out.alloca(usual.type)
    out.add(f"store {usual}, {cell}, align 8")
    out.begin_block("start")
    out.begin_block("each")
    lane = out.compute("i32", 1, "phi i32 [0, %start], [%next, %skip]")
    chosen, *scalars = (
        out.compute(x.element, 1, f"extractelement {x}, {lane}") for x in (condition, *arguments)
    )
    out.branch(chosen, "fix", "skip", then="fix")
    call = f"call {usual.element} {out.use(_function(module, region))}({joined(scalars)})"
    out.add(
        f"store {out.compute(usual.element, 1, call)}, {out.address(cell, usual.element, lane)}"
    )
    out.begin_block("skip")
    out.add(f"%next = add {lane}, 1")
    out.branch(out.binary("icmp eq", lane, usual.width - 1), "end", "each", then="end")
    result = out.compute(usual.element, usual.width, f"load {usual.type}, {cell}, align 8")
    return _define(out, params, result)


def _emit_region(
    out: FunctionBuilder, region: Region, arguments: Sequence[Register]
) -> list[Register]:
    values: dict[Node, Any] = dict(zip(region.params, arguments))
    for node in (node for node in region.nodes if node not in values):
        xs = [values[operand] for operand in node.operands]
        if isinstance(node, ops.Splat):
            values[node] = out.splat(from_bits(node.bits, node.dtype), arguments[0].width)
        elif isinstance(node, Result):
            values[node] = xs[0][node.index]
        elif isinstance(node, ops.While):
            values[node] = _emit_loop(out, node, xs)
        elif isinstance(node, ops.SlowPath):
            values[node] = emit_slow_path(out, node, xs)
        else:
            assert isinstance(node, ops.Elementwise), f"{node} cannot be in a slow path"
            values[node] = emit_primitive(out, node, xs)
    return [values[result] for result in region.results]


def _emit_loop(out: FunctionBuilder, loop: ops.While, xs: Sequence[Register]) -> list[Register]:
    inits, captures = xs[: len(loop.inits)], xs[len(loop.inits) :]
    cells = [out.alloca(init.type) for init in inits]
    test, body, done = (out.fresh("b") for _ in range(3))
    out.lines += [f"store {init}, {cell}" for init, cell in zip(inits, cells)]
    out.begin_block(test)
    carried = [out.compute(x.element, 1, f"load {x.type}, {cell}") for x, cell in zip(inits, cells)]
    out.branch(_emit_region(out, loop.cond, [*carried, *captures])[0], body, done, then=body)
    following = _emit_region(out, loop.body, [*carried, *captures])
    out.lines += [f"store {value}, {cell}" for value, cell in zip(following, cells)]
    out.lines += [f"br label %{test}", f"{done}:"]
    return carried
