"""Block updates and scatters as one thing: an update of a few elements, which can be in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.ops.reductions import neutral_element, overwriting
from tensorweld.rewrites.builders import reshape_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY
from tensorweld.rewrites.indexing.access import is_empty, overwrites
from tensorweld.rewrites.rule import fed_by, rule

SPARSITY = 4
"""Updates are sparse if the tensor has this many times as many elements."""
_LONGEST_CHAIN = 32
_FEWEST_NATIVE = 128  # elements; a smaller tensor is selected as quickly as it is updated


class Update(NamedTuple):
    result: Value
    base: Value
    values: Value
    scatter: ops.Scatter | None

    @staticmethod
    def of(result: Value) -> Update | None:
        if isinstance(result, ops.DynamicUpdateSlice):
            return Update(result, result.x, result.update, None) if result.update.size else None
        op = result.op if isinstance(result, Result) else None
        if isinstance(op, ops.Scatter) and len(op.xs) == 1 and not is_empty(op):
            return Update(result, op.xs[0], op.updates[0], op)
        return None

    @property
    def overwrites(self) -> bool:
        return self.scatter is None or overwrites(self.scatter)

    @property
    def positions(self) -> Sequence[Value]:
        return [self.scatter.indices] if self.scatter else self.result.inputs[2:]

    def read(self, x: Value) -> Value:
        """The elements of x at this update's places."""
        if isinstance(x, ops.Broadcast) and x.x.size == 1:
            return ops.broadcast(reshape_of(x.x, ()), self.values.shape)
        x = reshape_of(x, self.base.shape)
        if op := self.scatter:
            return ops.Gather(x, op.indices, op.dims, op.sizes)
        return ops.DynamicSlice(x, tuple(self.positions), self.values.shape)

    def write(self, x: Value, values: Value, monoid: type[ops.Binary] | None = None) -> Value:
        """x with these values stored at this update's places, or combined into them."""
        base = reshape_of(x, self.base.shape)
        if op := self.scatter:
            body = ops.combiner(monoid, x.dtype) if monoid else overwriting(x.dtype)
            new = op.replace(xs=(base,), updates=(values,), body=body).results[0]
        else:
            block = monoid(self.read(x), values) if monoid else values
            new = ops.DynamicUpdateSlice(base, block, tuple(self.positions))
        return reshape_of(new, x.shape)

    @property
    def summand(self) -> Value | None:
        """What it adds to the elements at its places, if that is all it does."""
        if self.scatter:
            return self.values if self.scatter.monoid is ops.Add else None
        inner = beneath_reshapes(self.values)
        terms = inner.inputs if isinstance(inner, ops.Add) else ()
        for old, term in zip(terms, terms[::-1]):
            if beneath_reshapes(old) is self.read(self.base):
                return reshape_of(term, self.values.shape)
        return None


def beneath_reshapes(x: Value) -> Value:
    while isinstance(x, ops.Reshape):
        x = x.x
    return x


def one_hot_axis(x: Value) -> tuple[int, Value] | None:
    """For a select by `iota == i`: the iota's axis, and i with x's rank."""
    if not isinstance(x, ops.Select):
        return None
    test = _spread(x.condition)
    if not isinstance(test.x, ops.Compare) or test.x.direction != "EQ":
        return None
    for counting, at in map(_spread, test.x.inputs), map(_spread, test.x.inputs[::-1]):
        if not isinstance(iota := counting.x, ops.Iota) or not iota.dtype.is_integer:
            continue
        axis, extent = test.dims[counting.dims[iota.axis]], iota.shape[iota.axis]
        varying = {test.dims[to]: n for to, n in zip(at.dims, at.x.shape) if n > 1}
        is_ordered = axis not in varying and [*varying] == sorted(varying)
        if is_ordered and SPARSITY <= extent <= iota.dtype.limits[1]:
            return axis, reshape_of(at.x, (varying.get(n, 1) for n in range(x.rank)))
    return None


def _spread(x: Value) -> ops.Broadcast:
    """As one broadcast, of something that is none."""
    shape, dims = x.shape, tuple(range(x.rank))
    while isinstance(x, ops.Broadcast):
        dims = tuple(dims[axis] for axis in x.dims)
        x = x.x
    return ops.Broadcast(x, shape, dims)


