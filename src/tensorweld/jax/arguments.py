"""A call's arguments, and which of them an option such as `static_argnums` refers to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.jax_compat import ArrayImpl

Call = tuple[tuple[Any, ...], dict[str, Any]]
NEVER_SWAPPED = frozenset({ArrayImpl, bool, int, float})


@dataclass(frozen=True)
class ArgumentSelection:
    positions: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(
        function: Callable[..., Any], option: str, numbers: Any, names: Any = None
    ) -> ArgumentSelection:
        """As in `jax.jit`, positions alone imply their names, and names alone their positions."""
        positions = frozenset(map(int, _listed(numbers, Integral, option)))
        keywords = frozenset(_listed(names, str, option))
        either_way = {
            at: param.name
            for at, param in enumerate(_parameters(function))
            if param.kind is param.POSITIONAL_OR_KEYWORD
        }
        if names is None:
            keywords = frozenset(name for at, name in either_way.items() if at in positions)
        elif numbers is None:
            positions = frozenset(at for at, name in either_way.items() if name in keywords)
        return ArgumentSelection(positions, keywords)

    def __bool__(self) -> bool:
        return bool(self.positions or self.names)

    def keys(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int | str]:
        """The positions and the keywords of this call's selected arguments."""
        count = len(args)
        positions = {at % count for at in self.positions if -count <= at < count}
        return {*positions, *self.names.intersection(kwargs)}

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        keys = sorted(self.keys(args, kwargs), key=str) if self else ()
        return tuple(kwargs[key] if isinstance(key, str) else args[key] for key in keys)


def replace_arguments(call: Call, keys: Iterable[int | str], change: Callable[[Any], Any]) -> Call:
    args, kwargs = list(call[0]), dict(call[1])
    for key in keys:
        if isinstance(key, str):
            kwargs[key] = change(kwargs[key])
        else:
            args[key] = change(args[key])
    return tuple(args), kwargs


def in_native_byte_order(call: Call) -> Call:
    """JAX refuses a big-endian array at first, but misreads one once it has seen a native one."""
    leaves, tree = jax.tree_util.tree_flatten(call)
    if NEVER_SWAPPED.issuperset(map(type, leaves)) or not any(map(_is_swapped, leaves)):
        return call
    native = [x.astype(x.dtype.newbyteorder("=")) if _is_swapped(x) else x for x in leaves]
    changed: Call = tree.unflatten(native)
    return changed


def _is_swapped(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and not leaf.dtype.isnative


def check_positions(
    function: Callable[..., Any], option: str, selection: ArgumentSelection
) -> None:
    params = _parameters(function)
    if not params or any(param.kind is param.VAR_POSITIONAL for param in params):
        return
    count = sum(param.kind <= param.POSITIONAL_OR_KEYWORD for param in params)
    for at in selection.positions:
        if not -count <= at < count:
            raise ArgumentError(f"{option} has {at}, but the function takes {count} arguments")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _listed(value: Any, kind: type, option: str) -> list[Any]:
    if value is None:
        return []
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, kind) for item in items):
        wanted = "names" if kind is str else "positions"
        raise ArgumentError(f"{option} must be {wanted} of arguments, not {value!r}")
    return items
