"""A call's module on its way to native code. It is read only on a miss of the disk cache."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.compiler.cache import ProgramCache
from tensorweld.compiler.options import Options
from tensorweld.ir.types import F32, I8, Array, TensorType
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import ir, version
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.serialization import decode_types, encode_types

if TYPE_CHECKING:
    from tensorweld.compiler.auto_guards import Guards
    from tensorweld.ir.module import Destination, Graph

_AFTER_INNERMOST_LOCATION = re.compile(r'(?<=":)(\d+:\d+).*', re.DOTALL)
_EMBEDDED_ELEMENTS = 1 << 14
"""Larger constants are weights: the code does not depend on them, and they stay off the disk."""


class NativeSource:
    """Its guards are numbered as the handler's buffers are: the parameters and the results, and
    then the outcomes that are computed from parameters."""

    def __init__(
        self,
        module: Any,
        entry: str,
        settings: Settings,
        callbacks: Sequence[Callable[..., Any]],
        constants: Mapping[int, Array],
        destinations: tuple[Destination, ...] = (),
    ) -> None:
        """It keeps the module, and marks the weights in it."""
        self._name, self._target = settings.name, settings.target
        self._module, self._entry, self._destinations = module, entry, destinations
        self._constants, self.callbacks = constants, callbacks
        text, weights = _text_and_weights(module)
        self.draws = "stablehlo.rng " in text
        """XLA must neither merge such calls nor move them out of loops."""
        self._cache = ProgramCache(
            text,
            repr((version.__version__, entry, _serialized(constants), destinations)),
            _custom_call_locations(module) if callbacks else "",
            callbacks=callbacks,
            weights=weights.__getitem__,
        )
        params, results = map(decode_types, self._cache.metadata("types", self._types))
        self.param_types = tuple(map(unpacked, params))
        self.result_types = results
        """As the caller has them, which is not `unpacked`."""
        self.buffer_types = self.param_types + tuple(map(unpacked, results))
        self.outcome_types: tuple[TensorType, ...] = ()

    def choose_guards(self) -> list[int]:
        def choose() -> list[Any]:
            return [self._guards.params, encode_types(self._guards.outcomes.result_types)]

        params, outcomes = self._cache.metadata("guards", choose)
        self.outcome_types, first = decode_types(outcomes), len(self.buffer_types)
        return [*params, *range(first, first + len(outcomes))]

    def foreign_calls(self) -> list[str]:
        """The targets of the custom calls that other libraries have registered with XLA."""

        def find() -> list[str]:
            from tensorweld.ir.ops import CustomCall

            if not (calls := [x for x in self._imported.main.all_nodes() if type(x) is CustomCall]):
                return []
            from tensorweld.legalize.calls import is_third_party

            return sorted({call.target for call in calls if is_third_party(call)})

        return list(self._cache.metadata("foreign calls", find))

    def compile(self, options: Options, values: Mapping[int, Array]) -> NativeProgram:
        """The program for these values of some of its guards."""
        if self._target != "cpu":
            from tensorweld.jax.offload import offload_to_device

            return offload_to_device(self.graph(values), self._target, options)
        return self._cache.program(lambda: self.graph(values), options, repr(_serialized(values)))

    def compile_outcomes(self, options: Options) -> NativeProgram:
        """A program whose parameters are all the call's buffers, and which computes the guards."""

        def graph() -> Graph:
            from tensorweld.ir.module import Graph
            from tensorweld.ir.region import Region, parameters

            outcomes, params = self._guards.outcomes, parameters(self.buffer_types)
            return Graph(Region(params, outcomes.inline(*params[: len(outcomes.params)])))

        return self._cache.program(graph, Options(options.numerics), "outcomes")

    def graph(self, values: Mapping[int, Array]) -> Graph:
        graph, first = self._imported, len(self.buffer_types)
        if outcomes := [values[at] for at in sorted(values) if at >= first]:
            graph = self._guards.with_outcomes(graph, outcomes)
        return _specialized(graph, {at: x for at, x in values.items() if at < first})

    def release_graph(self) -> None:
        """It takes far more memory than the module, and is imported again if it is needed."""
        for name in ("_declared", "_imported", "_guards"):
            vars(self).pop(name, None)

    def _types(self) -> list[Any]:
        main = self._declared.main
        return [encode_types(main.param_types), encode_types(main.result_types)]

    @cached_property
    def _declared(self) -> Graph:
        from tensorweld.frontends import stablehlo

        graph = stablehlo.parse(self._module, self._name, self._entry).graph()
        graph = replace(
            graph, name=self._name, callbacks=self.callbacks, destinations=self._destinations
        )
        return _specialized(graph, self._constants)

    @cached_property
    def _imported(self) -> Graph:
        return _with_whole_bytes(self._declared)

    @cached_property
    def _guards(self) -> Guards:
        from tensorweld.compiler.auto_guards import choose_guards

        return choose_guards(self._imported)


def _text_and_weights(module: Any) -> tuple[str, dict[str, Array]]:
    """The text has the weights' names in place of their elements."""
    weights: dict[str, Array] = {}

    def mark(op: Any) -> Any:
        if op.name == "stablehlo.constant" and prod(op.result.type.shape) > _EMBEDDED_ELEMENTS:
            # There are buffers only for NumPy's own real types.
            with contextlib.suppress(BufferError, TypeError, ValueError):
                array = np.asarray(memoryview(value := op.attributes["value"]))
                if not value.is_splat and array.dtype.kind != "c":
                    weights[name := str(len(weights))] = array
                    op.attributes["tensorweld.weight"] = ir.StringAttr.get(name, op.context)
        return ir.WalkResult.ADVANCE

    print_ = partial(module.operation.get_asm, assume_verified=True)
    text = print_(large_elements_limit=_EMBEDDED_ELEMENTS)
    if elided := text.count("__elided__"):
        module.operation.walk(mark)
        text = print_(large_elements_limit=_EMBEDDED_ELEMENTS if elided == len(weights) else None)
    return text, weights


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
