"""Gives each `Rng` a key, which differs in every call and every iteration of enclosing loops."""

from __future__ import annotations

import itertools

from tensorweld.ir import ops
from tensorweld.ir.hidden import Seeds
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.ops.random import split_key
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import U64
from tensorweld.ir.walk import substitute, transform
from tensorweld.legalize.lowering import Context, Lowered, lowers


@lowers(ops.RngBitGenerator)
def _random_bits(op: ops.RngBitGenerator, context: Context) -> Lowered:
    return op.expand()


def draws(region: Region) -> bool:
    return any(isinstance(node, ops.Rng | ops.Seed) for node in region.all_nodes())


def seeded_by_host(main: Region) -> Region:
    """For a program whose caller passes no seed, such as XLA."""
    if not draws(main):
        return main
    seeds, types = Seeds(), ops.Seed().types
    function = ops.HostFunction("the random seed", lambda: [seeds()], (), types)
    return Region(main.params, seeded(main.results, ops.HostCall(function, (), types).results[0]))


def seeded(values: tuple[Value, ...], seed: Value) -> tuple[Value, ...]:
    """The values with this for their `Seed`, and with every `Rng` replaced by arithmetic."""
    numbers = itertools.count(1)

    def keyed(values: tuple[Value, ...], key: Value) -> tuple[Value, ...]:
        def visit(node: Node) -> Node | None:
            if isinstance(node, ops.Rng):
                return node.expand(key)
            if not any(map(draws, node.regions)):
                return None
            own = split_key(key, ops.scalar(next(numbers), U64))
            if isinstance(node, ops.Case):
                params = parameters(x.type for x in (own, *node.captures))
                branches = (keyed(b.inline(*params[1:]), params[0]) for b in node.branches)
                regions = tuple(Region(params, results) for results in branches)
                return Forward(ops.Case(node.index, (own, *node.captures), regions).results)
            if not isinstance(node, ops.While):
                return None
            cond, body = node.regions
            loop = ops.While.of(
                (own, *node.inits),
                node.captures,
                lambda key, *xs: keyed(cond.inline(*xs), key)[0],
                lambda key, *xs: (key + 1, *keyed(body.inline(*xs), key)),
            )
            return Forward(loop.results[1:])

        return transform(values, visit)

    return substitute(keyed(values, ops.Seed().word(False)), {ops.Seed(): seed})
