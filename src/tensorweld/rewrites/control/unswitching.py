"""Loop unswitching: a branch on a loop-invariant index moves around the loop."""

from __future__ import annotations

from tensorweld.analysis.loops import computed_from, loop_info
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import is_speculable, op_count
from tensorweld.rewrites.rule import Replacement, rule


@rule(While, parameter=10, default=False)
def loop_unswitch(loop: While, context: Context) -> Replacement:
    """Each side of an invariant branch gets a loop of its own, if that copies this few ops."""
    body = loop.body
    invariant = computed_from(body, (body.params[at] for at in loop_info(loop).invariant_inputs))
    for case in body.nodes:
        if not isinstance(case, Case) or case.index not in invariant:
            continue
        copied = (op_count(body.nodes) - op_count([case])) * (len(case.branches) - 1)
        if copied <= (context.parameter or 0) and all(
            map(is_speculable, topological([case.index]))
        ):
            (index,) = substitute([case.index], dict(zip(body.params, loop.inputs)))
            arms = tuple(_with_branch(loop, case, branch) for branch in case.branches)
            return Case(index, loop.inputs, arms).results
    return None


def _with_branch(loop: While, case: Case, branch: Region) -> Region:
    """The loop as a function of its operands, with one branch in place of the `case`."""
    taken: dict[Node, Value] = dict(zip(case.results, branch.inline(*case.captures)))
    body = Region(loop.body.params, substitute(loop.body.results, taken))
    params, count = parameters(body.param_types), len(loop.inits)
    return Region(params, While(params[:count], params[count:], loop.cond, body).results)
