"""The primitive as rewritten StableHLO, for XLA to compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.compiler.optimize import optimize_for_xla
from tensorweld.frontends import stablehlo
from tensorweld.jax.inner_module import InnerModule
from tensorweld.jax.settings import Settings
from tensorweld.jax_compat import func, ir, mlir

_WITH_F64 = frozenset(["cpu", "cuda", "rocm"])


def call_rewritten(program: InnerModule, settings: Settings) -> Sequence[Any]:
    options, context = settings.options, program.ctx.module_context
    source = stablehlo.parse(program.module, settings.name, program.entry)
    has_f64 = _WITH_F64.issuperset(context.platforms)
    rewritten = optimize_for_xla(source, options, program.constants, has_f64)
    module = ir.Module.parse(rewritten.module.bytecode())
    result_types = ir.SymbolTable(module.operation)["main"].type.results
    name = mlir.merge_mlir_modules(context.module, "rewritten", module, context.symbol_table)
    operands = [x for at, x in enumerate(program.operands) if at not in program.constants]
    return list(func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), operands).results)
