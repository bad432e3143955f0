"""`tensorweld cache`."""

from __future__ import annotations

import json
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from tensorweld.cli import options
from tensorweld.cli.files import write_lines
from tensorweld.errors import ArgumentError
from tensorweld.runtime.cache_folder import Section, cache_root, entries, why_untrusted


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.SHOW,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SECTION]...", help="objects, tuning or arrays; all by default."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="The same as the action clear.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of compiled programs, tuned schedules and converted weights."""
    from tensorweld.diagnose import formatting  # it loads the compiler

    sections = [_section(name) for name in names] if names else list(Section)
    if clear or action is Action.CLEAR:
        sizes = _clear(sections)
        print(f"removed {len(sizes)} entries, {formatting.size(sum(sizes))}", file=sys.stderr)
    usage = {section.name.lower(): _usage(section) for section in sections}
    problem = next(filter(None, (why_untrusted(section.folder) for section in sections)), None)
    if as_json:
        totals = {key: sum(row[key] for row in usage.values()) for key in ("entries", "bytes")}
        record = {"folder": str(cache_root()), **totals, "sections": usage, "problem": problem}
        write_lines([json.dumps(record)])
        return
    lines = [f"{cache_root()}{f' is not used: {problem}' if problem else ''}"]
    for section, (name, row) in zip(sections, usage.items()):
        count = formatting.counted(row["entries"], "entry", "entries")
        size, capacity = formatting.size(row["bytes"]), formatting.size(row["capacity"])
        lines.append(f"  {name:8}{count:>14}{size:>11} of {capacity:10} {section.value}")
    write_lines(lines)


def _section(name: str) -> Section:
    if name.upper() not in Section.__members__:
        known = ", ".join(Section.__members__).lower()
        raise ArgumentError(f"the cache has no section {name!r}, only {known}")
    return Section[name.upper()]


def _usage(section: Section) -> dict[str, Any]:
    sizes = [status.st_size for _, status in entries(section.folder)]
    return {"entries": len(sizes), "bytes": sum(sizes), "capacity": section.capacity}


def _clear(sections: list[Section]) -> list[int]:
    """Only entries go: the folder may be one that the user keeps other things in."""
    found = [entry for section in sections for entry in entries(section.folder)]
    for path, _ in found:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot remove {path}: {error.strerror}") from None
    return [status.st_size for _, status in found]