def one_hot_update(x: Value) -> Value | None:
    """A select by `iota == i`, as an update of the one slice where that may hold, for each i."""
    if isinstance(x, ops.Convert) and x.x.dtype.is_bool:
        x = ops.Select(x.x, ops.splat(1, x.type), ops.splat(0, x.type))
    if not isinstance(x, ops.Select) or not (found := one_hot_axis(x)):
        return None
    axis, at = found
    if at.size == 1:
        index, zero = reshape_of(at, ()), ops.scalar(0, at.dtype)
        starts = tuple(index if n == axis else zero for n in range(x.rank))
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        block = ops.Select(*(ops.DynamicSlice(y, starts, shape) for y in x.inputs))
        return ops.DynamicUpdateSlice(x.if_false, block, starts)
    batch = tuple(n for n, extent in enumerate(at.shape) if extent > 1)
    whole = ops.other_axes(x.rank, (axis,), batch)
    window, count = tuple(n - (n > axis) for n in whole), len(batch)
    dims = ops.IndexingDims(window, (axis,), (axis,), count, batch, tuple(range(count)))
    indices = reshape_of(at, (at.shape[n] for n in batch))
    sizes = tuple(extent if n in whole else 1 for n, extent in enumerate(x.shape))
    chosen = ops.Gather(x.if_true, indices, dims, sizes)
    return ops.Scatter(overwriting(x.dtype), (x.if_false,), indices, (chosen,), dims, True).results[
        0
    ]


def history(x: Value) -> Iterator[tuple[Value, list[Update]]]:
    """x and each earlier state of it, with the updates since then in their order."""
    since: list[Update] = []
    while len(since) < _LONGEST_CHAIN:
        yield (x := beneath_reshapes(x)), since
        if not (update := Update.of(x)):
            return
        x, since = update.base, [update, *since]


def _under_mask(state: Value, updates: Sequence[Update], mask: Value, sense: bool) -> Value | None:
    """The state after these updates, each made only where the mask equals `sense`."""
    for update in updates:
        monoid = update.scatter.monoid if update.scatter else None
        if not update.overwrites and (not monoid or (state.dtype.is_complex and monoid is ops.Mul)):
            return None  # a complex product with 1 spreads a NaN or an infinity to both parts
        if monoid:
            idle = ops.broadcast(neutral_element(monoid, state.dtype), update.values.shape)
        else:
            idle = update.read(state)
        arms = (update.values, idle) if sense else (idle, update.values)
        state = update.write(state, ops.Select(update.read(mask), *arms), monoid)
    return state


def _undone(
    new: Value, old: Value, updates: Sequence[Update], op: ops.Select, sense: bool
) -> Value:
    """The updates stand for their other readers, and are then rolled back where not selected."""
    state = new
    for update in updates:
        arms = update.read(state), update.read(old)
        chosen = ops.Select(update.read(op.condition), *(arms if sense else arms[::-1]))
        state = update.write(state, chosen)
    return state


def selected_updates(op: ops.Select, context: Context | None = None) -> Value | None:
    """A choice between two updated versions of a tensor, as updates of that tensor.

    Without a context, the updates are taken to have no other readers.
    """
    earlier = dict(history(op.if_false))
    common = next(((x, since) for x, since in history(op.if_true) if x in earlier), None)
    if common is None:
        return None
    (base, taken), others = common, earlier[common[0]]
    every, base = [*taken, *others], reshape_of(base, op.shape)
    if not every or (context and SPARSITY * sum(x.values.size for x in every) > op.size):
        return None
    is_private = not context or all(context.used_once(update.result) for update in every)
    if is_private or (taken and others):
        state = _under_mask(base, taken, op.condition, True)
        if state and (state := _under_mask(state, others, op.condition, False)):
            return state
    if taken and others:
        return None
    return _undone(op.if_true if taken else op.if_false, base, every, op, bool(taken))


@rule(ops.Select, benefit=6)
def select_of_updates(op: ops.Select, context: Context) -> Value | None:
    """A select between updated versions of a tensor selects only what was updated."""
    is_large = op.size >= (_FEWEST_NATIVE if context.native else HEAVY)
    return selected_updates(op, context) if is_large else None


@rule(ops.Reduce, benefit=6)
@fed_by(ops.Select)
def reduce_of_one_hot(op: ops.Reduce, context: Context) -> Sequence[Value] | None:
    """A sum of `where(iota == i, x, 0)` along the iota reads one slice of x."""
    x = op.xs[0]
    if not context.native or op.monoid is not ops.Add or x.size < HEAVY:
        return None
    if not (found := one_hot_axis(x)) or found[0] not in op.axes or found[1].size > 1:
        return None
    written = one_hot_update(x)
    assert isinstance(written, ops.DynamicUpdateSlice)
    if not ops.is_plus_zero(written.x) or not ops.is_plus_zero(op.inits[0]):
        return None
    sliced: ops.Reduce = op.replace(xs=(written.update,))
    return sliced.results
