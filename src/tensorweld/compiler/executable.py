"""`compile` and what it returns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tensorweld.compiler.arguments import as_array
from tensorweld.compiler.module import AnyProgram, Module
from tensorweld.compiler.options import MAX_VARIANTS, Options
from tensorweld.compiler.specialize import choose_guards, specialize
from tensorweld.compiler.targets import Runner, Target, build, target_named
from tensorweld.errors import ArgumentError, ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo.syntax import is_static
from tensorweld.ir.module import Graph
from tensorweld.ir.ops.random import Seeds
from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.forks import no_fork
from tensorweld.runtime.host import thread_count
from tensorweld.tuning.requests import Request, requested

if TYPE_CHECKING:
    from tensorweld.frontends.linalg.program import Program as LinalgProgram
    from tensorweld.frontends.stablehlo.program import Program

_KEPT_SHAPES = 64

Guards = tuple[int, ...] | Literal["auto"]
"""The arguments whose values choose a variant."""


class Variants:
    """The code for one set of shapes: a few variants for the values of its guards, and general."""

    def __init__(self, graph: Graph, guards: Guards, compile_: Callable[[Graph], Runner]) -> None:
        self.guards = choose_guards(graph) if guards == "auto" else guards
        self._graph, self._compile = graph, compile_
        self._runners: dict[tuple[bytes, ...], Runner] = {}
        self._lock = threading.Lock()

    def runner(self, arrays: list[Array] | None = None) -> Runner:
        """The code for these arguments, or without them the general code."""
        key = tuple(arrays[at].tobytes() for at in self.guards) if arrays and self.guards else ()
        if key not in self._runners and len(self._runners) - (() in self._runners) >= MAX_VARIANTS:
            key = ()
        if key not in self._runners:
            with no_fork(), self._lock:
                if key not in self._runners:
                    bound = {at: arrays[at] for at in self.guards} if arrays and key else {}
                    self._runners[key] = self._compile(specialize(self._graph, bound))
        return self._runners[key]


class Executable:
    """A compiled program. Call it with one array for each parameter, from any number of threads.

    A program with open dimensions is compiled for each new set of shapes, when it is called.
    """

    _program: AnyProgram

    def __init__(
        self, program: Program | LinalgProgram, guards: Guards, compile_: Callable[[Graph], Runner]
    ):
        self._program, self._guards, self._compile = program, guards, compile_
        self._types = program.param_types
        # An open shape is checked once, when the program is imported for it.
        self._exact = [(t.shape if is_static(t) else None, t.dtype.numpy) for t in self._types]
        self._variants_for = functools.lru_cache(_KEPT_SHAPES)(self._import)
        self._static = Variants(program.graph(), guards, compile_) if program.is_static else None
        self._latest = self._static.runner() if self._static and not self._static.guards else None

    def __repr__(self) -> str:
        return f"<tensorweld.Executable @{self._program.main.name}>"

    def __call__(self, *arguments: Any) -> tuple[Array, ...]:
        if len(arguments) != len(self._types):
            raise self._miscounted(len(arguments))
        arrays = list(arguments)
        for at, (shape, dtype) in enumerate(self._exact):
            x = arrays[at]
            is_ready = type(x) is np.ndarray and x.dtype is dtype and x.flags.carray
            if not is_ready or (x.shape != shape and shape is not None):
                arrays[at] = as_array(x, self._types[at], self._name(at))
        variants = self._static or self._variants_for(tuple(array.shape for array in arrays))
        self._latest = runner = variants.runner(arrays)
        return runner.run(*arrays)

    @property
    def stats(self) -> Stats:
        """Kernels, allocations, copies, scratch bytes and host calls, of the latest call's code."""
        if self._latest:
            return self._latest.stats
        if self._static:
            return self._static.runner().stats
        raise ArgumentError(
            "the program has open or sparse tensors, so it has no stats until it is called"
        )

    def _miscounted(self, count: int) -> ArgumentError:
        wanted = f"{len(self._types)} argument{'s' * (len(self._types) != 1)}"
        return ArgumentError(f"@{self._program.main.name} takes {wanted}, not {count}")

    def _name(self, at: int) -> str:
        name = self._program.param_names[at]
        known_as = "" if name == f"arg{at}" else f" ({name})"
        return f"argument {at}{known_as} of @{self._program.main.name}"

    @no_fork()
    def _import(self, shapes: tuple[Shape, ...]) -> Variants:
        types = [declared.with_shape(shape) for declared, shape in zip(self._types, shapes)]
        try:
            return Variants(self._program.graph(types), self._guards, self._compile)
        except ShapeError as error:
            raise ArgumentError(f"arguments of the types {types} do not fit: {error}") from None


