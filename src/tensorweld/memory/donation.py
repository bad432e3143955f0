"""Buffer donation: which arguments may be overwritten, and which result aliases each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorweld.ir.module import Graph
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Loop, Program, Step


class Donation(NamedTuple):
    results: Sequence[int]
    """The results that may alias the argument, in order of preference."""
    is_required: bool = False


Donations = Mapping[int, Donation]
"""By the position of the parameter."""


def donations_of(graph: Graph, donated: Iterable[int]) -> dict[int, Donation]:
    """A destination aliases only the results that name it, a donated argument any of its type."""
    params, results = graph.main.param_types, graph.main.result_types
    donations: dict[int, Donation] = {}
    for result, param, is_required in graph.destinations:
        ours, theirs = params[param], results[result]
        earlier = donations.get(param, Donation(()))
        if ours.size and (ours.size, ours.dtype) == (theirs.size, theirs.dtype):
            wanted = (result,) if is_required else (*earlier.results, result)
            donations[param] = earlier if earlier.is_required else Donation(wanted, is_required)
    for param in donated:
        if not (earlier := donations.get(param, Donation(()))).is_required:
            alike = (n for n, type_ in enumerate(results) if type_ == params[param])
            donations[param] = Donation((*earlier.results, *alike))
    return donations


def updated_pairs(step: Step) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that the step makes by updating another, with that other."""
    if isinstance(step, Loop):
        return list(zip(step.writes, step.inits))
    return [(tensor, tensor.base) for tensor in step.writes if tensor.base]


def alias_roots(block: Block) -> dict[Tensor, Tensor]:
    """For each tensor in a chain of updates and loop carries, the first in that chain."""
    first: dict[Tensor, Tensor] = {}
    for tensor, source in (pair for step in block.steps for pair in updated_pairs(step)):
        first[tensor] = first.get(source, source)
    return first


def choose_aliases(program: Program, donations: Donations) -> dict[int, int]:
    """The parameter that each result aliases: required pairs first, then those that save a copy."""
    results, first = program.main.results, alias_roots(program.main)

    def rank(pair: tuple[int, int]) -> tuple[bool, bool, bool]:
        result, param = results[pair[0]], program.params[pair[1]]
        is_optional = not donations[pair[1]].is_required
        return is_optional, result is not param, first.get(result) is not param

    chosen: dict[int, int] = {}
    taken: set[int] = set()
    pairs = ((result, param) for param in donations for result in donations[param].results)
    for result, param in sorted(pairs, key=rank):
        if result not in chosen and param not in taken:
            chosen[result] = param
            taken.add(param)
    return chosen
