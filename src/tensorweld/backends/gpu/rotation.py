"""Loop rotation: a trip ends by computing the next test, which then fuses with what it reads."""

from __future__ import annotations

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Parameter, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region


def with_rotated_loops(main: Region) -> Region:
    return main.transform(lambda node: _rotated(node) if isinstance(node, ops.While) else None)


def _rotated(loop: ops.While) -> Node | None:
    count, test = len(loop.inits), loop.cond
    is_plain = not any(x.regions and not isinstance(x, ops.WithBody) for x in test.nodes)
    is_plain &= not any(isinstance(x, ops.HostCall) for x in test.nodes)
    if (
        not is_plain
        or isinstance(test.results[0], Parameter)
        or loop_info(loop).trip_count is not None
    ):
        return None
    if not should_run(OptKind.CANONICALIZE, loop, loop):
        return None

    def body(*xs: Value) -> list[Value]:
        captures = xs[count + 1 :]
        results = loop.body.inline(*xs[:count], *captures)
        return [*results, *test.inline(*results, *captures)]

    captures = loop.inputs[count:]
    starts = *loop.inits, *test.inline(*loop.inputs)
    return Forward(
        tuple(ops.While.of(starts, captures, lambda *xs: xs[count], body).results[:count])
    )
