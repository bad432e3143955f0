"""The order of the passes."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from tensorweld.ir import ops
from tensorweld.ir.deferred import DeferredModules
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.walk import transform
from tensorweld.legalize.legality import check_legal, is_complex, problem_with
from tensorweld.legalize.lowering import AFTER_SPLITTING, BEFORE_SPLITTING, Context, Lowering, Table
from tensorweld.legalize.random import seeded_by_host

LOWERINGS = DeferredModules(__package__, "lowers")


def lower_ops(graph: Graph, numerics: Numerics, has_routines: bool = True) -> Graph:
    main, context = graph.main, Context(numerics, graph.callbacks, has_routines=has_routines)
    main = _lower(seeded_by_host(main), BEFORE_SPLITTING, context)
    if any(map(is_complex, itertools.chain(main.params, main.all_nodes()))):
        from tensorweld.legalize.complex_splitting import split_complex

        main = split_complex(main)
    main = _lower(main, AFTER_SPLITTING, context)
    check_legal(main)
    return replace(graph, main=main)


def lower_calls(graph: Graph) -> Graph:
    from tensorweld.legalize.calls import lower_custom_call

    context = Context(Numerics.STRICT, graph.callbacks, native=False)
    table: Table = {ops.CustomCall: lower_custom_call}
    return replace(graph, main=_lower(seeded_by_host(graph.main), table, context))


def _lower(main: Region, table: Table, context: Context) -> Region:
    """Sweep until no lowering applies. Each makes only simpler ops, so a few sweeps are enough."""
    while any(problem_with(node) and _lowering(type(node), table) for node in main.all_nodes()):
        before, main = main, _sweep(main, table, context)
        if main == before:
            break
    return main


_load_for = functools.cache(LOWERINGS.load_for)


def _lowering(op: type[Node], table: Table) -> Lowering | None:
    _load_for(op)
    return table.get(op)


def _sweep(region: Region, table: Table, context: Context) -> Region:
    def visit(node: Node) -> Node:
        if node.regions:
            inside = replace(context, in_loop=context.in_loop or not isinstance(node, ops.Case))
            node = node.with_regions([_sweep(nested, table, inside) for nested in node.regions])
        lowering = _lowering(type(node), table)
        found = lowering(node, context) if lowering else None
        if found is None:
            return node
        replacement = found if isinstance(found, Value) else Forward(tuple(found))
        assert replacement.types == node.types, f"lowering {node} changed its type"
        return replacement

    return Region(region.params, transform(region.results, visit))
