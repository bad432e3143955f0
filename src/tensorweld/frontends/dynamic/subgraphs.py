"""Cuts an import into the static graphs that a call runs, and says which arrays each one takes.

Where a shape depends on data, the program is a chain of subgraphs. Each but the last computes what
a guard tests, and also returns the live values that it computed on the way. So what precedes a
graph break is compiled once and run once, whatever the guard's outcome.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.frontends.dynamic.buckets import choose_capacities, extended_size
from tensorweld.frontends.dynamic.environment import ShapeEnvironment
from tensorweld.frontends.dynamic.padder import Padder
from tensorweld.frontends.protocol import Guards
from tensorweld.frontends.terms import Cut, Term, term
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Symbol, is_dynamic
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, I64, scalar_type
from tensorweld.ir.walk import substitute, topological


class Subgraphs:
    def __init__(
        self, environment: ShapeEnvironment, guards: Guards | None, varies: Callable[[Node], object]
    ) -> None:
        """`varies` tells whether a node differs from call to call."""
        self._environment, self._guards, self._varies = environment, guards, varies
        self.padder = Padder(environment, self._size_parameter)
        self.params: tuple[Parameter, ...] = ()
        self.positions: dict[Node, int] = {}
        """Of each value that is among the call's arrays."""
        self.makers: dict[Node, Term] = {}
        """Of the parameters that are no arguments."""
        self._pending: dict[Value, Term] = {}
        """Padded arguments and sizes, which the host has yet to add to those arrays."""
        self._size_parameters: dict[Symbol, Value] = {}
        self._scope = object()  # An interned node would keep `self` alive.

    def take(self, params: tuple[Parameter, ...]) -> None:
        self.params, self.positions = params, {param: at for at, param in enumerate(params)}

    def position_of(self, value: Value, live: Sequence[Value]) -> int:
        """Among the call's arrays, after a graph break if it is not there yet."""
        static, *rest = self._padded([value, *live])
        if static not in self.positions and static not in self._pending:
            self._break_graph(static, rest)
        self._pass_pending([static])
        return self.positions[static]

    def _break_graph(self, value: Value, live: Sequence[Value]) -> None:
        assert self._guards
        given = {*self.positions, *self._pending}
        computed = set(filter(self._varies, topological([value], given)))

        def is_computed(node: Node) -> bool:
            producer = node.op if isinstance(node, Result) else node
            return producer in computed and node not in given

        roots = [*live, ops.Seed()]  # A call has one seed: the subgraph that gets it passes it on.
        later = topological(roots, computed | given)
        read = (*roots, *(operand for node in later for operand in node.inputs))
        results = list(dict.fromkeys([value, *filter(is_computed, read)]))
        originals = {x: old for old, x in self.padder.padded.items() if isinstance(old, Value)}
        bounded = [self.padder.bounded(originals[x]) if x in originals else x for x in results]
        bounded = [new if new.type == x.type else x for x, new in zip(results, bounded)]
        self._pass_pending(bounded)
        first = self._guards.run(*_closed((), bounded, self.positions))
        self.positions.update(zip(results, range(first, first + len(results))))

    def last(
        self, results: Sequence[Value], order: Sequence[Parameter]
    ) -> tuple[Region, Sequence[int] | None, Sequence[Cut]]:
        """The graph, whose first parameters are the program's, its operands, and its cuts."""
        is_plain = len(self.positions) == len(self.params) and not self.makers
        if is_plain and not self._environment.has_symbols:
            return Region((*self.params, *order), tuple(results)), None, ()
        leading = self._padded([*self.params, *results])[: len(self.params)]
        is_padded = self._environment.has_symbols or self.makers
        static = [self._result(x) for x in results] if is_padded else results
        self._pass_pending([*leading, *static])
        positions = self.positions
        if not (self._guards and self._guards.breaks_graph):
            positions = {x: at for x, at in positions.items() if isinstance(x, Parameter)}
        cuts = [cut for at, x in enumerate(results) if (cut := self._cut(at, x))]
        return *_closed(leading, static, positions, order), cuts

    def _padded(self, values: Sequence[Value]) -> list[Value]:
        """An op that specializes a size takes its padding away, so then all is padded anew."""
        environment, padder = self._environment, self.padder
        if not (environment.has_symbols or self.makers):
            return list(values)
        from tensorweld.frontends.dynamic import movement, reductions  # noqa: F401  (their rules)

        earlier, version = dict(padder.padded), None
        while version != environment.version:
            version, padder.padded = environment.version, dict(earlier)
            nodes = topological([*values, *padder.bindings.values()], padder.padded)
            if self._guards:
                choose_capacities(nodes, values, environment, self._guards.spare_bytes)
            for node in nodes:
                if isinstance(node, Parameter):
                    padder.padded[node] = self._padded_parameter(node)
            results = list(map(padder, values))
        return results

    def _padded_parameter(self, param: Parameter) -> Value:
        if make := self.makers.get(param):
            made = Parameter(param, 0, self.padder.static_type(param.type))
            poisons = bool(self._guards and self._guards.poisons_padding)
            if made not in self.positions:
                self._pending[made] = term("padded", make, made.shape, poisons)
            return made
        if param not in self.positions or not param.dynamic_dims:
            return param
        assert self._guards
        static = Parameter(self._scope, param.index, self.padder.static_type(param.type))
        at, shape, poisons = param.index, static.shape, self._guards.poisons_padding
        if not any(map(is_dynamic, param.shape)):
            self.positions[static] = at
        elif static not in self.positions:
            self._pending[static] = term("padded", term("array", at), shape, poisons)
        return static

    def _size_parameter(self, symbol: Symbol) -> Value:
        if symbol not in self._size_parameters:
            read = self._environment.readers[symbol]
            param = self._size_parameters[symbol] = Parameter(symbol, 0, scalar_type(I64))
            self._pending[param] = term("scalar", read)
        return self._size_parameters[symbol]

    def _pass_pending(self, roots: Sequence[Value]) -> None:
        """Those that the roots read."""
        wanted = [x for x in topological(roots, self.positions) if x in self._pending]
        if self._guards and wanted:
            first = self._guards.extend(
                [self._pending.pop(x) for x in wanted if isinstance(x, Value)]
            )
            self.positions.update(zip(wanted, range(first, first + len(wanted))))

    def _result(self, value: Value) -> Value:
        """A size that only the program knows is a further result."""
        with located(value.location):
            x = self.padder.bounded(value)
            for axis, size in enumerate(value.shape):
                if not dims.is_backed(size):
                    x = ops.SetDimensionSize(x, ops.convert(self.padder.count(size), I32), axis)
        return x

    def _cut(self, at: int, value: Value) -> Cut | None:
        counts = [
            self._environment.reader(n) if is_dynamic(n) and dims.is_backed(n) else None
            for n in map(dims.resolved, value.shape)
        ]
        while isinstance(value, ops.DynamicUpdateSlice):
            value = value.x
        return Cut(at, counts, extended_size(value) is not None) if any(counts) else None


def _closed(
    leading: Sequence[Value],
    results: Sequence[Value],
    positions: dict[Node, int],
    order: Sequence[Value] = (),
) -> tuple[Region, list[int]]:
    """A region of the call's arrays, and their positions."""
    nodes = topological(results, positions)
    read = (*leading, *(operand for node in nodes for operand in node.inputs), *results)
    given = list(dict.fromkeys(x for x in read if x in positions))
    own = parameters(x.type for x in (*given, *order))
    region = Region(own, substitute(results, dict(zip((*given, *order), own))))
    return region, [positions[x] for x in given]
