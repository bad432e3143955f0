"""The driver of a `ForeignCall`: our threads share a batch, and LAPACK uses none of its own."""

from __future__ import annotations

from collections.abc import Iterator

from tensorweld.backends.cpu.builder import ModuleBuilder, Register, joined, literal
from tensorweld.backends.cpu.routines.code import SCRATCH, Code, Driver, Variable
from tensorweld.backends.cpu.routines.values import Number
from tensorweld.ir import ops

_MOST_TASKS = 64
"""OpenBLAS has buffers for only so many callers."""
_WORK_IN_AN_ELEMENT = 256


def foreign_driver(module: ModuleBuilder, op: ops.ForeignCall) -> Driver:
    """Its pointers are the operands, the function, and those of `blas_thread_controls`."""
    code = Code(module, len(op.xs) + 3, None)
    *operands, function, get_threads, set_threads = code.pointers
    largest = max(x.size for at, x in enumerate(op.xs) if at not in op.workspaces) // op.batch
    count = min(op.batch, _MOST_TASKS)
    for _ in _on_one_thread(code, get_threads, set_threads):
        for task in code.parallel(count, count, largest * _WORK_IN_AN_ELEMENT * op.batch // count):
            out, arguments = code.out, list(operands)
            for at in op.workspaces if op.batch > 1 else ():
                arguments[at] = out.address(SCRATCH, "i8", code.allocate(op.xs[at].type.nbytes))
            for item in code.range(task * op.batch // count, (task + 1) * op.batch // count):
                for at in op.stacked:
                    offset = code.register(item * (op.xs[at].type.nbytes // op.batch))
                    arguments[at] = out.address(operands[at], "i8", offset)
                out.add(f"call void {function.name}({joined(arguments)})")
                code.safepoint()
    return code.finish()


def _on_one_thread(code: Code, get_threads: Register, set_threads: Register) -> Iterator[None]:
    """OpenBLAS's threads spin at each barrier, so one that loses its core stalls them all.

    The count is the whole process's. It is only ever lowered, by a call that restores it.
    """
    out, threads = code.out, code.number(1, "i32")
    before = Variable(threads)
    for _ in code.when(Number(code, out.binary("icmp ne", get_threads, literal("ptr", "null")))):
        before.value = Number(code, out.compute("i32", 1, f"call i32 {get_threads.name}()"))
    for _ in code.when(is_lowered := before.value > threads):
        out.add(f"call void {set_threads.name}({threads.re})")
    yield None
    for _ in code.when(is_lowered):
        out.add(f"call void {set_threads.name}({before.value.re})")
