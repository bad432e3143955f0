"""Adding a sparse tensor to a carry, as the gradient of a lookup does, becomes an update in place.

Adding +0 is no identity: it turns -0 into +0. But a sum is -0 only if both its terms are, so a
carry that starts without one never gets one. For any other, a flag follows the carry through the
loop nest and says whether it may hold a -0. While it does, the dense sum is taken, which ends that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Parameter, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BOOL, DTYPES
from tensorweld.ir.walk import substitute, topological, transform
from tensorweld.rewrites.algebra.predicates import lacks_minus_zero
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import BranchEditor, LoopEditor
from tensorweld.rewrites.control.sparse_sums import Scaled, SparseSum, is_zero, may_be_sparse
from tensorweld.rewrites.costs import HEAVY
from tensorweld.rewrites.indexing.updates import SPARSITY, Update
from tensorweld.rewrites.rule import Replacement, rule

_FEWEST_NATIVE = 256  # elements; a smaller carry is added as quickly as it is updated
_NO = ops.scalar(False, BOOL)


def _branch(flag: Value, *arms: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
    """A branch that computes each arm from the captures."""
    params = parameters(x.type for x in captures)
    inside = (substitute(arm, dict(zip(captures, params))) for arm in arms)
    return Case(flag, tuple(captures), tuple(Region(params, arm) for arm in inside)).results


def _captures(sums: Sequence[Value], total: Value, leaves: Sequence[Value]) -> list[Value]:
    """What the sums read of all that the updates need anyway. Only dense terms are made inside."""
    values = (x for x in topological(leaves, [total]) if isinstance(x, Value) and x.operands)
    at_hand = {x for x in values if isinstance(x, Result) or SPARSITY * x.size <= total.size}
    at_hand.update(leaves, [total])
    read = (x for node in topological(sums, at_hand) for x in node.inputs)
    return [*dict.fromkeys([total, *(x for x in read if x in at_hand or isinstance(x, Parameter))])]


class _Follower:
    """Follows the versions of one carry through a region, and makes its sparse sums updates."""

    def __init__(self, numerics: Numerics, tests: bool) -> None:
        """With `tests`, a flag may be computed at run time."""
        self._numerics, self._tests = numerics, tests
        self._flags: dict[Node, Value] = {}
        self._sums: list[SparseSum] = []
        self.changed = False

    def loop(self, op: While, index: int, flag: Value | None = None) -> Sequence[Value] | None:
        """The loop's results and then the carry's last flag, if it stays in one buffer."""
        flag = flag or self._has_minus_zero(op.inits[index])
        for is_carried in (False, True)[flag is not _NO : 1 + self._tests]:
            editor = LoopEditor(op)
            inside = editor.capture(flag) if is_carried else _NO
            inner = _Follower(self._numerics, self._tests)
            editor.cond, *nexts = inner._follow(editor.roots, editor.carries[index], inside)
            last = inner._flags.get(nexts[index])
            if last is None:
                return None
            if is_carried or last is _NO:
                self.changed |= inner.changed
                editor.nexts = dict(zip(editor.carries, nexts)) | (
                    {inside: last} if is_carried else {}
                )
                finals = editor.close()
                return [*(finals[x] for x in editor.carries), finals.get(inside, _NO)]
        return None

    def _branches(self, op: Case, index: int) -> tuple[int, Sequence[Value]] | None:
        """Which result is the next version of this capture, and the results with its flag."""
        editor, flag = BranchEditor(op), self._flags[op.captures[index]]
        inside = flag if flag is _NO else editor.capture(flag)
        inners = [_Follower(self._numerics, self._tests) for _ in op.branches]
        state = op.branches[0].params[index]
        arms = [x._follow(arm, state, inside) for x, arm in zip(inners, editor.branches)]
        for at, column in enumerate(zip(*arms)):
            flags = [inner._flags[x] for inner, x in zip(inners, column) if x in inner._flags]
            if len(flags) == len(arms):
                self.changed |= any(inner.changed for inner in inners)
                editor.branches = [[*arm, last] for arm, last in zip(arms, flags)]
                return at, editor.results({len(op.types): _NO} if set(flags) == {_NO} else {})
        return None

    def _follow(self, roots: Sequence[Value], state: Value, flag: Value) -> Sequence[Value]:
        self._flags[state] = flag
        new = transform(roots, self._visit)
        flags = [self._flags.get(x, _NO) for x in new]
        rebound: Sequence[Value] = [*new, *flags]
        for added in reversed(self._sums):
            rebound = added.rebound(rebound)
        pairs = zip(new, rebound, rebound[len(new) :])
        self._flags = {x: last for old, x, last in pairs if old in self._flags}
        return rebound[: len(new)]

    def _visit(self, node: Any) -> Node | None:
        flags = self._flags
        at = next((at for at, x in enumerate(node.operands) if x in flags), None)
        update = Update.of(node) if isinstance(node, Value) else None
        if update and update.base in flags:
            flag, new = (
                flags[update.base],
                update.values if update.overwrites else update.read(node),
            )
            made = _NO if update.summand else self._has_minus_zero(new)
            flags[node] = flag if made is _NO else made if flag is _NO else flag | made
        elif at is None:
            return None
        elif isinstance(node, ops.Reshape):
            flags[node] = flags[node.x]
        elif isinstance(node, ops.Add) or (isinstance(node, ops.Sub) and not at):
            return self._added(node, node.inputs[at], node.inputs[1 - at])
        elif isinstance(node, Case) and (found := self._branches(node, at - 1)):
            *results, flags[results[found[0]]] = found[1]
            return Forward(tuple(results))
        elif isinstance(node, While) and at < len(node.inits):
            if not (changed := self.loop(node, at, flags[node.inits[at]])):
                return None
            *results, flags[results[at]] = changed
            return Forward(tuple(results))
        return None

    def _added(self, op: ops.Add | ops.Sub, total: Value, term: Value) -> Value | None:
        added, flag, scaled = SparseSum(), self._flags[total], Scaled.of(op, term)
        new = added.into(total, scaled.x, scaled.scale)
        if scaled.factor and (is_dense := scaled.is_dense):
            flag = is_dense if flag is _NO else flag | is_dense
            added.leaves.append(scaled.factor)
        if new is None or SPARSITY * added.touched > op.size:
            return None
        if added.regroups and op.dtype.is_inexact and not self._numerics.reorders:
            return None
        if flag is not _NO:
            if not self._tests or added.replaced:
                return None
            captures = _captures([op, new], total, added.leaves)
            # The barrier keeps this sum from being found again, in this loop or an inner one.
            (opaque,) = ops.Barrier((term,)).results
            summed = op.with_operands([total if x is total else opaque for x in op.inputs])
            dense = summed, self._has_minus_zero(summed)
            new, flag = _branch(flag, (new, _NO), dense, captures=captures)
        self._sums.append(added)
        self.changed = True
        self._flags[new] = flag
        return new

    def _has_minus_zero(self, x: Value) -> Value:
        if not x.dtype.is_inexact or self._numerics is Numerics.FAST:
            return _NO
        if ops.is_plus_zero(x) or lacks_minus_zero(x):
            return _NO
        bits = DTYPES[f"i{x.dtype.real.bits}"]
        found = (ops.bitcast(part, bits).eq(bits.limits[0]) for part in ops.complex_parts(x))
        first, *rest = (ops.reduce(ops.Or, mask, range(x.rank)) for mask in found)
        return first | rest[0] if rest else first


def _in_place(loop: While, numerics: Numerics, fewest: int, tests: bool) -> Sequence[Value] | None:
    sums = (x for x in loop.body.all_nodes() if isinstance(x, ops.Add | ops.Sub))
    large = (x for x in sums if x.size >= fewest and x.dtype.bits >= 16)
    sizes = {x.size for x in large if any(may_be_sparse(Scaled.of(x, y).x) for y in x.inputs)}
    for index, init in enumerate(loop.inits):
        follower = _Follower(numerics, tests)
        if init.size in sizes and (results := follower.loop(loop, index)) and follower.changed:
            return results[:-1]
    return None


@rule(While, benefit=7)
def while_sparse_accumulation(loop: While, context: Context) -> Replacement:
    """Adding to a carry what is zero but for a few elements updates those elements in place."""
    return _in_place(loop, context.numerics, _FEWEST_NATIVE if context.native else HEAVY, False)


def accumulate_in_place(region: Region, numerics: Numerics) -> Region:
    """The same with run-time flags. Outer loops go first, so that a nest tests its carry once."""

    def visit(node: Node) -> Node | None:
        if isinstance(node, While) and (found := _in_place(node, numerics, _FEWEST_NATIVE, True)):
            assert isinstance(found[0], Result)
            loop = visit(found[0].op)  # for its other carries, and its inner loops
            assert isinstance(loop, Forward)
            return Forward(loop.values[: len(found)])
        if not isinstance(node, While | Case):
            return None
        inner = node.with_regions([accumulate_in_place(x, numerics) for x in node.regions])
        return Forward(inner.results)

    has_loops = any(isinstance(node, While | Case) for node in region.nodes)
    return Region(region.params, transform(region.results, visit)) if has_loops else region


@rule(While, benefit=7)
def while_unswitch_cotangent(loop: While, context: Context) -> Replacement:
    """Two selects that hand a tensor one way and zeros the other, as `grad` makes, are a branch."""
    for kept in loop.body.nodes if context.native else ():
        if not isinstance(kept, ops.Select) or kept.size < _FEWEST_NATIVE:
            continue
        mask, zeros, x = kept.inputs
        if not is_zero(zeros) or not isinstance(mask, ops.Broadcast) or mask.x.size > 1:
            continue
        other, info = ops.Select(mask, x, zeros), loop_info(loop)
        if other not in info.users:
            continue
        reached = [_reached(loop.body, y) for y in (kept, other)]
        join = next((y for y in loop.body.nodes if y in reached[0] and y in reached[1]), None)
        if not isinstance(join, ops.Add) or join.size != kept.size:
            continue
        while len(users := info.users[join]) == 1 and isinstance(users[0], ops.Add):
            join = users[0]
        inside = (reached[0] | reached[1]) - _reached(loop.body, join) | {join}
        nodes = [y for y in loop.body.nodes if y in inside]
        leaving = (y for y in nodes if info.returned[y] or not inside.issuperset(info.users[y]))
        results = [y for y in leaving if isinstance(y, Value)]
        arms = [substitute(results, {kept: a, other: b}) for a, b in ((x, zeros), (zeros, x))]
        read = dict.fromkeys(z for y in nodes for z in y.inputs if z not in inside)
        new = _branch(ops.reshape(mask.x, ()), *arms, captures=[*read])
        body = Region(loop.body.params, substitute(loop.body.results, dict(zip(results, new))))
        changed: While = loop.replace(body=body)
        return changed.results
    return None


def _reached(region: Region, source: Node) -> set[Node]:
    found = {source}
    for node in region.nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found
