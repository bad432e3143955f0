"""An inline cache for calls. One whose arrays have the types and layouts of an earlier call's skips
binding and guards, and has its sizes worked out already."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorweld.compiler.guards import Guard
from tensorweld.frontends.protocol import Binding, Convention
from tensorweld.frontends.terms import Term
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.arrays import DeviceArray

MOST_DIRECT_CALLS = 256


def kinds_of(arguments: Sequence[Any]) -> Hashable:
    return tuple(
        [
            (x.shape, x.dtype, x.flags.num)
            if type(x) is np.ndarray
            else type(x) is DeviceArray and (x.shape, x.dtype)
            for x in arguments
        ]
    )


def makers_among(guards: Sequence[Guard]) -> list[Term] | None:
    """What adds to a call's arrays on its way to the code. None if values also choose that code."""
    makers: list[Term] = []
    for guard in guards:
        if guard.term and guard.term.function == "extend":
            makers += guard.term.arguments
        elif not (guard.term and guard.term.reads_only_shapes):
            return None
    return makers


def is_bound_as_given(arguments: Sequence[Any], binding: Binding) -> bool:
    is_whole = binding.is_dense and len(binding.arrays) == len(arguments)
    return is_whole and all(map(operator.is_, binding.arrays, arguments))


def direct_call(
    run: Callable[..., tuple[Array, ...]],
    convention: Convention,
    makers: Sequence[Term],
    binding: Binding,
) -> Callable[..., tuple[Any, ...]]:
    """Serves the calls that are like the one that was bound."""
    operands, arrays = convention.operands, binding.arrays
    if not makers and not convention.cuts and operands is None and type(convention) is Convention:
        return run
    folded = [make.with_sizes(arrays) for make in makers]
    cuts = [(cut, cut.window(arrays)) for cut in convention.cuts]
    rest, empty = replace(convention, cuts=()), Binding(binding.signature, [])

    def call(*arguments: Array) -> tuple[Any, ...]:
        arrays = list(arguments)
        for make in folded:
            arrays.append(make(arrays) if callable(make) else make)
        results = list(run(*(arrays if operands is None else [arrays[at] for at in operands])))
        for cut, window in cuts:
            results[cut.result] = cut.take(results[cut.result], window)
        return rest.results(tuple(results), empty)

    return call
