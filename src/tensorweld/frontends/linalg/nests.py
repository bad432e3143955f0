"""Lowers a loop nest that computes each element of its results from the element's old value.

Nothing depends on the iterator types that a program declares: a loop is a reduction if several of
its trips write the same element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld.frontends.linalg import argmax, reductions
from tensorweld.frontends.linalg.regions import close, counted_loop
from tensorweld.frontends.linalg.sizes import Sizes
from tensorweld.frontends.linalg.vectorization import IterationSpace, NotVectorizable, element
from tensorweld.frontends.linalg.walks import dependents, replace_in
from tensorweld.ir import accumulation, ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import F32, F64, I64, scalar_type


class Output(NamedTuple):
    tensor: Value
    positions: tuple[Value, ...]
    old: Value
    """Stands for what the element holds before each trip."""
    new: Value


@dataclass(frozen=True)
class LoopNest:
    loops: Mapping[Value, int]
    """Each counter and its extent, outermost first."""
    outputs: Sequence[Output]

    def substitute(self, replacements: Mapping[Value, Value]) -> LoopNest:
        """Counters that are replaced stop being loops."""
        outputs = []
        for output in self.outputs:
            new, *positions = replace_in([output.new, *output.positions], replacements)
            outputs.append(output._replace(new=new, positions=tuple(positions)))
        return LoopNest({c: n for c, n in self.loops.items() if c not in replacements}, outputs)

    def dependents(self, sources: Sequence[Value]) -> tuple[set[Node], list[Value]]:
        return dependents(sources, [x for out in self.outputs for x in (out.new, *out.positions)])


def lower(nest: LoopNest, sizes: Sizes, keeps_order: bool) -> list[Value]:
    if not all(nest.loops.values()):
        return [output.tensor for output in nest.outputs]
    results: dict[int, Value] = {}
    for group in sorted(_groups(nest), key=len, reverse=True):
        if not results.keys() >= set(group):
            part = replace(nest, outputs=[nest.outputs[at] for at in group])
            results = dict(zip(group, _lower_group(part, sizes, keeps_order))) | results
    return [results[at] for at in range(len(nest.outputs))]


def _groups(nest: LoopNest) -> list[list[int]]:
    """Each output, with all those whose running values it needs."""
    users = [nest.dependents([output.old])[0] for output in nest.outputs]
    groups = [[at] for at in range(len(users))]
    for group in groups:
        for member in group:
            new = nest.outputs[member].new
            group += [at for at, found in enumerate(users) if new in found and at not in group]
    return [sorted(group) for group in groups]


def _lower_group(nest: LoopNest, sizes: Sizes, keeps_order: bool) -> Sequence[Value]:
    space = IterationSpace(nest.loops)
    try:
        if all(space.is_injective(output.positions, space.axes) for output in nest.outputs):
            return _vectorize(nest)
        first = nest.outputs[0]
        varying, _ = nest.dependents([first.old])
        found = len(nest.outputs) == 1 and reductions.recognize(first.old, first.new, varying)
        if found and not (keeps_order and found.rounds):
            return [reductions.reduce(space, first.tensor, first.positions, found)]
        if selected := _lower_argmax(nest, space):
            return selected
        parallel = [{p for p in output.positions if p in nest.loops} for output in nest.outputs]
        sequential = [c for c in nest.loops if any(c not in x for x in parallel)]
        terms = math.prod(nest.loops[counter] for counter in sequential)
        finals = _sequential(nest if keeps_order else _widened(nest, terms), sequential, sizes)
        return [ops.convert(x, output.tensor.dtype) for x, output in zip(finals, nest.outputs)]
    except NotVectorizable:
        return _sequential(nest, list(nest.loops), sizes)


def _widened(nest: LoopNest, terms: int) -> LoopNest:
    """The body need not be associative, so only wider accumulators can prevent a stall."""
    tensors, places, olds, news = zip(*nest.outputs)
    least = F64 if terms > accumulation.DRIFTING_CHAIN else F32
    dtypes = [accumulation.at_least(old.dtype, least) for old in olds]
    if terms <= accumulation.SHORT_CHAIN or dtypes == [old.dtype for old in olds]:
        return nest
    captures, (body,) = close(olds, dependents(olds, news)[1], news)
    if not accumulation.rounds(body):
        return nest
    body = accumulation.widened_body(body, least)
    wide = parameters(map(scalar_type, dtypes))
    given = (ops.convert(x, param.dtype) for x, param in zip(captures, body.params[len(olds) :]))
    outputs = map(
        Output, map(ops.convert, tensors, dtypes), places, wide, body.inline(*wide, *given)
    )
    return replace(nest, outputs=list(outputs))


def _lower_argmax(nest: LoopNest, space: IterationSpace) -> list[Value] | None:
    """The results, if the nest picks a best point along one loop."""
    tensors, places, olds, news = zip(*nest.outputs)
    reduced = [counter for counter in nest.loops if counter not in places[0]]
    if len(reduced) != 1 or len(set(places)) > 1 or not set(places[0]) <= nest.loops.keys():
        return None
    if not (how := argmax.recognize(olds, news, nest.dependents(olds)[0])):
        return None
    starts = [space.read(tensor, places[0]) for tensor in tensors]
    finals = argmax.select(nest.loops, reduced[0], starts, news, how)
    return [space.write(tensor, places[0], final) for tensor, final in zip(tensors, finals)]


def _vectorize(nest: LoopNest) -> list[Value]:
    space = IterationSpace(nest.loops)
    for output in nest.outputs:
        space.bind(output.old, space.read(output.tensor, output.positions))
    results = []
    for tensor, positions, _, new in nest.outputs:
        covers = math.prod(space.extents) == tensor.size
        base = ops.Undefined(tensor.type) if covers else tensor
        results.append(space.write(base, positions, space.vectorize(new)))
    return results


def _sequential(nest: LoopNest, sequential: Sequence[Value], sizes: Sizes) -> Sequence[Value]:
    """Sequential loops for these counters. The other loops are vectorized inside them."""
    if not sequential:
        if nest.loops:
            return _vectorize(nest)
        olds = {x.old: element(x.tensor, x.positions) for x in nest.outputs}
        return _vectorize(nest.substitute(olds))
    counter, *inner = sequential

    def trip(number: Value, tensors: Sequence[Value]) -> Sequence[Value]:
        outputs = [x._replace(tensor=tensor) for x, tensor in zip(nest.outputs, tensors)]
        return _sequential(
            LoopNest(nest.loops, outputs).substitute({counter: number}), inner, sizes
        )

    _, outer = nest.dependents([*nest.loops, *(output.old for output in nest.outputs)])
    bounds = list(map(functools.partial(ops.scalar, dtype=I64), (0, nest.loops[counter], 1)))
    return counted_loop(sizes, bounds, [output.tensor for output in nest.outputs], outer, trip)
