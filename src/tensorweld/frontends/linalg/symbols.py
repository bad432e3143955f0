"""What a module defines, and what its entry reaches. Nothing else in the text need be readable."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorweld.errors import Error, ParseError, UnsupportedError
from tensorweld.frontends.entries import choose_entry, no_entry
from tensorweld.frontends.linalg.syntax import Function, LinalgBlock, Operation, Source

UNREADABLE = "unreadable"
_PIECE = re.compile(
    r'//[^\n]*|"(?:[^"\\\n]++|\\.)*+"|[(\[{]|[)\]}]|\n(?=\s*(?:[%"]|[#!][\w.]+\s*=|module\b|\w+\.\w))'
)
_SYMBOL = re.compile(r'@([\w$.-]+|"[^"]*")')
_FUNCTION = re.compile(r'"?(?:func|util)\.func\b')
_GENERIC_NAME = re.compile(r'sym_name = "([^"]*)"')


def end_of_op(text: str, start: int) -> int | None:
    """Where the next op's line starts, or the region ends. None if brackets are left open."""
    depth = 0
    for piece in _PIECE.finditer(text, start):
        if not depth and piece[0] in ("\n", "}"):
            return piece.start()
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if depth < 0:
            return None
    return None if depth else len(text)


def unreadable(op: Operation, text: str, error: Error) -> Operation:
    """Stands for an op of the module. The error is raised if its symbol is needed."""
    if text.lstrip('"').startswith("util.initializer"):
        raise error
    names = _GENERIC_NAME.findall(text)[:1] + [x.strip('"') for x in _SYMBOL.findall(text)]
    calls = [Operation("func.call", op.location, attributes={"callee": x}) for x in names[1:]]
    op.attributes = {"sym_name": next(iter(names), ""), "error": error}
    op.attributes["sym_visibility"] = "private" if "private" in text.partition("(")[0] else ""
    op.regions = [LinalgBlock([], calls, [])] if _FUNCTION.match(text) else []
    return op


def collect(file: str, pending: list[Operation]) -> Source:
    source = Source(file, {}, {}, [], {})
    for op in pending:
        if op.name == "builtin.module":
            pending += [inner for region in op.regions for inner in region.ops]
        elif op.name == UNREADABLE:
            source.errors.setdefault(op["sym_name"], op["error"])
            if op.regions:
                source.functions.setdefault(op["sym_name"], _function(op))
        elif op.name == "util.global":
            source.globals[op["sym_name"]] = op
        elif op.name == "util.initializer":
            source.initializers.extend(op.regions)
        elif op.name != "func.func":
            raise UnsupportedError(f"{op.location}: {op.name} must be inside a function")
        elif source.functions.setdefault(op["sym_name"], new := _function(op)) is not new:
            raise ParseError(f"{op.location}: @{new.name} is defined twice")
    return source


def _function(op: Operation) -> Function:
    body = next((region for region in op.regions if region.ops or region.results), None)
    if not body and op.regions and (op.regions[0].params or op.name == UNREADABLE):
        body = op.regions[0]
    marks: Sequence[Mapping[str, Any]] = op.get("arg_attrs", ())
    writable = tuple(at for at, mark in enumerate(marks) if mark.get("bufferization.writable"))
    return Function(
        op["sym_name"], op.location, body, op.get("sym_visibility") != "private", writable
    )


def callees(function: Function | None) -> list[str | None]:
    """One entry for each op."""
    return [op.get("callee") for op in function.body.walk()] if function and function.body else []


def entry_of(source: Source, name: str | None) -> Function:
    if not source.functions:
        empty = ParseError(f"{source.file}: the program has no function")
        raise next(iter(source.errors.values()), empty)
    if entry := choose_entry(source.functions, name, source.file, callees):
        return entry
    raise no_entry(source.functions, source.file)


def reached(
    source: Source, names: Iterable[str], blocks: Iterable[LinalgBlock] = ()
) -> Iterator[Operation]:
    """The ops of these functions and blocks, and of all that they call."""
    pending, bodies, seen = list(names), list(blocks), set[str]()
    while pending or bodies:
        for op in bodies.pop().walk() if bodies else ():
            pending += filter(None, (op.get("callee"), op.get("global")))
            yield op
        if pending and (name := pending.pop()) not in seen:
            seen.add(name)
            if name in source.errors:
                raise source.errors[name]
            if name in source.functions and (body := source.functions[name].body):
                bodies.append(body)
