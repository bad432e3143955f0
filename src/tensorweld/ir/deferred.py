"""Imports a module of rules or lowerings only once a program has an op that it is for.

Importing them all takes longer than a small compile. Which ops a module is for is read off the
decorators in its source, so there is no index to keep up. One that cannot be read so, such as a
module that makes rules from a table, is imported for any op.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorweld.ir import node, ops
from tensorweld.ir.node import Node

_Kinds = tuple[type[Node], ...]
_ARGUMENTS = r"\((.*?)(?:,\s*(?=\w+=)|\)\n)"
_FED_BY = re.compile(rf"@fed_by{_ARGUMENTS}", re.DOTALL)
_RUNS_ON_IMPORT = re.compile(r"\n(?:for |if (?!TYPE_CHECKING)|[\w.]+\()")
_EXTENSION = re.compile(r"\n@(\w+)\.register\b.*\ndef \w+\(\s*\w+: ([\w. |]+)")


class Trigger(NamedTuple):
    """An op of one of these kinds. Unless `fed_by` is empty, it has an operand of one of those."""

    ops: _Kinds
    fed_by: _Kinds = ()

    def matches(self, op: type[Node], operands: Iterable[type[Node]]) -> bool:
        return issubclass(op, self.ops) and (
            not self.fed_by or any(issubclass(operand, self.fed_by) for operand in operands)
        )


class DeferredModules:
    """The modules of a package that register functions with a decorator of this name."""

    def __init__(self, package: str, decorator: str) -> None:
        self._package = package
        self._decorated = re.compile(
            rf"\n@{decorator}{_ARGUMENTS}(.*?)^def ", re.DOTALL | re.MULTILINE
        )
        self.triggers = functools.cache(self._scan)
        self._unloaded: dict[type[Node], dict[str, list[Trigger]]] = {}

    def load_for(self, op: type[Node], operands: Iterable[type[Node]] = ()) -> None:
        if op not in self._unloaded:
            every = self.triggers().items()
            own = ((name, [x for x in xs if issubclass(op, x.ops)]) for name, xs in every)
            self._unloaded[op] = {name: triggers for name, triggers in own if triggers}
        for module, triggers in list(self._unloaded[op].items()):
            if any(trigger.matches(op, operands) for trigger in triggers):
                importlib.import_module(module)
                self._unloaded[op].pop(module, None)

    def load_all(self) -> None:
        for module in self.triggers():
            importlib.import_module(module)

    def _scan(self) -> dict[str, set[Trigger]]:
        found = ((name, set(self._triggers_in(text))) for name, text in _sources(self._package))
        return {name: triggers for name, triggers in found if triggers}

    def _triggers_in(self, source: str | None) -> Iterator[Trigger]:
        if source is None or _RUNS_ON_IMPORT.search(source):
            yield Trigger((Node,))
            return
        for names, rest in self._decorated.findall(source):
            fed_by = _FED_BY.search(rest)
            yield Trigger(
                () if "default=False" in rest else _kinds(names),
                _kinds(fed_by[1]) if fed_by else (),
            )
        for function, names in _EXTENSION.findall(source):  # of another module's `singledispatch`
            if f"\ndef {function}(" not in source:
                yield Trigger(_kinds(names))


def _kinds(names: str) -> _Kinds:
    """A name that is no op's may stand for any."""
    listed = (name.removeprefix("ops.") for name in re.findall(r"[^\s,|]+", names))
    found = [getattr(ops, name, None) or getattr(node, name, None) for name in listed]
    return tuple(x if isinstance(x, type) else Node for x in found) or (Node,)


def _sources(package: str) -> Iterator[tuple[str, str | None]]:
    """Each module with its source, or with None if that is not a plain file."""
    (folder,) = importlib.import_module(package).__path__
    if not os.path.isfile(os.path.join(folder, "__init__.py")):
        import pkgutil

        yield from ((x.name, None) for x in pkgutil.walk_packages([folder], f"{package}."))
        return
    for parent, _, files in os.walk(folder):
        prefix = package + parent.removeprefix(folder).replace(os.sep, ".")
        for file in sorted(files):
            if file.endswith(".py") and file[:-3].isidentifier() and file != "__init__.py":
                with open(os.path.join(parent, file), encoding="utf-8") as stream:
                    yield f"{prefix}.{file[:-3]}", stream.read()
