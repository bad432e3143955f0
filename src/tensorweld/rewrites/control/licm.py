"""Loop-invariant code motion (LICM), and sinking what is free to rematerialize.

The temporaries that a loop captures stay alive throughout it. Hoisting stops where they would
total more than `_LIVE_FACTOR` times the loop's largest operand plus `_LIVE_FLOOR` bytes.
"""

from __future__ import annotations

from tensorweld.analysis.loops import computed_from, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import Region
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor, editor_of, parameter_readers
from tensorweld.rewrites.costs import ConstantLike, is_cheap, is_speculable
from tensorweld.rewrites.rule import Replacement, rule

_LIVE_FACTOR = 4
_LIVE_FLOOR = 1 << 20
_TINY_BYTES = 256
_SMALL_CONSTANT = 4096  # elements

_LICM_PATTERNS = tuple(
    f"{op}_licm"
    for op in (
        "broadcastindim", "concatenate", "convolution", "dot_general", "dus", "dynamic_slice",
        "elementwise", "extend", "gather", "iota", "pad", "reduce", "reduce_window", "reshape",
        "reverse", "rotate", "scatter", "slice", "transpose", "wrap",
    )
)  # fmt: skip


@rule(While, Case, benefit=9)
def sink_literals_and_broadcasts(op: While | Case, context: Context) -> Replacement:
    """A captured splat, iota, small constant or broadcast is rematerialized where it is read."""
    params = op.regions[0].params[len(op.regions[0].params) - len(op.captures) :]
    readers = parameter_readers(op)
    sunk = {p: x for p, x in zip(params, op.captures) if _sinks(x, readers[p.index], context)}
    if not sunk:
        return None
    editor = editor_of(op)
    editor.replace({p: x.with_operands(map(editor.capture, x.inputs)) for p, x in sunk.items()})
    return editor.results()


def _sinks(value: Value, readers: int, context: Context) -> bool:
    if isinstance(value, ops.Iota | ops.Broadcast):
        # In text, a second copy would be one more op.
        return context.native or (context.used_once(value) and readers == 1)
    small = isinstance(value, ops.Constant) and value.size <= _SMALL_CONSTANT
    return small or isinstance(value, ops.Splat)


@rule(While, benefit=2, aliases=_LICM_PATTERNS)
def hoist_invariants(loop: While, context: Context) -> Replacement:
    """Loop-invariant ops are hoisted, unless rematerializing is cheaper than loading."""
    info = loop_info(loop)
    in_cond = computed_from(loop.cond, (loop.cond.params[index] for index in info.invariant_inputs))
    if not any(node.operands for node in info.invariant | in_cond):
        return None
    editor = LoopEditor(loop)
    inside = Region(loop.body.params, editor.roots)
    invariant = computed_from(inside, (loop.body.params[index] for index in info.invariant_inputs))
    stored = _stored_bytes(inside, invariant, runs=bool(info.trip_count))
    held = sum(x.type.nbytes for x in loop.captures if not isinstance(x, Parameter | ConstantLike))
    largest = max(x.type.nbytes for x in loop.inputs)
    room = _LIVE_FLOOR + _LIVE_FACTOR * largest - held
    read: set[Node] = set(inside.results)
    hoisted = []
    for node in reversed(inside.nodes):
        if node not in read:
            continue
        if isinstance(node, Value) and node in stored and _can_hoist(node, context):
            size = node.type.nbytes
            if size <= _TINY_BYTES or size <= min(stored[node], room):
                hoisted.append(node)
                room -= size
                continue
        read.update(node.operands)
    if not hoisted:
        return None
    editor.replace(dict(zip(hoisted, map(editor.capture, editor.hoist(hoisted)))))
    return editor.results()


@rule(While, benefit=2, aliases=["sink_dus"])
def while_sink_last_value(loop: While, context: Context) -> Replacement:
    """A carry that the loop never reads, and that follows from the others, is sunk below it."""
    info, params, nexts = loop_info(loop), loop.body.params, loop.body.results
    read = {i for i, param in enumerate(params) if param in info.users or i in info.read_by_cond}
    # Without a trip count the result needs a select, which in text is one more op.
    if read.issuperset(range(len(nexts))) or not (info.trip_count or context.native):
        return None
    sources = {nexts[index]: params[index] for index in read if index < len(nexts)}
    ready = computed_from(loop.body, [*sources, *(params[i] for i in info.invariant_inputs)])
    staying = set(topological(sources))
    sunk = [i for i, x in enumerate(nexts) if i not in read and x in ready and x not in staying]
    made = topological((nexts[index] for index in sunk), sources)
    if not sunk or not (info.trip_count or all(map(is_speculable, made))):
        return None
    editor = LoopEditor(loop)
    for index in sunk:
        del editor.nexts[params[index]]
    finals = editor.close()
    known: dict[Node, Value] = {params[i]: finals[params[i]] for i in info.invariant_inputs}
    known |= {following: finals[param] for following, param in sources.items()}
    values = substitute([nexts[index] for index in sunk], known)
    for index, value in zip(sunk, values):
        finals[params[index]] = value if info.trip_count else editor.if_entered(value, index)
    return [finals[param] for param in editor.carries]


def _can_hoist(node: Value, context: Context) -> bool:
    # A reduction stops early only where it sees the prefix itself.
    free = ops.View | ops.Prefix if context.native else ops.Broadcast
    return not isinstance(node, Parameter | ConstantLike | free)


def _stored_bytes(region: Region, invariant: set[Node], runs: bool) -> dict[Node, int]:
    """For each hoistable node: the bytes to load if only its cheap ops stayed in the loop."""
    stored: dict[Node, int] = {}
    for node in region.nodes:
        ready = node in invariant and all(operand in stored for operand in node.operands)
        if ready and (runs or is_speculable(node)):
            size = sum(type_.nbytes for type_ in node.types)
            if is_cheap(node) and not isinstance(node, ops.Constant | ops.Weight):
                size = min(size, sum(stored[operand] for operand in set(node.operands)))
            stored[node] = size
    return stored
