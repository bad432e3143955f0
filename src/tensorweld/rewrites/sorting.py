"""Sorting: rules for the sorts that legalization makes."""

from __future__ import annotations

from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops import Reverse, Slice, SortKeys
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import fed_by, rule


@rule(Slice)
@fed_by(SortKeys)
def partial_sort(op: Slice, context: Context) -> Value | None:
    """Where only one end of each sorted row is read, only that end is put in order."""
    if not isinstance(op.x, Result) or not isinstance(sort := op.x.op, SortKeys):
        return None
    readers: list[Node] = [op]
    for result in filter(context.use_count, sort.results):
        readers += context.users(result) or [result]
    slices = [reader for reader in readers if isinstance(reader, Slice)]
    if len(slices) < len(readers):
        return None
    length, limit = op.x.shape[-1], max(reader.limits[-1] for reader in slices)
    from_end = length - min(reader.starts[-1] for reader in slices)
    if sort.keep == length and from_end < limit:
        greatest_first = SortKeys(tuple(~key for key in sort.keys), from_end).results[op.x.index]
        return Slice(~Reverse(greatest_first, (op.rank - 1,)), op.starts, op.limits, op.strides)
    if limit < sort.keep:
        return Slice(SortKeys(sort.keys, limit, sort.spans).results[op.x.index], *op.fields[1:])
    return None
