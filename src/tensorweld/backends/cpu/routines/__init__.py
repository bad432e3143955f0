"""Generated code for the `Routine` ops, whose loops depend on their data or on each other."""

from __future__ import annotations

from tensorweld.backends.cpu import tasks
from tensorweld.backends.cpu.builder import ModuleBuilder

# Importing a module registers its routines.
from tensorweld.backends.cpu.routines import factorizations, gram, segments  # noqa: F401
from tensorweld.backends.cpu.routines.code import Code, Driver
from tensorweld.backends.cpu.routines.dispatch import Buffers, emit
from tensorweld.backends.cpu.routines.foreign import foreign_driver
from tensorweld.ir import ops

__all__ = ["foreign_driver", "routine_driver"]


def routine_driver(
    module: ModuleBuilder, op: ops.Routine, instrument: tasks.Instrument | None
) -> Driver:
    types = [*(x.type for x in op.inputs), *op.types]
    code = Code(module, len(types), instrument)
    emit(op, code, Buffers(code, types))
    return code.finish()
