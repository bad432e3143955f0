"""Finds every variant of a program that some call within given ranges would compile.

The program is imported for one point of a region, with no arrays. Each guard keeps the part of the
region that has the same outcome, and leaves the rest for a later import.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from tensorweld.compiler.boundary import Boundary, expose
from tensorweld.compiler.options import Options
from tensorweld.compiler.saved.ranges import COMPUTED, Ranges, missing_range
from tensorweld.compiler.saved.regions import Region, evaluate, variables_in
from tensorweld.errors import ArgumentError, LimitError, ShapeError, UnsupportedError
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.protocol import Convention, SourceProgram
from tensorweld.frontends.terms import FUNCTIONS, Term, term
from tensorweld.ir import region as graphs
from tensorweld.ir.dims import MOST
from tensorweld.ir.module import Graph
from tensorweld.ir.types import I64, TensorType, scalar_type
from tensorweld.runtime.abi import NativeProgram

MAX_VARIANTS = 256
UNBOUNDED = 2**62


class Condition(NamedTuple):
    """Whether a size lies from `low` to `high`."""

    size: Term
    low: int
    high: int
    holds: bool = True


class Code(NamedTuple):
    """A graph that is run on some of the call's arrays. Its results are added to them."""

    native: NativeProgram
    boundary: Boundary
    operands: tuple[int, ...]
    types: tuple[TensorType, ...]
    """Of all its results, the hidden ones too."""


Step = Condition | Term | Code
"""A term makes an array."""


class Path(NamedTuple):
    steps: Sequence[Step]
    end: Convention | str
    """How the last step's results are returned, or why the program refuses such a call."""

    @property
    def code(self) -> Code:
        return cast(Code, self.steps[-1])


