"""Carried tensors: carry only the part that changes, in the layout that the body works in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.analysis.dependence import Access, Accesses, accesses, covers
from tensorweld.analysis.dynamic_windows import Span, start_values
from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import While
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, Shape
from tensorweld.ir.walk import rebuild, substitute
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.branches import SPECULATED_WORK, speculated
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.control.sparse_sums import may_be_sparse
from tensorweld.rewrites.costs import HEAVY, ConstantLike
from tensorweld.rewrites.indexing.updates import one_hot_update, selected_updates
from tensorweld.rewrites.rule import Replacement, rule


def _span(loop: While, found: Sequence[Access], axis: int, extent: int) -> Span:
    """What all accesses stay within along one axis. The start may be an invariant of the body."""
    fixed = [(s.start, a.sizes[axis]) for a in found if (s := a.starts[axis]) and not s.step]
    if len(fixed) == len(found):
        first = min(start for start, _ in fixed)
        return Span(first, max(map(sum, fixed)) - first, extent)
    places = {(_starts(access.node)[axis], access.sizes[axis]) for access in found}
    start, size = places.pop()
    is_fixed = not places and start in loop_info(loop).invariant
    return Span(start, size, extent) if is_fixed else Span(0, extent, extent)


def _starts(node: Value) -> Sequence[int | Value]:
    assert isinstance(node, ops.Slice | ops.DynamicSlice | ops.DynamicUpdateSlice)
    return node.starts


def _in_box(access: Access, box: Sequence[Span], x: Value, *others: Value) -> Value:
    """The access, made to a tensor x that holds just the box. `others` are its other operands."""
    node = access.node
    if isinstance(node, ops.Slice):
        firsts = [span.start if isinstance(span.start, int) else 0 for span in box]
        starts, limits = (tuple(map(int.__sub__, at, firsts)) for at in (node.starts, node.limits))
        return ops.Slice(x, starts, limits, node.strides)
    update, given = others[: -x.rank], others[-x.rank :]
    if access.sizes == x.shape:
        return (*update, x)[0]
    moved = []
    for start, known, span in zip(given, access.starts, box):
        offset = known.start - span.start if known and isinstance(span.start, int) else 0
        moved.append(start if span.is_whole else ops.scalar(offset, start.dtype))
    made: Value = node.with_operands([x, *update, *moved])
    return made


def _narrowed(loop: While, is_profitable: Callable[[Accesses, Shape], bool]) -> Replacement:
    """The loop with each carry that `is_profitable` cut down to the box in which it is accessed."""
    editor = LoopEditor(loop)
    boxed: dict[Node, tuple[Access, list[Span]]] = {}
    parts: dict[Value, tuple[Value, tuple[Value, ...]]] = {}
    for index, (whole, init) in enumerate(zip(editor.carries, loop.inits)):
        if not init.size or not (found := accesses(loop, index)):
            continue
        every = [*found.writes, *found.reads]
        box = [_span(loop, every, axis, extent) for axis, extent in enumerate(init.shape)]
        shape = tuple(span.size for span in box)
        starts = start_values(box, I64)
        if starts and shape != init.shape and is_profitable(found, shape):
            starts = editor.hoist(starts)
            parts[whole] = editor.capture(ops.DynamicSlice(init, starts, shape)), starts
            boxed |= {access.node: (access, box) for access in every}
    if not parts:
        return None
    new: dict[Node, Any] = {whole: part for whole, (part, _) in parts.items()}
    for node in loop.body.nodes:
        operands = [new[operand] for operand in node.operands]
        if node not in new:
            with located(node.location):
                new[node] = (
                    _in_box(*boxed[node], *operands) if node in boxed else rebuild(node, operands)
                )
    editor.nexts = {new.get(param, param): new[value] for param, value in editor.nexts.items()}
    finals = editor.close()
    for whole, (part, starts) in parts.items():
        finals[whole] = ops.DynamicUpdateSlice(finals[whole], finals[part], starts)
    return [finals[param] for param in editor.carries]


@rule(
    While,
    benefit=2,
    aliases=["while_dus_ds_simplify", "while_dus_dus_simplify", "while_idempotent_dus"],
)
def while_dus(loop: While, context: Context) -> Replacement:
    """A loop that only ever replaces one block of a tensor carries that block."""
    invariant = loop_info(loop).invariant

    def is_profitable(found: Accesses, shape: Shape) -> bool:
        # The block is cut out before the loop, which in text must save an op inside.
        saves = any(read.sizes == shape for read in found.reads)
        saves = saves or found.writes[-1].node.inputs[1] in invariant or context.native
        return saves and all(write.sizes == shape for write in found.writes)

    return _narrowed(loop, is_profitable)


@rule(
    While,
    default=False,
    aliases=["while_repeated_induction_reduction", "while_updatewithoutcorners"],
)
def while_induction_reduction(loop: While) -> Replacement:
    """A loop that reads and writes a tensor only inside a box carries that box."""
    return _narrowed(loop, lambda found, shape: True)


@rule(
    While,
    benefit=2,
    aliases=["while_concat", "while_extend", "while_pad_induction_reduction", "while_wrap"],
)
def hoist_slice(loop: While) -> Replacement:
    """Where each iteration adds a halo and the next slices it off, the interior is carried too."""
    info = loop_info(loop)
    interiors = {
        cut: (index, interior)
        for index, (param, whole) in enumerate(zip(loop.body.params, loop.body.results))
        if len(users := info.users.get(param, [])) == 1
        and isinstance(cut := users[0], ops.Slice)
        and (interior := _interior(whole, cut))
    }
    if not interiors:
        return None
    editor = LoopEditor(loop)
    carries = {}
    for cut, (index, interior) in interiors.items():
        carries[cut] = editor.capture(cut.replace(x=loop.inits[index]))
        editor.nexts[carries[cut]] = interior
    editor.replace(carries)
    return editor.results()


def _interior(whole: Value, cut: ops.Slice) -> Value | None:
    """The operand of a pad or a concatenation that this slice would take from it."""
    parts: list[tuple[Shape, Value]] = []
    if isinstance(whole, ops.Pad) and not any(whole.interior):
        parts = [(whole.low, whole.x)]
    elif isinstance(whole, ops.Concat):
        ends = itertools.accumulate((part.shape[whole.axis] for part in whole.parts), initial=0)
        corners = (tuple(at * (axis == whole.axis) for axis in range(whole.rank)) for at in ends)
        parts = list(zip(corners, whole.parts))
    if set(cut.strides) != {1} or cut.shape == whole.shape:
        return None
    return next((x for corner, x in parts if (corner, x.shape) == (cut.starts, cut.shape)), None)


@rule(While, benefit=2, aliases=["transpose_while"])
def while_transpose(loop: While) -> Replacement:
    """A carry that the body transposes or reshapes, and restores at its end, keeps that layout."""
    info = loop_info(loop)
    relaid: dict[int, tuple[ops.View, ops.View]] = {}
    for index, (param, back) in enumerate(zip(loop.body.params, loop.body.results)):
        match info.users.get(param), back:
            case [ops.Transpose() as forth], ops.Transpose():
                undoes = [forth.perm[axis] for axis in back.perm] == list(range(param.rank))
            case [ops.Reshape() as forth], ops.Reshape():
                undoes = forth.shape == back.x.shape
            case _:
                continue
        escapes = index in info.read_by_cond or info.returned[param]
        if undoes and forth is not back and not escapes:
            relaid[index] = forth, back
    if not relaid:
        return None
    editor = LoopEditor(loop)
    carries = {}
    for index, (first, last) in relaid.items():
        carries[first] = editor.capture(first.replace(x=loop.inits[index]))
        editor.nexts[carries[first]] = last.x
        del editor.nexts[editor.carries[index]]
    editor.replace(carries)
    finals = editor.close()
    for index, (first, last) in relaid.items():
        finals[editor.carries[index]] = last.replace(x=finals[carries[first]])
    return [finals[param] for param in editor.carries]


@rule(While, benefit=4)
def while_guarded_update(loop: While) -> Replacement:
    """A conditional update becomes an unconditional one, of a select of the new and old block."""
    guarded: dict[Node, Value] = {}
    for index, result in enumerate(loop.body.results):
        if isinstance(result, ops.Add) and any(map(may_be_sparse, result.inputs)):
            terms = ((x, _unconditional_update(x, loop.body.params[index])) for x in result.inputs)
            guarded |= {x: written for x, written in terms if written}
        choice = result
        if isinstance(result, Result) and isinstance(case := result.op, ops.Case):
            in_place = result.size if len(case.types) == 1 else -math.inf
            choice = (speculated(case, SPECULATED_WORK + in_place) or [result])[0]
        if written := _unconditional_update(choice, loop.body.params[index]):
            guarded[result] = written
    if not guarded:
        return None
    body = Region(loop.body.params, substitute(loop.body.results, guarded))
    changed: While = loop.replace(body=body)
    return changed.results


def _unconditional_update(choice: Value, x: Value) -> Value | None:
    is_masked = x.size >= HEAVY and isinstance(choice, ops.Select) and choice.if_false is x
    if is_masked and (written := one_hot_update(choice)):
        return written
    if not isinstance(choice, ops.Select) or not isinstance(choice.condition, ops.Broadcast):
        return None
    arms = choice.if_true, choice.if_false
    is_block = any(isinstance(arm, ops.DynamicUpdateSlice) and arm.x is x for arm in arms)
    is_guarded = choice.condition.x.size == 1 and x in arms and is_block
    return selected_updates(choice) if is_guarded else None


@rule(While, benefit=0)
def while_overwritten_init(loop: While, context: Context) -> Replacement:
    """A carry that the loop overwrites everywhere, and never reads, needs no initial contents."""
    trip_count, inits = loop_info(loop).trip_count or 0, list(loop.inits)
    for index, init in enumerate(inits):
        if isinstance(init, ops.Undefined if context.native else ConstantLike | Parameter):
            continue
        found = accesses(loop, index)
        writes = found.writes if found and not found.reads else []
        if any(covers(write, init.shape, trip_count) for write in writes):
            inits[index] = ops.Undefined(init.type) if context.native else ops.splat(0, init.type)
    changed = loop.replace(inits=tuple(inits))
    return None if changed is loop else changed.results
