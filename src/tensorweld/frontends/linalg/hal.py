"""Strips IREE's calling convention from functions: buffer views become tensors, and fences go."""

from __future__ import annotations

from collections.abc import Mapping

from tensorweld.frontends.linalg.syntax import Function, Operation, SsaValue, Type
from tensorweld.ir.types import TOKEN

BUFFER_VIEW = Type(TOKEN, handle="!hal.buffer_view")
"""One that is never imported keeps this type, and takes any argument."""
HANDLES = {
    name: Type(TOKEN, handle=name) for name in ("!hal.buffer_view", "!hal.fence", "!hal.device")
}
SYNCHRONIZATION = (
    "hal.devices.get", "hal.fence.create", "hal.fence.await", "hal.fence.signal", "hal.fence.join",
    "util.null",
)  # fmt: skip


def strip_convention(functions: Mapping[str, Function], name: str, done: set[str]) -> None:
    """A view takes the type of the tensor that it is imported as, here or in a callee."""
    if name in done or name not in functions or not (body := functions[name].body):
        return
    done.add(name)
    body.params[:] = filter(_is_data, body.params)
    body.ops[:] = (op for op in body.ops if op.name not in SYNCHRONIZATION)
    for op in body.ops:
        if op.name == "func.call":
            strip_convention(functions, op["callee"], done)
            _type_call(op, functions.get(op["callee"]))
        elif op.name == "hal.tensor.import" and op.operands[0].type == BUFFER_VIEW:
            op.operands[0].type = op["encoding"]
        elif op.name == "hal.tensor.export":
            op.results[0].type = op["encoding"]


def _is_data(value: SsaValue) -> bool:
    return not value.type.handle or value.type == BUFFER_VIEW


def _type_call(op: Operation, callee: Function | None) -> None:
    op.operands[:] = filter(_is_data, op.operands)
    if callee and callee.body:
        pairs = *zip(op.operands, callee.body.params), *zip(op.results, callee.body.results)
        for own, theirs in pairs:
            own.type = theirs.type if own.type == BUFFER_VIEW else own.type