class Explorer:
    """A front end's `Guards`, which follow one sample of a region."""

    breaks_graph, poisons_padding = True, False

    def __init__(
        self,
        program: SourceProgram,
        ranges: Ranges,
        options: Options,
        spare_bytes: int,
        lower: Callable[[Graph, Options], NativeProgram],
    ) -> None:
        self._program, self._ranges, self._options, self._lower = program, ranges, options, lower
        self.spare_bytes, self.exact_params = spare_bytes, options.donate
        self._pending: list[Region] = []
        self._shared: dict[Hashable, Any] = {}
        """What paths that start alike must go on to choose alike, by those steps."""

    def paths(self) -> Iterator[Path]:
        region, shapes = Region(), [list(type_.shape) for type_ in self._program.param_types]
        seen = set()
        for (at, axis), name in self._ranges.names.items():
            low, high = self._ranges.of[name]
            shapes[at][axis] = low if low == high else DYNAMIC
            if name not in seen and low != high:
                region = region.with_variable(term("extent", at, axis), low, high)
            seen.add(name)
        self._pending, count = [region], 0
        while self._pending:
            if (point := (region := self._pending.pop()).sample()) is not None:
                if (count := count + 1) > MAX_VARIANTS:
                    raise _too_many(())
                yield self._follow(region, point, tuple(map(tuple, shapes)))

    def _follow(self, region: Region, point: dict[Term, int], signature: Any) -> Path:
        self._region, self._point, self._exact_sizes = region, point, 1
        self._steps: list[Step] = []
        self._types = list(self._program.param_types)
        self._restart: tuple[int, int, Exception] | None = None
        try:
            graph, convention = self._program.import_graph(signature, self._options.numerics, self)
        except (ArgumentError, ShapeError) as error:
            if self._restart and _is_same_fault(self._restart[2], error):  # of the whole region
                del self._steps[self._restart[0] :], self._pending[self._restart[1] :]
            return Path(self._steps, str(error))
        if type(convention) is not Convention:
            raise UnsupportedError(
                "state, or a result that is no dense tensor of numbers, cannot be saved"
            )
        if self._exact_sizes > MAX_VARIANTS:
            raise _too_many(convention.notes)
        operands = convention.operands
        operands = range(len(self._program.param_types)) if operands is None else operands
        return Path([*self._steps, self._code(graph, operands, self._options)], convention)

    def _code(self, graph: Graph, operands: Sequence[int], options: Options) -> Code:
        graph, boundary = expose(graph)
        return Code(self._lower(graph, options), boundary, tuple(operands), graph.main.result_types)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        before = (id(step) if isinstance(step, Code) else step for step in self._steps)
        if (key := (*before, key)) not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    # The front end's side

    def restart(self, cause: Exception) -> None:
        self._restart = len(self._steps), len(self._pending), cause

    def run(self, subgraph: graphs.Region, operands: Sequence[int]) -> int:
        options = replace(self._options, donate=())
        code = self._once("run", lambda: self._code(Graph(subgraph), operands, options))
        self._steps.append(code)
        return self._add(subgraph.result_types)

    def extend(self, makers: Sequence[Term]) -> int:
        self._steps += makers
        return self._add([type_made_by(maker, self._types) for maker in makers])

    def _add(self, types: Sequence[TensorType]) -> int:
        self._types += types
        return len(self._types) - len(types)

    def test(self, test: Term) -> Any:
        if test.function == "agree":  # The library tests that first.
            return True
        if test.function == "contents":
            return b"".join(map(self._contents, test.arguments))
        for variable in variables_in(test):
            self._introduce(variable)
        if test.function not in ("at least", "equal", "unless general", "bucket"):
            return self._exactly(test)
        size, *rest = test.arguments
        outcome = FUNCTIONS[test.function](int(evaluate(size, self._point)), *rest)
        if test.function == "bucket":
            outcome = self._once((test, outcome), lambda: self._tightened(size, *outcome))
            self._keep(Condition(size, *outcome))
        elif test.function == "unless general":
            self._keep(Condition(size, *((2, MOST) if outcome is None else [outcome] * 2)))
        else:
            self._keep(Condition(size, 0, 0 if test.function == "equal" else UNBOUNDED, outcome))
        return outcome

    # Cutting the region

    def _keep(self, condition: Condition) -> None:
        self._steps.append(condition)
        if condition.high == 0 == condition.low and condition.size in self._region.nonzero:
            return
        inside, outside = self._region.split(*condition[:3])
        self._region, rest = (inside, outside) if condition.holds else (outside, inside)
        if rest.sample() is not None:
            self._pending.append(rest)

    def _exactly(self, size: Term) -> int:
        value = int(evaluate(size, self._point))
        self._exact_sizes *= len(np.unique(self._region.values_of(size)))
        self._keep(Condition(size, value, value))
        return value

    def _tightened(self, size: Term, low: int, high: int) -> tuple[int, int]:
        """No capacity needs to go far past the range."""
        greatest = int(self._region.values_of(size).max())
        return low, min(high, 1 << (greatest - 1).bit_length())

    def _contents(self, at: int) -> bytes:
        type_ = self._types[at]
        if not (type_.dtype.is_integer or type_.dtype.is_bool) or type_.dtype.is_narrow:
            is_argument = at < len(self._program.param_types)
            what = self._program.describe_param(at) if is_argument else "a tensor that it computes"
            raise UnsupportedError(
                f"the program cannot be saved: its code depends on the exact values of {what}, "
                f"which is {type_}. Only integers and booleans have ranges"
            )
        values = [self.test(term("element", at, n)) for n in range(type_.size)]
        return np.array(values, type_.dtype.numpy).tobytes()

    def _introduce(self, variable: Term) -> None:
        """An element of an array is a variable from the first guard on it."""
        if self._region.has(variable):
            return
        (at, index), names = variable.arguments, self._program.param_names
        name = f"{names[at]}[{index}]" if at < len(names) else COMPUTED
        sizes = self._ranges.of.get(name)
        if self._types[at].dtype.is_bool and (sizes is None or name == COMPUTED):
            sizes = 0, 1
        if sizes is None:
            raise _NeedsRange(missing_range([name], "the program's shapes depend on the data"))
        self._region = self._region.with_variable(variable, *sizes)
        self._point[variable] = sizes[1]


class _NeedsRange(BaseException):
    """Passes through the importer, which would take an error for a fault of the sizes."""


def paths_of(explorer: Explorer) -> Iterator[Path]:
    try:
        yield from explorer.paths()
    except _NeedsRange as error:
        raise error.args[0] from None


def type_made_by(maker: Term, types: Sequence[TensorType]) -> TensorType:
    if maker.function == "scalar":
        return scalar_type(I64)
    source, capacity, _ = maker.arguments
    return TensorType(capacity, types[source.arguments[0]].dtype)


def _is_same_fault(on_symbols: Exception, on_sizes: Exception) -> bool:
    """Whether both are about the shapes at one place."""
    return type(on_symbols) is type(on_sizes) and str(on_symbols).partition(": ")[0] in str(
        on_sizes
    )


def _too_many(notes: Sequence[str]) -> LimitError:
    problem = f"these ranges need more than the limit of {MAX_VARIANTS} variants of the code"
    return LimitError("; ".join([problem, *notes]))
