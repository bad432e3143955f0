"""`optimize`: StableHLO in, better StableHLO out."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorweld.compiler import inlining
from tensorweld.compiler.module import Module, as_stablehlo
from tensorweld.compiler.options import Options, numerics_named
from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends import stablehlo
from tensorweld.frontends.arguments import as_constant, checked_position
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.stablehlo.portable import attribute_entries, import_function
from tensorweld.frontends.stablehlo.program import StablehloProgram, is_module_text
from tensorweld.frontends.stablehlo.syntax import Function
from tensorweld.fusion.accumulators import widen_for_xla
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.mlir_syntax import mlir_name
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.printing import Signature, print_function
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.rule import Rule
from tensorweld.rewrites.selection import select_rules
from tensorweld.runtime.forks import no_fork

_SYMBOL = re.compile(r'@([\w$.]+|"[^"]*")')
_SIGNATURE_ATTRIBUTES = ("sym_name", "sym_visibility", "function_type", "arg_attrs", "res_attrs")


@gc_paused()
@no_fork()
def optimize(
    module: Module,
    patterns: str | Iterable[str | Rule] | None = None,
    exclude: str | Iterable[str] = (),
    specialize: Mapping[int, ArrayLike] | None = None,
    *,
    shapes: Mapping[str, int | Iterable[int]] | None = None,
    numerics: Numerics | str = Numerics.DEFAULT,
    report: Report | None = None,
) -> Module:
    """Rewrite a module. The entry function of the result is its public `@main`.

    `patterns` selects rules, as a list (`"slice_slice<16>;iota_simplify(1024)"`) or a transform
    script, and `exclude` leaves some out. `specialize` maps positions of arguments to values;
    those arguments leave the signature. `shapes` fixes an ONNX model's dynamic dimensions, by the
    name of an input or of a dimension. `report` is filled in with what the rules did.
    """
    if not isinstance(module, Module):
        raise ArgumentError(
            f"optimize takes a Module from parse or load, not {type(module).__name__}"
        )
    numerics = numerics_named(numerics)
    if not isinstance(report, Report | None):
        raise ArgumentError(f"report must be a Report to fill in, not {type(report).__name__}")
    if not isinstance(specialize, Mapping | None):
        raise ArgumentError("specialize maps the positions of arguments to values, as in {3: 4}")
    specialized, specialize = module.program.specialized(_shapes(shapes or {}), specialize or {})
    program, report = as_stablehlo(specialized, numerics), report or Report()
    job = _job(program, specialize, select_rules(patterns, exclude), numerics)
    outcome = _best_outcome(job._replace(trace=report.trace))
    report.add(outcome.report)
    return Module(stablehlo.parse(outcome.text, program.module.file))


@gc_paused()
@no_fork()
def optimize_for_xla(
    program: StablehloProgram, options: Options, values: Mapping[int, ArrayLike], has_f64: bool
) -> StablehloProgram:
    """As `optimize`, for a program that XLA will run: it also widens long accumulations."""
    job = _job(program, values, select_rules(options.patterns, options.exclude), options.numerics)
    finish = partial(widen_for_xla, numerics=options.numerics, has_f64=has_f64)
    return stablehlo.parse(_best_outcome(job._replace(finish=finish)).text, program.module.file)


def _job(
    program: StablehloProgram,
    values: Mapping[int, ArrayLike],
    phases: list[list[Rule]],
    numerics: Numerics,
) -> _Job:
    source = program.module.with_exact_types()
    return _Job(
        source,
        source.functions_as_written[program.entry.name] if program.entry else None,
        _constants(program, source, values),
        phases,
        numerics,
        ["" if re.fullmatch(r"arg\d+", name) else name for name in program.written_names],
    )


def _shapes(shapes: Mapping[str, int | Iterable[int]]) -> dict[str, Shape]:
    try:
        listed = {name: np.atleast_1d(np.array(x, object)) for name, x in shapes.items()}
        fixed = {name: tuple(map(operator.index, extents)) for name, extents in listed.items()}
    except (AttributeError, TypeError, ValueError):
        fixed = {"": (-1,)}
    if any(extent < 0 for shape in fixed.values() for extent in shape):
        raise ArgumentError("shapes maps names to extents, as in {'x': (1, 3), 'batch': 1}")
    return fixed


def _constants(
    program: StablehloProgram, source: MlirModule, values: Mapping[int, ArrayLike]
) -> dict[int, Array]:
    constants = {}
    for position, value in values.items():
        declared = (source.functions_as_written[program.main.name].body or program.body).param_types
        type_ = declared[checked_position(position, len(declared))]
        if not isinstance(type_, TensorType):
            raise ArgumentError(f"cannot specialize argument {position}: it is not a plain tensor")
        constants[int(position)] = as_constant(value, type_, position)
    return constants


class _Job(NamedTuple):
    module: MlirModule
    entry: Function | None
    constants: Mapping[int, Array]
    phases: list[list[Rule]]
    numerics: Numerics
    param_names: list[str]
    trace: bool = False
    finish: Callable[[Region], Region] = lambda region: region


@dataclass
class _Outcome:
    report: Report
    text: str = ""
    op_count: int = 0
    changes: list[tuple[Region, Region]] = field(default_factory=list)
    """Each function that was rewritten, before and after."""


def _best_outcome(job: _Job) -> _Outcome:
    """Inlining lets rules match across calls. Code growth is accepted only if it saves work."""
    functions = job.module.functions_as_written
    calls = inlining.plan_inlining(functions)
    if not calls.costly or calls.may_inline_all:
        inlined = _optimize_module(job, calls.no_inline)
        small = inlined.op_count <= calls.op_count
        if not calls.costly or small or inlining.saves_work(inlined.changes):
            return inlined
    return _optimize_module(job, calls.no_inline | calls.costly)


def _optimize_module(job: _Job, kept_calls: frozenset[str]) -> _Outcome:
    """The entry, the public functions, and every function that their text still names."""
    module, outcome = job.module, _Outcome(Report(job.trace))
    functions = module.functions_as_written
    parts = [_optimize_declaration(job, text, outcome) for text in module.declarations]
    waiting = {mlir_name(name): function for name, function in functions.items()}
    if job.entry and job.entry.name != "main" and "main" in functions:
        del waiting["main"]  # Its name goes to the function that was chosen instead.
    if job.entry:
        parts.append(_optimize_function(job, job.entry, kept_calls, outcome, is_entry=True))
        waiting.pop("main", None)
    others = [f for f in waiting.values() if f.is_public and f is not job.entry]
    wanted = [mlir_name(function.name) for function in reversed(others)]
    wanted += _SYMBOL.findall("\n".join([attribute_entries(module.attributes), *parts]))
    while wanted:
        if function := waiting.pop(wanted.pop(), None):
            parts.append(_optimize_function(job, function, kept_calls, outcome, is_entry=False))
            wanted += _SYMBOL.findall(parts[-1])
    body = "\n".join(parts)
    resources = module.resource_section if "dense_resource<" in body else ""
    attributes = attribute_entries(module.attributes)
    outcome.text = f'"builtin.module"() ({{\n{body}\n}}) {{{attributes}}} : () -> (){resources}'
    return outcome


def _optimize_declaration(job: _Job, text: str, outcome: _Outcome) -> str:
    """A module inside another has its own functions, and no entry."""
    if not is_module_text(text) or "dense_resource<" in text:
        return text
    nested = _best_outcome(
        job._replace(
            module=MlirModule(text.encode(), job.module.file).with_exact_types(), entry=None
        )
    )
    outcome.report.add(nested.report)
    return nested.text


def _optimize_function(
    job: _Job, function: Function, kept_calls: frozenset[str], outcome: _Outcome, is_entry: bool
) -> str:
    constants = job.constants if is_entry else {}
    functions = job.module.functions_as_written
    try:
        before = import_function(functions, function.name, kept_calls, constants, is_entry)
    except UnsupportedError:
        if constants:
            raise
        text = job.module.function_text(function.name)
        header = re.compile(rf"func\.func (\w+ )?{_SYMBOL.pattern}")
        return header.sub("func.func public @main", text, count=1) if is_entry else text
    after = before
    for rules in () if inlining.DISABLE_OPTS in function.attributes else job.phases:
        after = rewrite(after, rules, job.numerics, report=outcome.report)
    signature = _signature(function, constants)
    if is_entry:
        kept = [name for at, name in enumerate(job.param_names) if at not in constants]
        signature = replace(signature, name="main", visibility="public", param_names=kept)
    printed = print_function(job.finish(after), signature)
    outcome.op_count += printed.op_count
    outcome.changes.append((before, after))
    return printed.text


def _signature(function: Function, constants: Mapping[int, Array]) -> Signature:
    attributes = function.attributes
    of_params, of_results = (
        attributes[name].parts if name in attributes else [] for name in ("arg_attrs", "res_attrs")
    )
    return Signature(
        function.name,
        "public" if function.is_public else "private",
        attribute_entries(attributes, _SIGNATURE_ATTRIBUTES),
        [text for at, text in enumerate(of_params) if at not in constants],
        of_results,
    )
