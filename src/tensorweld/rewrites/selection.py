"""Which rules run, from the user's list or transform script."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tensorweld.errors import ArgumentError
from tensorweld.rewrites.idle_names import IDLE_NAMES
from tensorweld.rewrites.rule import Rule, registered_rules

_ENTRY = re.compile(r"(\w+)\s*(?:<\s*(-?\d+)\s*>)?\s*(?:\(\s*(-?\d+|true|false)?\s*\))?")
_BLOCK = re.compile(r"\bapply_patterns\s+to\b|\"transform\.apply_patterns\"")
_PATTERN_OP = re.compile(r"\bapply_patterns\.(?:enzyme_hlo\.|tensorweld\.)?([\w.]+)")
_SETTING = re.compile(r"(\w+)\s*=\s*(-?\d+|true|false)")
_PIPELINE = re.compile(r"generate-td\s*\{\s*patterns=([^}]*)\}")
_MLIRS_OWN = ("canonicalization", "linalg", "raising", "scf", "tensor")
"""Patterns of a script that are for other dialects."""


def select_rules(
    patterns: str | Iterable[str | Rule] | None = None, exclude: str | Iterable[str] = ()
) -> list[list[Rule]]:
    """The rules of each stage. Each list is a stage, and so is each block of a script."""
    names = _Names()
    excluded = {rule.name for name in _split(exclude) for rule in names.excluded_by(name)}
    if patterns is None:
        stages = [[rule for rule in names.rules.values() if rule.default]]
    elif isinstance(patterns, str) and "apply_patterns" in patterns:
        stages = [_read_block(block, names) for block in _blocks(patterns)]
    elif isinstance(patterns, str) and (lists := _PIPELINE.findall(patterns)):
        stages = [_read_list(text, names) for text in lists]
    else:
        entries = _as_list(patterns)
        stages = [[rule for entry in entries for rule in _read_list(entry, names)]]
    return [list({r.name: r for r in stage if r.name not in excluded}.values()) for stage in stages]


class _Names:
    def __init__(self) -> None:
        self.rules = registered_rules()
        self._named = {name: [rule] for name, rule in self.rules.items()}
        for rule in self.rules.values():
            for alias in rule.aliases:
                self._named.setdefault(alias, []).append(rule)

    def _find(self, name: str) -> list[Rule]:
        if name in self._named:
            return self._named[name]
        if name in IDLE_NAMES:
            return []
        raise unknown_name(name)

    def excluded_by(self, name: str) -> list[Rule]:
        entry = _ENTRY.fullmatch(name)
        return self._find(entry[1] if entry else name)

    def configured(self, name: str, benefit: str | None, parameter: str | None) -> list[Rule]:
        rules = self._find(name)
        if benefit is not None:
            rules = [replace(rule, benefit=int(benefit)) for rule in rules]
        if parameter is not None:
            number = int({"true": "1", "false": "0"}.get(parameter, parameter))
            # Enzyme-JAX's lists give parameters to rules that need none here.
            rules = [r if r.parameter is None else replace(r, parameter=number) for r in rules]
        return rules


def unknown_name(name: str) -> ArgumentError:
    known = [word for rule in registered_rules().values() for word in (rule.name, *rule.aliases)]
    (nearest,) = difflib.get_close_matches(name, [*known, *IDLE_NAMES], n=1, cutoff=0)
    return ArgumentError(f"there is no rule named {name!r}; the nearest is {nearest!r}")


def _as_list(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _split(names: str | Iterable[str]) -> list[str]:
    lists = _as_list(names)
    if wrong := [entry for entry in lists if not isinstance(entry, str)]:
        raise ArgumentError(f"rules are named by strings, not by {wrong[0]!r}")
    return [part.strip() for text in lists for part in re.split("[;,\n]", text) if part.strip()]


def _read_list(text: Any, names: _Names) -> list[Rule]:
    if isinstance(text, Rule):
        return [text]
    rules = []
    for part in _split([text]):
        if not (entry := _ENTRY.fullmatch(part)):
            raise ArgumentError(f"{part!r} is not of the form name<benefit>(parameter)")
        rules += names.configured(*entry.groups())
    return rules


def _blocks(script: str) -> list[str]:
    before, *blocks = _BLOCK.split(re.sub("//.*", "", script))
    if not blocks or _PATTERN_OP.search(before):
        raise ArgumentError("a script's patterns belong in 'transform.apply_patterns to %f { }'")
    return blocks


def _read_block(block: str, names: _Names) -> list[Rule]:
    rules = []
    _, *pieces = _PATTERN_OP.split(block)
    for name, rest in zip(pieces[::2], pieces[1::2]):
        settings = dict(_SETTING.findall(rest.partition("}")[0]))
        benefit = settings.pop("benefit", None)
        if name.partition(".")[0] not in _MLIRS_OWN:
            # A few of Enzyme-JAX's patterns have a name of their own for their parameter.
            rules += names.configured(name, benefit, next(iter(settings.values()), None))
    return rules
