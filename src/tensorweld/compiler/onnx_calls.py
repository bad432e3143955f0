"""Calls an ONNX model, whose graph may wait for its inputs' shapes, structure or values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorweld.compiler.arguments import as_array
from tensorweld.compiler.executable import Executable, Guards, Variants
from tensorweld.compiler.questions import DecisionTree, Walk
from tensorweld.compiler.targets import Runner
from tensorweld.errors import ArgumentError, ShapeError
from tensorweld.frontends.onnx.items import leaves, map_leaves, with_leaves
from tensorweld.frontends.stablehlo.syntax import OPEN
from tensorweld.ir.module import Graph
from tensorweld.ir.types import Array, TensorType, dtype_of
from tensorweld.runtime.abi import Stats

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import Program
    from tensorweld.frontends.onnx.signature import Port
    from tensorweld.frontends.stages import Ask


class _Code(NamedTuple):
    variants: Variants
    operands: tuple[int, ...]
    outputs: tuple[Any, ...] | None
    """Their structure, unless they are all tensors."""


class ModelExecutable(Executable):
    """A sequence is a list of arrays, and an empty optional is None."""

    def __init__(
        self,
        program: Program,
        guards: Guards,
        compile_: Callable[[Graph], Runner],
        compile_question: Callable[[Graph], Runner],
        is_staged: bool = True,
    ) -> None:
        """Unless it `is_staged`, the last graph repeats the work of the questions."""
        self._model, self._guards, self._compile = program, guards, compile_
        self._program, self._types, self._is_staged = program, program.param_types, is_staged
        self._tree: DecisionTree[_Code] = DecisionTree(compile_question)
        self._dtypes = [None if port.wrappers else port.type.dtype.numpy for port in program.inputs]
        self._static, self._latest = None, None
        self._questions: Sequence[Runner] = ()
        if program.static:
            _, code = self._walk(program.param_names, program.param_types, [])
            self._static = code.variants
            self._latest = None if self._static.guards else self._static.runner()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if len(arguments) != len(self._types):
            raise self._miscounted(len(arguments))
        self._model.module.weights.check_unchanged()
        names = self._model.param_names
        for x, dtype in zip(arguments, self._dtypes):
            if not (type(x) is np.ndarray and x.dtype is dtype and _is_dense(x)):
                break
        else:  # Shapes that have been seen before have been checked.
            walk = Walk((names, tuple([x.shape for x in arguments])), arguments)
            if code := self._tree.find(walk):
                return self._finish(walk, code)
        return self.run(dict(zip(names, arguments)))

    def run(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        """`feeds` has every input in order, and then the initializers that it overrides."""
        self._model.module.weights.check_unchanged()
        given = tuple(_checked(self._model.ports[name], x) for name, x in feeds.items())
        types = map_leaves(given, lambda x: TensorType(x.shape, dtype_of(x.dtype)))
        return self._finish(*self._walk(tuple(feeds), types, leaves(given)))

    @property
    def stats(self) -> Stats:
        """Of all the code that the latest call ran."""
        parts = [super().stats, *(question.stats for question in self._questions)]
        return Stats(*map(sum, zip(*map(dataclasses.astuple, parts))))

    def _finish(self, walk: Walk, code: _Code) -> tuple[Any, ...]:
        arrays = [walk.arrays[at] for at in code.operands] if walk.runners else walk.arrays
        self._latest = runner = code.variants.runner(arrays)
        self._questions = walk.runners
        results = runner.run(*arrays)
        if code.outputs is None:
            return results
        return tuple(map(_listed, with_leaves(code.outputs, results)))

    def _walk(self, names: tuple[str, ...], types: Any, arrays: list[Array]) -> tuple[Walk, _Code]:
        def build(ask: Ask) -> _Code:
            is_declared = (names, types) == (self._model.param_names, self._types)
            try:
                lowered = self._model.static if is_declared else None
                lowered = lowered or self._model.lower(
                    dict(zip(names, types)), ask, self._is_staged
                )
            except ShapeError as error:
                given = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, types))
                raise ArgumentError(f"{error}; the inputs were {given}") from None
            are_tensors = all(output is True for output in lowered.outputs)
            variants = Variants(lowered.graph, self._guards, self._compile)
            return _Code(variants, lowered.operands, None if are_tensors else lowered.outputs)

        is_flat = all(isinstance(type_, TensorType) for type_ in types)
        walk = Walk((names, tuple(type_.shape for type_ in types) if is_flat else (types,)), arrays)
        return walk, self._tree.code(walk, build)


def _is_dense(x: Array) -> bool:
    return x.flags.c_contiguous and x.flags.aligned


def _checked(port: Port, given: Any, depth: int = 0) -> Any:
    name = f"input {port.name!r}"
    if depth == len(port.wrappers):
        if port.dims is not None:
            return as_array(given, port.type, name)
        rank = getattr(given, "ndim", None)
        rank = np.array(given, object).ndim if rank is None else rank
        return as_array(given, port.type.with_shape([OPEN] * rank), name)
    if port.wrappers[depth] == "optional":
        return None if given is None else _checked(port, given, depth + 1)
    if not isinstance(given, list | tuple):
        raise ArgumentError(f"{name} is {port.spelled}: pass a list, not {type(given).__name__}")
    # The shape that a sequence declares binds none of its elements in ONNX Runtime.
    return tuple(_checked(port._replace(dims=None), part, depth + 1) for part in given)


def _listed(output: Any) -> Any:
    return list(map(_listed, output)) if isinstance(output, tuple) else output
