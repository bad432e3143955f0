"""Names for a program's tensors and ops, and the lines that they came from."""

from __future__ import annotations

import itertools
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from tensorweld.diagnose.records import Source
from tensorweld.ir import ops
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.node import Node, Parameter, Result
from tensorweld.ir.scalars import Tensor

_LEAVES = Parameter | Result | ops.Splat | ops.Constant | ops.Weight
_TELLING = ("dot", "convolution", "reduce", "scatter", "gather", "dynamic_update")
_LONGEST_QUOTE = 160


class TensorNames:
    """Parameters keep the user's names. The rest are t0, t1, ..., or c0, c1, ... if constant."""

    def __init__(self, given: dict[Tensor, str]) -> None:
        self._names = given
        taken = set(given.values())
        self._fresh = {
            letter: itertools.filterfalse(taken.__contains__, map(form.format, itertools.count()))
            for letter, form in (("t", "t{}"), ("c", "c{}"))
        }

    def __call__(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            self._names[tensor] = next(self._fresh["c" if tensor.is_constant else "t"])
        return self._names[tensor]


def place_of(location: Location) -> str:
    return f"{location.file}:{location.line}" if location.file else location.name


def op_name(node: Node) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(node).__name__).lower()
    monoid = node.monoid if isinstance(node, ops.Reduce | ops.ReduceWindow) else None
    return f"{name}_{monoid.__name__.lower()}" if monoid else name


def op_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Each kind once. Views are free, so they are named only if there is nothing else."""
    working = [node for node in nodes if not isinstance(node, _LEAVES)]
    computing = [node for node in working if not isinstance(node, ops.View)]
    return tuple(dict.fromkeys(map(op_name, computing or working)))


def title_of(names: Iterable[str]) -> str:
    """The ops that say most about a kernel come first."""
    return ", ".join(sorted(dict.fromkeys(names), key=lambda name: not name.startswith(_TELLING)))


def sources_of(
    nodes: Iterable[Node], locations: Iterable[Location], may_quote: Callable[[str], bool]
) -> list[Source]:
    """The lines of these ops, in the order of the program, and any other lines given."""
    lines: dict[tuple[str, int], list[Node]] = defaultdict(list)
    names: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    placed = [(node.location, [node]) for node in nodes if not isinstance(node, _LEAVES)]
    for location, found in [*placed, *((location, []) for location in locations)]:
        if location != UNKNOWN:
            lines[location.file, location.line] += found
            names[location.file, location.line][location.name] = None
    sources = []
    for file, line in sorted(lines):
        text = _quoted(file, line) if may_quote(file) else ""
        named = tuple(filter(None, names[file, line]))
        sources.append(Source(file, line, op_names(lines[file, line]), named, text))
    return sources


def _quoted(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 1]}…"
