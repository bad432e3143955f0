"""Removes invariant, dead and duplicate carries."""

from __future__ import annotations

from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.walk import substitute
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor, has_redundant_captures
from tensorweld.rewrites.rule import Replacement, rule

_REFINEMENTS = 4


@rule(While, benefit=8)
def while_simplify(loop: While) -> Replacement:
    """A carry that keeps its first value is a capture, and a capture that nothing reads goes."""
    params = loop.body.params
    captured = dict(zip(params[len(loop.inits) :], loop.captures))
    fixed = [
        param
        for param, init, following in zip(params, loop.inits, loop.body.results)
        if following is param
        or (captured.get(following) if isinstance(following, Parameter) else None) is init
        or (following is init and not init.operands and not isinstance(init, Parameter))
    ]
    if not fixed and not has_redundant_captures(loop):
        return None
    editor = LoopEditor(loop)
    for param in fixed:
        del editor.nexts[param]
    return editor.results()


class _Liveness:
    """Which inputs of a loop or branch its results depend on, found one result at a time."""

    def __init__(self, op: While | Case) -> None:
        self.needed: set[int] = set()
        """Indices of the regions' parameters."""
        self._op = op
        self._inputs = op.inputs if isinstance(op, While) else op.captures
        self._seen: set[Node] = set()
        self._nested: dict[Node, _Liveness] = {}

    def add(self, index: int) -> list[Value]:
        """The inputs that this result needs and no earlier one did."""
        op = self._op
        if isinstance(op, While):
            pending: list[Node] = [op.body.params[index], *op.cond.results]
        else:
            pending = [branch.results[index] for branch in op.branches]
        found = [op.index] if isinstance(op, Case) else []
        return found + [self._inputs[needed] for needed in self._follow(pending)]

    def _follow(self, pending: list[Node]) -> list[int]:
        found = []
        while pending:
            node = pending.pop()
            if node in self._seen:
                continue
            self._seen.add(node)
            if isinstance(node, Result) and isinstance(node.op, While | Case):
                if node.op not in self._nested:
                    self._nested[node.op] = _Liveness(node.op)
                pending += self._nested[node.op].add(node.index)
            elif not isinstance(node, Parameter):
                pending += node.operands
            elif node.index not in self.needed:
                self.needed.add(node.index)
                found.append(node.index)
                if isinstance(self._op, While):
                    pending += self._op.body.results[node.index : node.index + 1]
        return found


@rule(While, benefit=7)
def while_deadresult(loop: While, context: Context) -> Replacement:
    """A carry is dead if neither the condition nor a live result depends on it."""
    used = context.used_results(loop)
    if used is None or len(used) == len(loop.inits):
        return None
    liveness = _Liveness(loop)
    for index in used:
        liveness.add(index)
    dead = [index for index in range(len(loop.inits)) if index not in liveness.needed]
    if not dead:
        return None
    editor = LoopEditor(loop)
    for index in dead:
        del editor.nexts[editor.carries[index]]
    return editor.results()


@rule(While, benefit=6)
def while_duplicate_carried(loop: While) -> Replacement:
    """Carries that start equal, and stay equal if they were equal, are one."""
    params = loop.body.params[: len(loop.inits)]
    leaders = _first_equal(list(loop.inits))
    for _ in range(_REFINEMENTS):
        merged = {params[i]: params[leader] for i, leader in enumerate(leaders) if leader != i}
        if not merged:
            return None
        refined = _first_equal(list(zip(leaders, substitute(loop.body.results, merged))))
        if refined == leaders:
            editor = LoopEditor(loop)
            for param in merged:
                del editor.nexts[param]
            editor.replace(merged)
            results = editor.results()
            return [results[leader] for leader in leaders]
        leaders = refined
    return None


def _first_equal(keys: list[object]) -> list[int]:
    firsts: dict[object, int] = {}
    return [firsts.setdefault(key, index) for index, key in enumerate(keys)]
