"""A call's module on its way to native code. It is read only on a miss of the disk cache."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorweld.cached import cached_property
from tensorweld.compiler.cache import ProgramCache
from tensorweld.compiler.options import Options
from tensorweld.ir.types import F32, I8, Array, TensorType
from tensorweld.jax.inner_module import InnerModule
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import ir, version
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.serialization import decode_types, encode_types

if TYPE_CHECKING:
    from tensorweld.ir.module import Graph

_AFTER_INNERMOST_LOCATION = re.compile(r'(?<=":)(\d+:\d+).*', re.DOTALL)


class NativeSource:
    def __init__(self, program: InnerModule, settings: Settings) -> None:
        self._name, self._target = settings.name, settings.target
        self._module, self._entry = program.module, program.entry
        self._constants, self._callbacks = program.constants, program.callbacks
        text = program.module.operation.get_asm(assume_verified=True)
        self.draws = "stablehlo.rng " in text
        """XLA must neither merge such calls nor move them out of loops."""
        self._cache = ProgramCache(
            text,
            repr((version.__version__, program.entry, _serialized(program.constants))),
            _custom_call_locations(program.module) if program.callbacks else "",
            callbacks=program.callbacks,
        )
        params, results = map(decode_types, self._cache.metadata("types", self._types))
        self.param_types = tuple(map(unpacked, params))
        self.result_types = results
        """As the caller has them, which is not `unpacked`."""

    def choose_guards(self) -> list[int]:
        def choose() -> tuple[int, ...]:
            from tensorweld.compiler.specialize import choose_guards

            return choose_guards(self._graph({}))

        return list(self._cache.metadata("guards", choose))

    def compile(self, options: Options, values: Mapping[int, Array]) -> NativeProgram:
        """The program for these values of some of its parameters."""
        if self._target != "cpu":
            from tensorweld.jax.offload import offload_to_device

            return offload_to_device(self._graph(values), self._target, options)
        return self._cache.program(lambda: self._graph(values), options, repr(_serialized(values)))

    def _types(self) -> list[Any]:
        main = self._imported.main
        return [encode_types(main.param_types), encode_types(main.result_types)]

    @cached_property
    def _imported(self) -> Graph:
        from tensorweld.frontends import stablehlo

        graph = stablehlo.parse(self._module, self._name, self._entry).graph()
        return _specialized(
            replace(graph, name=self._name, callbacks=self._callbacks), self._constants
        )

    def _graph(self, values: Mapping[int, Array]) -> Graph:
        return _specialized(_with_whole_bytes(self._imported), values)


def _serialized(values: Mapping[int, Array]) -> list[tuple[int, str]]:
    return [(at, value.tobytes().hex()) for at, value in sorted(values.items())]


def _custom_call_locations(module: Any) -> str:
    """A callback's error names its line, which is all that compiled code keeps of locations."""
    locations = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            locations.append(_AFTER_INNERMOST_LOCATION.sub(r"\1", str(op.location)))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return repr(locations)


def _specialized(graph: Graph, values: Mapping[int, Array]) -> Graph:
    from tensorweld.compiler.specialize import specialize

    return specialize(graph, values)


def unpacked(type_: TensorType) -> TensorType:
    """XLA packs several narrow elements in a byte, so they cross the call in a wider type."""
    if type_.dtype.bits >= 8 or type_.dtype.is_bool:
        return type_
    return type_.with_dtype(F32 if type_.dtype.is_float else I8)


def _with_whole_bytes(graph: Graph) -> Graph:
    from tensorweld.ir import ops
    from tensorweld.ir.region import Region, parameters

    main = graph.main
    if all(unpacked(type_) == type_ for type_ in main.param_types + main.result_types):
        return graph
    params = parameters(map(unpacked, main.param_types))
    results = main.inline(*[ops.convert(x, own.dtype) for x, own in zip(params, main.params)])
    widened = tuple(ops.convert(x, unpacked(x.type).dtype) for x in results)
    return replace(graph, main=Region(params, widened))
