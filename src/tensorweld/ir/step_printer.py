"""Kernels and their stages as text for people to read. Tensors are indexed by flat offsets."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorweld.ir import ops
from tensorweld.ir.index import Affine, Axis, Clip, FloorDiv, IndexCast, Mod, Within
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.ir.walk import topological

Namer = Callable[[Tensor], str]

_LONGEST_OPERAND = 48
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "And": "&", "Or": "|", "Xor": "^"}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def axis_names(kernel: Kernel, position: int) -> dict[Axis, str]:
    """Fused axes are s0, s1, ... in every stage. A stage's own are i, or k if it reduces them."""
    stage = kernel.stages[position]
    names = {axes[position]: f"s{n}" for n, axes in enumerate(kernel.fused_axes)}
    for letter, axes in (("i", stage.axes), ("k", stage.reduce_axes)):
        own = [axis for axis in axes if axis not in names]
        names |= {axis: f"{letter}{n}" for n, axis in enumerate(own)}
    return names


def format_kernel(kernel: Kernel, name: Namer) -> str:
    tiles = [f"s{n} by {kernel.tile[n]}" for n in kernel.tile_counts]
    lines = [f"for each tile ({', '.join(tiles)}):"] if tiles else []
    for position, stage in enumerate(kernel.stages):
        printed = _StagePrinter(stage, axis_names(kernel, position), name).lines()
        lines += _indented(printed) if tiles else printed
    return "\n".join(lines)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _StagePrinter:
    def __init__(self, stage: Stage, axes: dict[Axis, str], name: Namer) -> None:
        self._stage, self._axes, self._name = stage, axes, name
        self._texts: dict[Node, str] = dict(axes.items())
        self._numbers = itertools.count()

    def lines(self) -> list[str]:
        stage, texts = self._stage, self._texts
        accs = stage.accumulators
        texts |= {acc: f"r{n}" for n, acc in enumerate(accs)}
        texts |= {write.old: f"old{n}" for n, write in enumerate(stage.writes) if write.old}
        body: list[str] = []
        if accs:
            inits = [init for reduction in stage.reductions for init in reduction.inits]
            body += self._assign(accs, inits)
            outside = dict(texts)
            combined = [x for r in stage.reductions for x in r.combine(r.accumulators, r.summands)]
            each = self._assign(accs, combined) + (self._writes() if stage.is_scan else [])
            body += self._loop(stage.reduce_axes, each)
            self._texts = outside
        return self._loop(stage.axes, body + ([] if stage.is_scan else self._writes()))

    def _loop(self, axes: Sequence[Axis], body: list[str]) -> list[str]:
        ranges = ", ".join(f"{self._texts[axis]} < {axis.extent}" for axis in axes)
        stage = self._stage
        bounds = stage.bounds if axes is stage.axes else stage.summand_bounds
        if tests := " and ".join(f"{self._inline_text(bound)} >= 0" for bound in bounds):
            return [f"for {ranges} while {tests}:" if axes else f"if {tests}:", *_indented(body)]
        return [f"for {ranges}:", *_indented(body)] if axes else body

    def _inline_text(self, root: Value) -> str:
        """On one line, whatever has been given a name."""
        named, self._texts = self._texts, dict(self._axes.items())
        for node in topological([root], self._texts):
            self._texts[node] = self._expression(node)
        text, self._texts = self._listed([root]), named
        return text

    def _assign(self, variables: Sequence[Value], values: Sequence[Value]) -> list[str]:
        return [*self._define(values), f"{self._listed(variables)} = {self._listed(values)}"]

    def _writes(self) -> list[str]:
        writes = self._stage.writes
        lines = list(self._define([x for w in writes for x in (w.offset, w.guard, w.value)]))
        places = [f"{self._name(w.tensor)}[{self._listed([w.offset])}]" for w in writes]
        pairs = list(zip(writes, places))
        stores = [f"{self._texts[write.old]} = {place}" for write, place in pairs if write.old]
        stores += [f"{place} = {self._listed([write.value])}" for write, place in pairs]
        guard = writes[0].guard
        return lines + (
            stores if guard is ALWAYS else [f"if {self._listed([guard])}:", *_indented(stores)]
        )

    def _define(self, roots: Sequence[Value]) -> Iterator[str]:
        """Give each node a text. One that is long or used twice gets a line and a name."""
        nodes = topological(roots, self._texts)
        uses = Counter(operand for node in nodes for operand in node.operands)
        for node in nodes:
            self._texts[node] = text = self._expression(node)
            is_repeated = uses[node] > 1 and node.operands and not isinstance(node, Affine)
            if is_repeated or (uses[node] and len(text) > _LONGEST_OPERAND):
                shown = self._listed([node])
                self._texts[node] = f"v{next(self._numbers)}"
                yield f"{self._texts[node]} = {shown}"

    def _listed(self, nodes: Iterable[Node]) -> str:
        """Without the brackets that only an operand needs."""
        texts = map(self._texts.__getitem__, nodes)
        return ", ".join(text[1:-1] if text.startswith("(") else text for text in texts)

    def _expression(self, node: Node) -> str:
        xs = [self._texts[operand] for operand in node.operands]
        kind = type(node).__name__
        match node:
            case ops.Splat():
                return str(node.element)
            case Affine(_, coefficients, offset):
                terms = [
                    x if factor == 1 else f"{factor}*{x}" for x, factor in zip(xs, coefficients)
                ]
                text = " + ".join([*terms, *([str(offset)] if offset else [])]) or "0"
                return f"({text.replace('+ -', '- ')})" if terms else text
            case FloorDiv() | Mod():
                return f"({xs[0]} {'%' if isinstance(node, Mod) else '//'} {node.divisor})"
            case Clip():
                return f"clip({self._listed(node.operands)}, {node.low}, {node.high})"
            case Within():
                return f"({node.low} <= {xs[0]} <= {node.high})"
            case IndexCast():
                return xs[0]
            case Load():
                return f"{self._name(node.tensor)}[{self._listed(node.operands)}]"
            case ops.Compare():
                return f"({xs[0]} {_COMPARISONS[node.direction]} {xs[1]})"
            case ops.Convert():
                return f"{node.dtype}({self._listed(node.operands)})"
            case _ if kind in _OPERATORS:
                return f"({xs[0]} {_OPERATORS[kind]} {xs[1]})"
        return f"{kind.lower()}({self._listed(node.operands)})"
