"""Loop rotation: a condition for each lane is computed at the end of a trip, and carried."""

from __future__ import annotations

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Result
from tensorweld.ir.ops import While
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import Replacement, rule

_WORTH_A_CARRY = 4  # operations for each lane


@rule(While, benefit=0)
def while_rotate_mask(loop: While, context: Context) -> Replacement:
    """A mask that both the condition and the body compute, as `vmap` makes, is computed once."""
    (test,) = loop.cond.results
    if not context.native or not isinstance(test, Result) or not isinstance(test.op, ops.Reduce):
        return None
    editor = LoopEditor(loop)
    mask = editor.cond.operands[0].inputs[0]
    nodes = topological([mask])
    if mask not in loop_info(loop).users or work(*nodes) < _WORTH_A_CARRY * mask.size:
        return None
    if not all(map(is_pure, nodes)):
        return None
    carried = editor.capture(*editor.hoist([mask]))
    editor.replace({mask: carried})
    (editor.nexts[carried],) = substitute([mask], editor.nexts)
    return editor.results()
