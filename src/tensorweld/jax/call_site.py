"""The programs behind one FFI call: a variant for each value of its guards, and the general one."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import jax

from tensorweld.compiler.guards import GuardedCache, Trace, value_guard
from tensorweld.compiler.options import Options
from tensorweld.errors import LimitError, UnsupportedError
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.types import Array
from tensorweld.jax import executables, failures, handler
from tensorweld.jax.native_source import NativeSource, unpacked
from tensorweld.jax.settings import Settings
from tensorweld.jax.triage import Request
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.host_calls import array_at, python_callback
from tensorweld.runtime.once import once
from tensorweld.runtime.process import immortal, link
from tensorweld.runtime.program import LoadedProgram

TARGET = "tensorweld"


class CallSite:
    """The handler finds it by its key for as long as it lives.

    Without guards it is compiled at once. With them nothing is compiled until values are seen,
    so `aliases` is settled beforehand and each variant has to live with it.
    """

    target = TARGET

    def __init__(
        self,
        source: NativeSource,
        options: Options,
        guards: Sequence[int],
        settings: Settings,
        key: int,
    ) -> None:
        self.source, self.key = source, key
        self.stands_for: Request | None = None
        """The module that this call is the whole of, under `enable`."""
        self._options = options
        self._guards = guards
        self._settings = settings
        self._types = source.buffer_types + source.outcome_types
        self._variants: GuardedCache[object] = GuardedCache()
        self._latest: dict[int, Array] = {}
        self._record = handler.SiteRecord(
            owner=id(self),
            param_count=len(source.param_types),
            buffer_count=len(source.buffer_types),
            outcome_count=len(source.outcome_types),
            guards=self._operands(guards),
            latest_stats_number=ctypes.pointer(settings.log.latest_number),
        )
        if source.outcome_types:
            self._outcomes = LoadedProgram(source.compile_outcomes(options), 1)
            self._record.outcomes = ctypes.pointer(self._outcomes.record)
        if guards:
            self.aliases = _pair_by_type(source, options.donate)
        else:
            program = source.compile(options, {})
            self.aliases = program.aliases
            self._variants.lookup((), [], lambda trace: self._load(program, None))
            source.release_graph()
        _handler().register(self, self._record, key)
        executables.register(self)

    def __call__(self) -> None:
        """Only a callable can be tied to an executable's lifetime. No op refers to this one."""

    def __reduce__(self) -> NoReturn:
        name = self._settings.name
        raise UnsupportedError(f"{name}: native code belongs to this process and cannot be stored")

    @gc_paused()
    def add_variant(self, buffers: Any) -> None:
        values = [array_at(buffers[at], self._types[at]).copy() for at in self._guards]

        def compile_(trace: Trace) -> object:
            found = cast(bytes | None, trace.guard(lambda: value_guard(range(len(values)))))
            bound = {} if found is None else dict(zip(self._guards, values))
            self._latest = bound
            return self._load(self._lower(bound), found)

        self._variants.lookup((), values, compile_)

    def analyze(self) -> executables.Analysis:
        """Of the variant that was compiled last, or else of the general program."""
        options = self._options
        if self._guards:
            options = replace(options, donate=tuple(sorted(param for _, param in self.aliases)))
        program, graph = self.source.compile(options, self._latest), self.source.graph(self._latest)
        return executables.analyze(program, graph, options, self._settings.threads)

    def _lower(self, values: dict[int, Array]) -> NativeProgram:
        donate = {param for _, param in self.aliases}
        while True:
            options = replace(self._options, donate=tuple(sorted(donate)))
            program = self.source.compile(options, values)
            unexpected = {param for _, param in set(program.aliases) - set(self.aliases)}
            if not unexpected:
                return program
            donate -= unexpected

    def _load(self, program: NativeProgram, guard_values: bytes | None) -> object:
        """Gives the handler a variant, and returns what must outlive its runs."""
        loaded = LoadedProgram(program, self._settings.threads)
        values = ctypes.create_string_buffer(guard_values or b"")
        variant = handler.Variant(
            program=ctypes.pointer(loaded.record),
            guard_values=ctypes.addressof(values),
            copied=self._operands([at for _, at in set(self.aliases) - set(program.aliases)]),
            stats_number=self._settings.log.add(loaded.stats),
        )
        _handler().publish(self._record, variant, guard_values is None)
        return loaded, values, variant

    def _operands(self, indices: Sequence[int]) -> handler.Operands:
        items = [handler.Operand(at, self._types[at].nbytes) for at in indices]
        return handler.Operands(len(items), (handler.Operand * len(items))(*items))


def _pair_by_type(source: NativeSource, donated: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Give each result the first donated parameter of its type, as JAX does for the module."""
    free: dict[object, list[int]] = {}
    for param in sorted(donated, reverse=True):
        free.setdefault(source.param_types[param], []).append(param)
    results = enumerate(map(unpacked, source.result_types))
    return tuple((at, free[type_].pop()) for at, type_ in results if free.get(type_))


@python_callback
def _add_variant(site: CallSite, _: int, buffers: Any) -> None:
    site.add_variant(buffers)


_library = link(handler.handle, handler.publish, variables=[handler.registry])


class _Handler:
    """The native handler, linked and made known to XLA."""

    def __init__(self) -> None:
        library = _library()
        site, variant = ctypes.POINTER(handler.SiteRecord), ctypes.POINTER(handler.Variant)
        signature = ctypes.CFUNCTYPE(None, site, variant, ctypes.c_int64)
        self.publish = signature(library.address("publish"))
        self._slots = immortal(handler.RegistryEntry * handler.MAX_SITES)
        self._lock = threading.Lock()
        registry = handler.Registry.from_address(library.address(handler.registry.name))
        registry.slots = self._slots
        registry.owner = id(failures.recent)
        registry.add_variant = _add_variant
        registry.describe_failure = failures.describe_failure
        registry.stopped_message = b"tensorweld: a signal, such as Ctrl-C, stopped this computation"
        function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library.address("handle"))
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(function), platform="cpu")

    def register(self, site: CallSite, record: handler.SiteRecord, key: int) -> None:
        slots = (self._slots[(key + probe) % handler.MAX_SITES] for probe in range(handler.PROBES))
        with self._lock:
            slot = next((slot for slot in slots if not slot.key), None)
            if slot is None:
                raise LimitError(
                    f"too many compiled functions are alive: {handler.MAX_SITES} is the limit"
                )
            slot.site, slot.key = ctypes.addressof(record), key
        weakref.finalize(site, setattr, slot, "key", 0).atexit = False


_handler = once(_Handler)
