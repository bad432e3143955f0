"""`tensorweld.jit`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import jax

from tensorweld.compiler.options import Options
from tensorweld.errors import ArgumentError
from tensorweld.jax import failures
from tensorweld.jax.arguments import (
    NEVER_SWAPPED,
    ArgumentSelection,
    Call,
    check_positions,
    in_native_byte_order,
)
from tensorweld.jax.lowering import register_lowering
from tensorweld.jax.settings import Settings
from tensorweld.jax.staging import Stager
from tensorweld.jax.tracing import TracedCall, traced_call
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.host import thread_count
from tensorweld.tuning.requests import requested

if TYPE_CHECKING:
    from tensorweld.rewrites.rule import Rule

register_lowering()


class Jitted:
    """A function compiled by tensorweld. It is used like the result of `jax.jit`."""

    def __init__(self, stager: Stager, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, stager.function, updated=())
        self._options = options
        self._stager = stager
        self._general = stager.jit()
        self._start_afresh()

    def _start_afresh(self) -> None:
        stager, settings = self._stager, self._stager.settings
        self._call = self._general
        if not settings.native and (settings.chooses_guards or stager.specialized):
            from tensorweld.jax.xla_variants import XlaVariants  # it loads the compiler

            self._call = XlaVariants(stager, self._general)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not NEVER_SWAPPED.issuperset(map(type, args)):
            args, kwargs = in_native_byte_order((args, kwargs))
        try:
            return self._call(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            failure = failures.original(error)
            if failure is None:
                raise
        raise failure

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has lost its name to this object, which is then stored by name."""
        name = getattr(self, "__qualname__", "")
        if (
            self.__module__ != "__main__"
            and getattr(sys.modules.get(self.__module__), name, 0) is self
        ):
            return name
        return functools.partial(jit, **self._options), (self._stager.function,)

    def __repr__(self) -> str:
        return f"<tensorweld.jit of {self._stager.function!r}>"

    @property
    def stats(self) -> Stats | None:
        """Counts for the native program that last ran or was compiled, if there is one."""
        return self._stager.settings.log.latest

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._general.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._general.lower(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._general.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._general.clear_cache()
        self._start_afresh()


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    backend: Literal["cpu", "xla"] | None = None,
    target: str = "cpu",
    numerics: str = "default",
    threads: int | None = None,
    patterns: str | Iterable[str | Rule] | None = None,
    exclude: str | Iterable[str] = (),
    specialize_argnums: int | Iterable[int] | Literal["auto"] | None = "auto",
    tune: bool | float = False,
    **jit_options: Any,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compile a JAX function. Without one, return a decorator that does.

    Args:
        backend: "cpu", the default, runs native code. "xla" runs our rewrites and then XLA, on
            whatever device JAX has.
        target: Where our own code runs: "cpu", "opencl", "cuda" or "hip". JAX's arrays stay on
            the CPU, so a call copies them to a GPU and back.
        numerics: "default", "strict" or "fast".
        threads: How many native code may use. The default is TENSORWELD_THREADS, or every core.
        patterns: The rewrite rules to run, if not the default set.
        exclude: Rewrite rules not to run.
        specialize_argnums: The arguments whose values to compile for. "auto" picks the integer
            and boolean scalars that bound a mask or choose a branch, and () picks none.
        tune: Measure schedules before compiling, for this many seconds if it is a number.
        **jit_options: Those of `jax.jit`, such as `static_argnums` and `donate_argnums`.
    """
    if backend not in (None, "cpu", "xla"):
        raise ArgumentError(f'backend must be "cpu" or "xla", not {backend!r}')
    if target != "cpu":
        from tensorweld.jax.offload import check_target

        check_target(target, backend)
    options = Options.checked(numerics, patterns, exclude)
    count = None if threads is None else thread_count(threads)
    options = replace(options, tuning=requested(tune, count))
    if options.tuning and backend == "xla":
        raise ArgumentError('tune needs native code: with backend="xla", XLA picks the schedules')
    automatic = isinstance(specialize_argnums, str) and specialize_argnums == "auto"

    def decorate(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {function!r}")
        option = "specialize_argnums"
        specialized = ArgumentSelection.of(
            function, option, None if automatic else specialize_argnums
        )
        check_positions(function, option, specialized)
        name = getattr(function, "__name__", type(function).__name__)
        settings = Settings(name, options, backend != "xla", count, automatic, target)
        given = {
            "backend": backend,
            "target": target,
            "numerics": numerics,
            "threads": count,
            "tune": tune,
            "patterns": options.patterns,
            "exclude": options.exclude,
            option: "auto" if automatic else tuple(specialized.positions),
        }
        return Jitted(Stager(function, settings, specialized, jit_options), given | jit_options)

    return decorate if fun is None else decorate(fun)


def trace_call(function: Callable[..., Any], call: Call) -> TracedCall:
    """With the options of the `jit` that the function came from, or else the default ones."""
    return traced_call((function if isinstance(function, Jitted) else jit(function))._stager, call)
