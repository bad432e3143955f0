"""One call of a user's program, which may run several graphs, each on any implementation."""

from __future__ import annotations

import copy
import functools
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.compiler.executable import Executable, Settings, spare_bytes
from tensorweld.compiler.module import Module
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import Runner
from tensorweld.diagnose.faults.cases import Arrays, Case, timeout, until_stopped
from tensorweld.diagnose.faults.comparison import Oracle, Results, Tolerance
from tensorweld.diagnose.results import CSR_PARTS, named_results
from tensorweld.ir.hidden import Seeds
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats

Peer = Callable[[Module, Sequence[Any]], Sequence[Any]]
"""Another implementation: from a program and its arguments to its results."""


@dataclass(frozen=True)
class Invocation:
    module: Module
    arguments: Sequence[Any]
    choices: Mapping[str, Any] = field(default_factory=dict)
    """The options of `compile`."""
    target: str = "cpu"
    checked: bool = False
    tolerance: Tolerance = field(default_factory=Tolerance)
    peer: Peer | None = None
    callbacks: Sequence[Callable[..., Any]] = ()

    def results(self, run: Callable[[Case], Arrays], pads: bool = False) -> Results:
        """What the call returns if each graph that it needs is run by this function.

        With `pads`, dynamic dimensions are treated as the target does, and else they are exact.
        """

        def target(graph: Graph, options: Options, threads: int | None) -> Runner:
            graph = replace(graph, callbacks=self.callbacks or graph.callbacks)
            # Other compilers regroup arithmetic and keep extra precision as they please.
            allowed_numerics = Numerics.FAST if self.peer else options.numerics
            rest = options, self.target, threads, self.tolerance, allowed_numerics
            return Runner(lambda *arrays: tuple(run(Case(graph, arrays, *rest))), Stats())

        settings = Settings.checked(self.module.program, target, **self.choices)
        settings = replace(
            settings,
            options=replace(settings.options, checks_memory=self.checked),
            seeds=Seeds(entropy=0),
            spare_bytes=spare_bytes(self.target) if pads else 0,
        )
        program = self.module.program
        arguments = self.arguments if program.binds_by_type else copy.deepcopy(self.arguments)
        return self.named(Executable(program, settings)(*arguments))

    @cached_property
    def _interpreted(self) -> tuple[Results, float]:
        return _timed(lambda: self.results(lambda case: case.reference[0]))

    def oracle(self) -> tuple[Oracle, float]:
        """The oracle, and the timeout for other runs."""
        if peer := self.peer:
            expected, seconds = _timed(lambda: self.named(peer(self.module, self.arguments)))
        else:
            expected, seconds = self._interpreted

        def perturbed(number: int) -> Results:
            return self.results(lambda case: case.perturbed(number, timeout(self._interpreted[1])))

        def sample(numbers: range) -> Sequence[Results]:
            runs: list[Callable[[], Results]] = [lambda: self._interpreted[0]]
            runs += [functools.partial(perturbed, number) for number in numbers]
            return list(until_stopped(runs))

        is_fast = self.choices.get("numerics") == Numerics.FAST
        oracle = Oracle(expected, self.tolerance, sample, assumes_finite=is_fast)
        return oracle, timeout(seconds)

    def named(self, results: Sequence[Any]) -> Results:
        leaves: dict[str, Array] = {}
        for name, result in named_results(self.module, results):
            if hasattr(result, "tocsr"):
                leaves |= {f"{name}.{part}": getattr(result.tocsr(), part) for part in CSR_PARTS}
            elif result.dtype.kind == "U":
                sums = [zlib.crc32(text.encode(errors="replace")) for text in result.flat]
                leaves[f"{name}.crc32"] = np.array(sums, np.uint32).reshape(result.shape)
            else:
                leaves[name] = np.asarray(result)
        return leaves


def _timed(run: Callable[[], Results]) -> tuple[Results, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start
