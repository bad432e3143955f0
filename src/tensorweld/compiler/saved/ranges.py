"""The sizes that a saved executable is to cover, from what the user asks for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from tensorweld.errors import ArgumentError
from tensorweld.frontends.declared import DYNAMIC, describe
from tensorweld.frontends.dynamic.ranges import Range
from tensorweld.frontends.protocol import SourceProgram
from tensorweld.ir.dims import MOST

COMPUTED = "computed"
"""The name of every size that the program computes from its data, and then guards on."""


class Ranges:
    def __init__(self, program: SourceProgram, shapes: Mapping[str, Any] | None) -> None:
        if not isinstance(shapes, Mapping | None):
            example = '{"batch": (1, 32)}'
            raise ArgumentError(f"shapes must be a dict such as {example}, not {shapes!r:.80}")
        self._program = program
        self.names: dict[tuple[int, int], str] = {}
        """Of each dynamic axis of each argument."""
        self.of: dict[str, Range] = {}
        bounds: dict[str, int] = {}
        for at, type_ in enumerate(program.param_types):
            for axis, size in enumerate(type_.shape):
                if size == DYNAMIC or axis in type_.bounded:
                    self.names[at, axis] = name = program.dim_name(at, axis)
                    bounds |= {} if size == DYNAMIC else {name: size}
        for name, given in (shapes or {}).items():
            self._add(str(name).removeprefix("%"), given)
        for name, bound in bounds.items():
            if self.of.setdefault(name, (0, bound))[1] > bound:
                raise ArgumentError(f"the dimension {name!r} is declared to be at most {bound}")
        if lacking := [name for name in dict.fromkeys(self.names.values()) if name not in self.of]:
            raise missing_range(lacking, "the program has the dynamic dimension")

    def __str__(self) -> str:
        return ", ".join(f"{name}={spelled(sizes)}" for name, sizes in self.of.items())

    def _add(self, name: str, given: Any) -> None:
        program = self._program
        element = re.fullmatch(r"(.*)\[\d+\]", name)
        if name in self.names.values():
            self._set(name, _range(name, given, 0))
        elif name in program.param_names:
            self._add_argument(program.param_names.index(name), given)
        elif name == COMPUTED or (element and element[1] in program.param_names):
            self._set(name, _range(name, given, -MOST))
        else:
            listed = ", ".join(dict.fromkeys([*self.names.values(), *program.param_names]))
            raise ArgumentError(f"there is no dimension or argument {name!r}, only {listed}")

    def _add_argument(self, at: int, given: Any) -> None:
        name, type_ = self._program.param_names[at], self._program.param_types[at]
        is_listed = isinstance(given, list | tuple)
        axes = [given] if type_.rank == 1 and not (is_listed and len(given) == 1) else given
        if not isinstance(axes, list | tuple) or len(axes) != type_.rank:
            raise ArgumentError(
                f"{name} is {describe(type_)}: give a size or a range for each axis"
            )
        for axis, entry in enumerate(axes):
            sizes = _range(f"{name}.shape[{axis}]", entry, 0)
            if (at, axis) in self.names:
                self._set(self.names[at, axis], sizes)
            elif sizes != (type_.shape[axis],) * 2:
                raise ArgumentError(f"{name} is {describe(type_)}: its axis {axis} is not dynamic")

    def _set(self, name: str, sizes: Range) -> None:
        if self.of.setdefault(name, sizes) != sizes:
            both = f"{spelled(self.of[name])} and {spelled(sizes)}"
            raise ArgumentError(f"the dimension {name!r} is given two ranges, {both}")


def spelled(sizes: Range) -> str:
    return str(sizes[0]) if sizes[0] == sizes[1] else "{}..{}".format(*sizes)


def missing_range(names: list[str], what: str) -> ArgumentError:
    return ArgumentError(
        f"{what}{'s' * (len(names) > 1)} {', '.join(map(repr, names))}: give the range to cover, "
        f"as in shapes={{{names[0]!r}: (1, 32)}} or --shape '{names[0]}=1..32'"
    )


def _range(name: str, given: Any, least: int) -> Range:
    pair: Any = (given, given) if isinstance(given, Integral) else given
    if isinstance(pair, list | tuple) and len(pair) == 2:
        are_whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in pair)
        if are_whole and least <= pair[0] <= pair[1] <= MOST:
            return int(pair[0]), int(pair[1])
    raise ArgumentError(f"{name!r} takes a size, or the least and the greatest, not {given!r:.80}")
