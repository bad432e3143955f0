"""`tensorweld.verify`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tensorweld.compiler.module import Module
from tensorweld.compiler.targets import target_named
from tensorweld.diagnose.api import OPTIONS
from tensorweld.diagnose.faults.comparison import Tolerance
from tensorweld.diagnose.faults.invocations import Invocation
from tensorweld.diagnose.faults.verification import REFERENCES, Verification
from tensorweld.diagnose.faults.verifier import Verifier, peer_named
from tensorweld.diagnose.sample_inputs import passing_checks, sample_argument
from tensorweld.errors import ArgumentError
from tensorweld.files import keeping_inputs, note_input
from tensorweld.frontends import stablehlo
from tensorweld.frontends.declared import describe, is_static

_OTHER_NAMES = {"reference": "interpreter", "ort": "onnxruntime"}


def verify(
    program: Any,
    /,
    *args: Any,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    seed: int = 0,
    against: str = "interpreter",
    target: str | None = None,
    checked: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    bisect: bool = False,
    reduce: bool | str | os.PathLike[str] = False,
    dump_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] = lambda message: None,
    **options: Any,
) -> Verification:
    """Compile a program, run it, and compare its results with a reference's.

    The program is a `Module` or a JAX function. Its arguments follow it, or are in `inputs` by
    position or by name; those that a `Module` lacks are random. `against` is "interpreter", "xla"
    or "onnxruntime". If the results are wrong, `bisect` finds the decision at fault, and `reduce`
    writes a minimal program into that folder, or into `reduced`. `options` are those of `compile`.
    The target is by default that of a function from `jit`, and otherwise "cpu".
    """
    if unknown := sorted(set(options).difference(OPTIONS)):
        raise ArgumentError(f"verify has no option {unknown[0]!r}")
    if not isinstance(against, str) or _OTHER_NAMES.get(against, against) not in REFERENCES:
        raise ArgumentError(f"against must be one of {list(REFERENCES)}, not {against!r}")
    against = _OTHER_NAMES.get(against, against)
    for name, bound in ("rtol", rtol), ("atol", atol):
        if bound is not None and not (isinstance(bound, Real) and 0 <= bound < math.inf):
            raise ArgumentError(f"{name} must be a number of at least 0, not {bound!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise ArgumentError(f"the seed must be a whole number of at least 0, not {seed!r}")
    if not isinstance(inputs, Mapping | list | tuple | None) or (
        args and isinstance(inputs, Sequence)
    ):
        raise ArgumentError("inputs takes all the arguments as a list, or some as a dict by name")
    named = inputs if isinstance(inputs, Mapping) else {}
    args = tuple(inputs) if isinstance(inputs, Sequence) else args

    if isinstance(program, Module):
        invocation = Invocation(program, _arguments(program, args, named, seed))
    elif callable(program):
        invocation = _function_invocation(program, args, named, seed)
    else:
        wanted = "a Module from parse or load, or a JAX function"
        raise ArgumentError(f"verify takes {wanted}, not {type(program).__name__}")
    target = invocation.target if target is None else target
    target_named(target, checked)
    if (target, against) == ("reference", "interpreter"):
        raise ArgumentError("the target 'reference' is the interpreter: compare it with another")
    # An iterator of options would be spent by the first of several compilations.
    options = {k: tuple(x) if _is_iterator(x) else x for k, x in options.items()}
    invocation = replace(
        invocation,
        choices={**invocation.choices, **options},
        target=target,
        checked=checked,
        tolerance=Tolerance(rtol, atol),
        peer=peer_named(against),
    )
    reduce_to = _folder("reduced" if reduce is True else reduce or None, "reduce")
    settings = against, bisect, reduce_to, _folder(dump_dir, "dump_dir"), progress

    def run(*arguments: Any) -> Verification:
        return Verifier(replace(invocation, arguments=arguments), *settings).run()

    with keeping_inputs():
        if not isinstance(program, Module):
            return run(*invocation.arguments)
        note_input(program.program.module.file)
        names = program.program.param_names[: len(invocation.arguments)]
        made_up = [at for at, name in enumerate(names) if at >= len(args) and name not in named]
        return passing_checks(run, invocation.arguments, made_up)


def _is_iterator(x: object) -> bool:
    return isinstance(x, Iterable) and iter(x) is x


def _folder(path: object, option: str) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{option} takes the path of a folder, not {path!r}")
    if os.path.exists(path) and not os.path.isdir(path):
        raise ArgumentError(f"cannot write into {path}: it is not a folder")
    return Path(path)


def _arguments(
    module: Module, args: Sequence[Any], named: Mapping[str, Any], seed: int
) -> list[Any]:
    program = module.program
    names, types = program.param_names, program.param_types
    if args and not named:
        return list(args)  # The executable checks their number.
    if unknown := [name for name in named if name not in names[len(args) :]]:
        left = ", ".join(names[len(args) :]) or "none"
        raise ArgumentError(f"there is no argument {unknown[0]!r} to give, only: {left}")
    arguments = list(args)
    for at, (name, type_) in list(enumerate(zip(names, types)))[len(args) :]:
        if name in named:
            arguments.append(named[name])
        elif is_static(type_):
            arguments.append(sample_argument(name, type_, seed, at, at in program.sparse_params))
        else:
            raise ArgumentError(f"{name} is {describe(type_)}: pass an array to fix its shape")
    return arguments


def _function_invocation(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], seed: int
) -> Invocation:
    from tensorweld.jax.api import trace_call  # JAX loads only for a function.

    call = trace_call(function, (tuple(args), dict(kwargs)))
    settings = call.settings
    program = stablehlo.parse(call.module, settings.name)
    count, arguments = len(program.param_types), []
    for at, type_ in enumerate(program.param_types):
        value = call.value(at - count)
        if value is None:
            value = sample_argument(program.param_names[at], type_, seed, at)
        arguments.append(value.astype(type_.dtype.numpy))  # Python's numbers are 64 bits wide.
    options = settings.options
    choices = {
        "threads": settings.threads,
        "donate": sorted(set(call.donated).difference(call.specialized)),
        "numerics": options.numerics,
        "patterns": options.patterns,
        "exclude": options.exclude,
        "specialize_argnums": call.specialized or ("auto" if settings.chooses_guards else ()),
    }
    return Invocation(
        Module(program), arguments, choices, settings.target, callbacks=call.callbacks
    )
