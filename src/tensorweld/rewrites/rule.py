"""Rules: named functions that return a replacement for an op, or nothing."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError
from tensorweld.ir.node import MultiOp, Node, Result, Value
from tensorweld.ir.numerics import Numerics

Replacement = Value | Sequence[Value] | None
"""A `MultiOp` is replaced by one value for each of its results."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[type[Node], ...]
    apply: Callable[..., Replacement]
    """Takes the op and, if it has a second parameter, a `Context`."""
    needs: Numerics = Numerics.STRICT
    """The least permissive numerics under which the rule is sound."""
    benefit: int = 1
    """Of the rules for one op, those with more benefit are tried first."""
    parameter: int | None = None
    """A size limit or a switch, which the user may set."""
    aliases: tuple[str, ...] = ()
    """Other names that select it: those of the Enzyme-JAX patterns whose work it does."""
    default: bool = True
    """Whether it runs when the user selects no rules."""

    @cached_property
    def takes_context(self) -> bool:
        return len(inspect.signature(self.apply).parameters) > 1

    @cached_property
    def is_built_in(self) -> bool:
        return str(self.apply.__module__).startswith(f"{__package__}.")

    def may_read(self, operands: Iterable[type[Node]]) -> bool:
        """Whether it can fire on an op whose operands are of these classes."""
        kinds = getattr(self.apply, "fed_by", None)
        return kinds is None or any(issubclass(operand, kinds) for operand in operands)


def fed_by(*kinds: type[Node]) -> Callable[[_Function], _Function]:
    """Goes under `rule`: the rule is tried only on ops that have an operand of these kinds."""

    def mark(function: _Function) -> _Function:
        vars(function)["fed_by"] = tuple(Result if issubclass(k, MultiOp) else k for k in kinds)
        return function

    return mark


_RULES: dict[str, Rule] = {}


def user_rules() -> dict[str, Rule]:
    return {name: rule for name, rule in _RULES.copy().items() if not rule.is_built_in}


def rule(
    *ops: type[Node],
    needs: Numerics = Numerics.STRICT,
    benefit: int = 1,
    parameter: int | None = None,
    name: str | None = None,
    aliases: Iterable[str] = (),
    default: bool = True,
) -> Callable[[Callable[..., Any]], Rule]:
    """Register the decorated function as a rule for these ops, by default under its own name."""

    def register(function: Callable[..., Replacement]) -> Rule:
        called = name or function.__name__
        made = Rule(
            called, ops, function, Numerics(needs), benefit, parameter, tuple(aliases), default
        )
        # Running a definition again, as a notebook does, replaces the rule.
        if (owner := _RULES.get(called, made).apply.__module__) != function.__module__:
            raise ArgumentError(f"{owner} already has a rule named {called!r}")
        _RULES[called] = made
        return made

    return register


@functools.cache
def _import_built_in_rules() -> None:
    package = importlib.import_module(__package__)
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def registered_rules() -> dict[str, Rule]:
    """Every rule by name, in an order that does not depend on the order of imports."""
    _import_built_in_rules()
    return dict(sorted(_RULES.items(), key=lambda entry: entry[1].apply.__module__))
