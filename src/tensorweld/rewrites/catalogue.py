"""The registered rules, described for users."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites.idle_names import IDLE_NAMES
from tensorweld.rewrites.rule import Rule, registered_rules
from tensorweld.rewrites.selection import unknown_name

_INTRODUCTION = """\
# Rewrite rules

`tensorweld patterns --markdown` writes this page. [optimizer.md](optimizer.md) says how to select
rules. Each is shown as `name<benefit>(parameter)`, with its default values; the benefit is left out
where it is 1. A rule runs under every `numerics` setting unless its entry says otherwise. The other
names are those of Enzyme-JAX patterns whose work the rule does, and select it too.
"""


class Entry(NamedTuple):
    name: str
    summary: str
    topic: str
    ops: list[str]
    needs: str
    benefit: int
    parameter: int | None
    default: bool
    aliases: tuple[str, ...]

    @property
    def syntax(self) -> str:
        benefit = "" if self.benefit == 1 else f"<{self.benefit}>"
        return self.name + benefit + ("" if self.parameter is None else f"({self.parameter})")

    @property
    def description(self) -> str:
        limits = {Numerics.DEFAULT: " Not under strict.", Numerics.FAST: " Only under fast."}
        limit = limits.get(Numerics(self.needs), "")
        return self.summary + limit + ("" if self.default else " Only when selected.")


def entries(words: Sequence[str] = ()) -> list[Entry]:
    """All the rules, or those with one of these words in a name."""
    named = [(rule, " ".join([rule.name, *rule.aliases])) for rule in registered_rules().values()]
    for word in words:
        if not any(word in names for _, names in named) and not idle_names([word]):
            raise unknown_name(word)
    return [_entry(rule) for rule, names in named if any(w in names for w in words or [""])]


def idle_names(words: Sequence[str] = ()) -> dict[str, str]:
    """The names that are accepted and select no rule, with the reasons."""
    return {n: why for n, why in IDLE_NAMES.items() if any(word in n for word in words or [""])}


def _first_paragraph(documented: object) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def _entry(rule: Rule) -> Entry:
    return Entry(
        rule.name,
        _first_paragraph(rule.apply),
        rule.apply.__module__,
        [op.__name__ for op in rule.ops],
        str(rule.needs),
        rule.benefit,
        rule.parameter,
        rule.default,
        rule.aliases,
    )


def as_text(listed: Sequence[Entry], idle: Mapping[str, str]) -> str:
    """One line for each rule, to suit `grep`."""
    width = max((len(entry.syntax) for entry in listed), default=0)
    return "".join(
        f"{entry.syntax:{width}}  {entry.description}"
        + (f" Also: {', '.join(entry.aliases)}\n" if entry.aliases else "\n")
        for entry in listed
    ) + "".join(f"{name:{width}}  Selects no rule. {why}.\n" for name, why in idle.items())


def as_markdown(listed: Sequence[Entry], idle: Mapping[str, str]) -> str:
    lines = [_INTRODUCTION]
    for module, group in itertools.groupby(listed, lambda entry: entry.topic):
        title = module.removeprefix(f"{__package__}.").replace("_", " ").replace(".", ": ")
        lines += [f"## {title.capitalize()}\n", f"{_first_paragraph(sys.modules[module])}\n"]
        lines += ["| Rule | What it does | Other names |", "|---|---|---|"]
        for entry in group:
            description = entry.description.replace("|", r"\|").replace("*", r"\*")
            aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
            lines.append(f"| `{entry.syntax}` | {description} | {aliases} |")
        lines.append("")
    lines += ["## Names that select no rule\n", "| Why | Names |", "|---|---|"]
    for why, names in itertools.groupby(idle, idle.get):
        lines.append(f"| {why} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join([*lines, ""])
