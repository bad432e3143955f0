"""Rules: named functions that return a replacement for an op, or nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.ir.deferred import DeferredModules, Trigger
from tensorweld.ir.node import Node, Value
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

    @cached_property
    def trigger(self) -> Trigger:
        return Trigger(self.ops, getattr(self.apply, "fed_by", ()))


def fed_by(*kinds: type[Node]) -> Callable[[_Function], _Function]:
    """Goes under `rule`: the rule is tried only on ops that have an operand of these kinds."""

    def mark(function: _Function) -> _Function:
        vars(function)["fed_by"] = kinds
        return function

    return mark


_RULES: dict[str, Rule] = {}
BUILT_IN = DeferredModules(__package__, "rule")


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
        if not made.is_built_in:
            BUILT_IN.load_all()  # One of them may have its name.
        # Running a definition again, as a notebook does, replaces the rule.
        if (owner := _RULES.get(called, made).apply.__module__) != function.__module__:
            raise ArgumentError(f"{owner} already has a rule named {called!r}")
        _RULES[called] = made
        return made

    return register


def _in_order(rules: Iterable[Rule]) -> list[Rule]:
    """An order that does not depend on that of imports."""
    return sorted(rules, key=lambda rule: rule.apply.__module__)


def registered_rules() -> dict[str, Rule]:
    """Every rule by name."""
    BUILT_IN.load_all()
    return {rule.name: rule for rule in _in_order(_RULES.copy().values())}


class DefaultRules:
    """For one run of the driver, during which rules are added but never replaced."""

    def __init__(self) -> None:
        self._by_op: dict[type[Node], tuple[int, list[Rule]]] = {}

    def __call__(self, op: type[Node], operands: Collection[type[Node]]) -> list[Rule]:
        """Those that may fire on such an op. No module is imported that has none of them."""
        BUILT_IN.load_for(op, operands)
        seen, rules = self._by_op.get(op, (0, []))
        if seen < len(_RULES):
            every = list(_RULES.values())
            new = [rule for rule in every[seen:] if issubclass(op, rule.ops) and rule.default]
            _, rules = self._by_op[op] = len(every), _in_order(rules + new)
        return [x for x in rules if not x.trigger.fed_by or x.trigger.matches(op, operands)]
