"""Compiled programs on disk, keyed by their source, so that a hit runs no pass.

A hit does not even import the passes, which takes longer than most compiles.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorweld.compiler.options import Options
from tensorweld.dataclass import dataclass
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.progress import compiling
from tensorweld.runtime import serialization
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.cache_keys import cache_key, cache_put, cached_bytes
from tensorweld.runtime.llvm import CodeGenerator
from tensorweld.runtime.process import link_in_background
from tensorweld.schedule.choices import has_chooser
from tensorweld.tuning.database import CPU, TuningDatabase, TuningRecord

if TYPE_CHECKING:
    from tensorweld.ir.module import Graph
    from tensorweld.ir.types import Array


P = TypeVar("P")


@dataclass(frozen=True)
class ProgramFormat(Generic[P]):
    """How one target's programs are compiled, serialized and deserialized."""

    target: str
    device: str
    """All about the device that its programs and the tuner's records depend on."""
    lower: Callable[[Graph, Options], P]
    to_bytes: Callable[[P, int], bytes | None]
    from_bytes: Callable[[bytes, Sequence[Callable[..., Any]], Callable[[str], Array] | None], P]


class NotCached(Exception):
    """Code that was in the cache has been evicted, or tuned since."""


class ProgramCache:
    """The cache entries of one program. `source` is all that its graph depends on."""

    def __init__(
        self,
        *source: str | bytes,
        callbacks: Sequence[Callable[..., Any]] = (),
        weights: Callable[[str], Array] | None = None,
    ) -> None:
        """`weights` gives the bytes of each of the graph's weights, by name."""
        self._key = cache_key(*source)
        self._callbacks, self._weights = callbacks, weights

    def metadata(self, name: str, compute: Callable[[], Any]) -> Any:
        """A JSON value that is computed once and cached beside the program's code."""
        key = cache_key(self._key, name)
        return json.loads(cached_bytes(key, lambda: json.dumps(compute()).encode()))

    def get(self, name: str) -> Any:
        """The JSON value that was last `put`, or None."""
        return json.loads(ObjectCache.default().get(cache_key(self._key, name)) or "null")

    def put(self, name: str, value: Any) -> None:
        cache_put(cache_key(self._key, name), json.dumps(value, default=int).encode())

    def program(self, graph: Callable[[], Graph], options: Options, variant: str) -> NativeProgram:
        """`variant` names one of the graphs that are imported from this source."""
        return self.program_as(_CPU_FORMAT, graph, options, variant)

    def program_as(
        self, fmt: ProgramFormat[P], graph: Callable[[], Graph], options: Options, variant: str
    ) -> P:
        if has_chooser():
            return _uncached(fmt, graph(), options)
        if _selects_user_rules(options):
            return compile_as(fmt, graph(), options)
        disk, key = ObjectCache.default(), cache_key(self._key, fmt.device, repr(options), variant)
        graph, database = functools.cache(graph), TuningDatabase(fmt.device)
        _tune_once(graph, options, fmt.target, database, key)
        if (found := database.key_of_code(key)) and (data := disk.get(found)) is not None:
            return fmt.from_bytes(data, self._callbacks, self._weights)
        program = _compile(fmt, graph(), options, database)
        if data := fmt.to_bytes(program, disk.shard_bytes):
            cache_put(database.key_for_new_code(key), data)
        return program


def compile_graph(graph: Graph, options: Options) -> NativeProgram:
    """For a program that has been imported already."""
    program, source = _compile_by_hash(_CPU_FORMAT, graph, options)
    return replace(program, source=source)


def cached_program(source: str, options: Options, weights: Callable[[str], Array]) -> NativeProgram:
    """What `compile_graph` has made of the graph with this hash."""

    def missing() -> Graph:
        raise NotCached

    try:
        program = ProgramCache(source, weights=weights).program(missing, options, "")
    except KeyError:  # A weight that only the import finds.
        raise NotCached from None
    return replace(program, source=source)


def depends_on_source_alone(options: Options) -> bool:
    return not (options.tuning or has_chooser() or _selects_user_rules(options))


def compile_as(fmt: ProgramFormat[P], graph: Graph, options: Options) -> P:
    return _compile_by_hash(fmt, graph, options)[0]


def _compile_by_hash(fmt: ProgramFormat[P], graph: Graph, options: Options) -> tuple[P, str | None]:
    from tensorweld.ir.hashing import hash_graph
    from tensorweld.ir.ops import Weight

    callbacks = graph.callbacks
    if _selects_user_rules(options):
        # What a user's function does cannot be put in a key, but what it made of the graph can.
        from tensorweld.compiler.pipeline import rewrite_and_legalize

        graph = replace(graph, legalized=rewrite_and_legalize(graph, options), callbacks=())
        options = replace(options, patterns=(), exclude=())
    source = hash_graph(graph, ObjectCache.default().shard_bytes)
    if source is None:
        return _uncached(fmt, graph, options), None
    nodes = (graph.legalized or graph.main).all_nodes()
    weights = {x.name: x.literal.array for x in nodes if isinstance(x, Weight)}
    cache = ProgramCache(source, callbacks=callbacks, weights=weights.__getitem__)
    return cache.program_as(fmt, lambda: graph, options, ""), source


def _uncached(fmt: ProgramFormat[P], graph: Graph, options: Options) -> P:
    database = TuningDatabase(fmt.device)
    _tune_once(lambda: graph, options, fmt.target, database, None)
    return _compile(fmt, graph, options, database)


def _tune_once(
    graph: Callable[[], Graph],
    options: Options,
    target: str,
    database: TuningDatabase,
    key: str | None,
) -> None:
    """If the options ask for it, unless the program with this key has been tuned for as long."""
    earlier = key and options.tuning and database.get(key)
    if options.tuning and not (earlier and earlier.seconds >= options.tuning.seconds):
        from tensorweld.compiler.tuning import backend_named, tune_graph

        tune_graph(graph(), options, backend_named(target, options), database)
        if key:
            database.put(key, TuningRecord(None, options.tuning.seconds, False))


def _compile(fmt: ProgramFormat[P], graph: Graph, options: Options, database: TuningDatabase) -> P:
    with compiling(), gc_paused(), database.applied():
        return fmt.lower(graph, options)


def _to_native(graph: Graph, options: Options) -> NativeProgram:
    link_in_background()
    from tensorweld.compiler import pipeline

    def compiled(program: NativeProgram) -> NativeProgram:
        initializers = tuple(map(compiled, program.initializers))
        return replace(program, objects=llvm.objects_of(program), initializers=initializers)

    with CodeGenerator() as llvm:
        return compiled(pipeline.lower(graph, options, None, llvm.start))


_CPU_FORMAT = ProgramFormat(CPU, CPU, _to_native, serialization.to_bytes, serialization.from_bytes)


def _selects_user_rules(options: Options) -> bool:
    if isinstance(options.patterns, tuple) and not all(type(p) is str for p in options.patterns):
        return True
    registry = sys.modules.get("tensorweld.rewrites.rule")  # without it, nobody has made a rule
    if registry is None or not registry.user_rules():
        return False
    from tensorweld.rewrites.selection import select_rules

    stages = select_rules(options.patterns, options.exclude)
    return not all(rule.is_built_in for rules in stages for rule in rules)
