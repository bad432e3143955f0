"""A model that the disk cache has seen before, with its nodes unread.

Importing the `onnx` package and the importers takes longer than all the rest of a warm start. An
outline binds a call's arguments and finds its weights, and reads the model only for a compile.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorweld.cached import cached_property
from tensorweld.compiler.cache import ProgramCache
from tensorweld.frontends import onnx
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.frontends.protocol import Guards, Imported, Signature, SoleGraph, SourceProgram
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import Array
from tensorweld.runtime.serialization import decode_types, encode_types

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import OnnxProgram

_ENTRY = "outline"


class Outline(SourceProgram):
    is_mlir = False

    def __init__(self, contents: Contents, record: dict[str, Any]) -> None:
        self._contents, self._record = contents, record
        self.module = SoleGraph(contents.file, record["op_count"])
        self.param_names = tuple(name for name, _, _ in record["model"]["inputs"])
        self.result_names = [name for name, _, _ in record["model"]["outputs"]]
        self.param_types = decode_types(record["param_types"])

    @cached_property
    def program(self) -> OnnxProgram:
        return onnx.read(self._contents)

    @property
    def is_static(self) -> bool:
        return bool(self._record["is_static"])

    @property
    def digest(self) -> str | None:
        return self.program.digest if "program" in vars(self) else self._contents.digest()

    def weight(self, name: str) -> Array:
        at = self._record["weights"].get(name)
        return self.program.weight(name) if at is None else self._contents.raw_data[at]

    def describe_model(self) -> dict[str, Any]:
        return dict(self._record["model"])

    def describe_param(self, at: int) -> str:
        return f"input {self.param_names[at]!r}"

    def dim_name(self, at: int, axis: int) -> str:
        return self.program.dim_name(at, axis)

    def import_graph(
        self, signature: Signature, numerics: Numerics, guards: Guards | None
    ) -> Imported:
        return self.program.import_graph(signature, numerics, guards)


def open_model(contents: Contents) -> Outline | OnnxProgram:
    if (digest := contents.digest()) is None:
        return onnx.read(contents)
    if record := (cache := ProgramCache(digest)).get(_ENTRY):
        return Outline(contents, record)
    program = onnx.read(contents)
    has_plain_inputs = not any(map(program.special_kind, range(len(program.inputs))))
    if has_plain_inputs and not program.module.weights.paths:
        tensors = program.module.proto.graph.initializer
        record = {
            "op_count": program.module.op_count,
            "param_types": encode_types(program.param_types),
            "is_static": program.is_static,
            "weights": {tensors[at].name: at for at in contents.raw_data},
            "model": program.describe_model(),
        }
        cache.put(_ENTRY, record)
    return program
