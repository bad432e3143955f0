"""Random whole programs, with inputs and the results to expect.

    @given(programs(max_extent=70))
    @settings(derandomize=True, deadline=None, max_examples=100)
    def test_it(program):
        program.check(run(program.graph, *program.inputs))

`generate(seed, steps)` makes the same program again, and a failing one prints as that call.
Hypothesis shrinks the number of steps. `support.leeway` says why `check` is sound.
"""

import random
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from support import leeway
from support.program_steps import STEPS, Scope
from support.rewriting import random_array
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Parameter
from tensorweld.ir.printer import format_graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U32, U64
from tensorweld.ir.walk import substitute, topological

DTYPES = (F32, F32, F32, F32, F64, F64, I32, I32, I32, I64, BOOL, I8, I16, U8, U32, U64, F16, BF16)
ALL_KINDS = tuple(STEPS)
KINDS = tuple(kind for kind in STEPS if kind not in ("in_order", "prefix"))
"""Those whose results every compiler of StableHLO must give."""
_ATTEMPTS = 8


@dataclass(frozen=True, repr=False)
class RandomProgram:
    graph: Graph
    inputs: tuple[np.ndarray, ...]
    expected: tuple[leeway.Expected, ...]
    recipe: str

    def __repr__(self):
        return f"{self.recipe}\n{format_graph(self.graph)}"

    def check(self, results):
        """Assert that a compiler with default or strict numerics may give these results."""
        assert len(results) == len(self.expected)
        for index, (actual, expected) in enumerate(zip(results, self.expected)):
            try:
                expected.check(actual)
            except AssertionError as error:
                error.add_note(f"in result {index} of {self!r}")
                raise


def programs(max_steps=10, **options):
    """A strategy for `RandomProgram`s. The options are those of `generate`."""
    seeds, steps = st.integers(0, 2**32), st.integers(1, max_steps)
    return st.builds(lambda seed, count: generate(seed, count, **options), seeds, steps)


def generate(seed, steps=10, *, max_extent=6, long_extent=0, dtypes=DTYPES, kinds=KINDS):
    """A program of about `steps` operations of these kinds, each with the nodes that feed it.

    With `long_extent`, some axes have hundreds or thousands of elements, up to that many.
    """
    scope = Scope(random.Random(seed), max_extent, dtypes, kinds, long_extent=long_extent)
    data = np.random.default_rng(seed)
    special = seed % 3 > 0
    known, used = {}, set()
    for _ in range(steps):
        for _ in range(_ATTEMPTS):
            values = scope.step()
            nodes = topological(values, known)
            for node in nodes:
                if isinstance(node, Parameter):
                    known[node] = leeway.Expected(random_array(node.type, data, special))
            try:
                leeway.run(nodes, known)
            except leeway.AmbiguousError:
                continue
            scope.pool += values
            used.update(operand for node in topological(values) for operand in node.operands)
            break
    results = [v for v in dict.fromkeys(scope.pool) if v not in used or scope.chance(0.1)]
    read = [node for node in topological(results) if isinstance(node, Parameter)]
    params = parameters(param.type for param in read)
    main = Region(params, substitute(results, dict(zip(read, params))))
    options = {"max_extent": (max_extent, 6), "dtypes": (dtypes, DTYPES), "kinds": (kinds, KINDS)}
    options["long_extent"] = long_extent, 0
    changed = "".join(f", {name}={new}" for name, (new, old) in options.items() if new != old)
    return RandomProgram(
        Graph(main),
        tuple(known[param].array for param in read),
        tuple(known[result] for result in results),
        f"generate({seed}, {steps}{changed})",
    )