class _BindingExecutable(Executable):
    """For linalg whose graph waits for the arguments: their shapes, entries or values."""

    def __init__(self, program: LinalgProgram, guards: Guards, compile_: Callable[[Graph], Runner]):
        from tensorweld.compiler.binding import Binder  # SciPy loads only for these programs.

        super().__init__(program, guards, compile_)
        self._binder, self._names = Binder(program), list(map(self._name, range(len(self._types))))
        self._variants = functools.lru_cache(_KEPT_SHAPES)(lambda g: Variants(g, guards, compile_))

    def __call__(self, *arguments: Any) -> tuple[Array, ...]:
        if len(arguments) != len(self._types):
            raise self._miscounted(len(arguments))
        binding = self._binder.bind(arguments, self._names)
        self._latest = runner = self._variants(binding.graph).runner(binding.arrays)
        return binding.results(runner.run(*binding.arrays))


def compile(
    module: Module,
    target: str = "cpu",
    threads: int | None = None,
    donate: int | Iterable[int] = (),
    tune: bool | float = False,
    *,
    numerics: str = "default",
    patterns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    specialize_argnums: int | Iterable[int] | Literal["auto"] = (),
    checked: bool = False,
) -> Executable:
    """Optimize a module and compile it to native code.

    The target "reference" runs it on the NumPy interpreter instead, with no rewrites. The program
    may overwrite the arguments in `donate`. It is compiled again for each new value of those in
    `specialize_argnums`, a few times at most; further values share general code. `checked`
    tests every load and store, and raises `CheckError` on one that is not sound. With `tune`, which
    may be a number of seconds, schedules are first measured, and the best are remembered.
    """
    if not isinstance(module, Module):
        raise ArgumentError(
            f"compile takes a Module from parse or load, not {type(module).__name__}"
        )
    chosen = target_named(target, checked)
    if (tuning := requested(tune, threads)) and target == "reference":
        raise ArgumentError("the target 'reference' is an interpreter: it has no schedules to tune")
    choices = threads, donate, numerics, patterns, exclude, specialize_argnums
    return compile_for(module, chosen, *choices, tuning=tuning)


@no_fork()
def compile_for(
    module: Module,
    target: Target,
    threads: int | None = None,
    donate: int | Iterable[int] = (),
    numerics: str = "default",
    patterns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    specialize_argnums: int | Iterable[int] | Literal["auto"] = (),
    questions_on: Target | None = None,
    tuning: Request | None = None,
    entropy: int | None = None,
) -> Executable:
    """With `questions_on`, that target finds the shapes that depend on data, and `target` gets the
    whole program as one graph. `entropy` makes unseeded random ops repeat their draws."""
    count = len(module.program.param_types)
    options = Options.checked(numerics, patterns, exclude, _positions(donate, count, "donate"))
    options = replace(options, tuning=tuning, keeps_subnormals=module.program.format != "stablehlo")
    is_auto = isinstance(specialize_argnums, str) and specialize_argnums == "auto"
    guards: Guards = (
        "auto" if is_auto else _positions(specialize_argnums, count, "specialize_argnums")
    )
    compile_ = functools.partial(
        build, target=target, options=options, threads=thread_count(threads), seeds=Seeds(entropy)
    )
    if module.program.format == "onnx":
        from tensorweld.compiler.onnx_calls import ModelExecutable

        if (options.donate or guards) and any(port.wrappers for port in module.program.inputs):
            raise UnsupportedError("donate and specialize_argnums need inputs that are all tensors")
        kept = replace(options, donate=(), tuning=None)
        ask = functools.partial(compile_, target=questions_on or target, options=kept)
        return ModelExecutable(module.program, guards, compile_, ask, questions_on is None)
    if module.program.format == "stablehlo":
        return Executable(module.program, guards, compile_)
    program = module.program.under(options.numerics)
    return (Executable if program.is_static else _BindingExecutable)(program, guards, compile_)


def _positions(given: Any, count: int, option: str) -> tuple[int, ...]:
    """Argument positions, which count from the end if they are negative."""
    positions = set()
    for at in given if np.iterable(given) and not isinstance(given, str) else [given]:
        if isinstance(at, bool) or not isinstance(at, Integral) or not -count <= int(at) < count:
            raise ArgumentError(f"{option}: {at!r} is not the position of one of {count} arguments")
        positions.add(int(at) % count)
    return tuple(sorted(positions))
