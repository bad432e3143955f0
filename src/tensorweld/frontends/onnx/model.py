"""A model as it was read: its messages and its weights, with no node imported."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto

from tensorweld.errors import ArgumentError, Error, LimitError, ParseError
from tensorweld.frontends import limits
from tensorweld.frontends.onnx import tensors, wire
from tensorweld.frontends.onnx.syntax import FunctionKey, domain_of, initializers_of, opsets_of
from tensorweld.frontends.onnx.tensors import Stored
from tensorweld.frontends.onnx.weights import Weights
from tensorweld.ir.types import Array

_ALIGNMENT = 64
_MAIN: FunctionKey = "", "", "the graph"


class Model:
    """The large initializers of `proto` have no data: `weight` gives every initializer."""

    def __init__(self, stream: BinaryIO, file: str, path: Path | None = None) -> None:
        self.file = file
        self.weights = Weights(path.absolute().parent if path else None, path)
        self._stored: dict[str, Stored] = {}
        with self.naming_errors():
            self.proto = self._read(stream)
            self.initializers = initializers_of(self.proto.graph)
            for name, tensor in self.initializers.items():
                if getattr(tensor, "data_location", None) == TensorProto.EXTERNAL:
                    self.weight(name)  # A missing or short file is an error now, not on first use.
        self.opsets = opsets_of(self.proto)
        self.functions = {
            (domain_of(function.domain), function.name, function.overload): function
            for function in self.proto.functions
        }
        limits.check_op_count(self.op_count, file)
        if self.functions:
            limits.check_inlined(_MAIN, self._callees, file)

    def _callees(self, name: FunctionKey) -> Iterator[FunctionKey | None]:
        pending = [self.proto.graph if name is _MAIN else self.functions[name]]
        while pending:
            for node in pending.pop().node:
                pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
                callee = domain_of(node.domain), node.op_type, node.overload
                yield callee if callee in self.functions else None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Model:
        try:
            with open(path, "rb") as stream:
                source = stream if stream.seekable() else io.BytesIO(stream.read())
                return Model(source, os.fspath(path), Path(path))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ArgumentError(f"cannot read {os.fspath(path)[:200]}: {reason}") from None

    @staticmethod
    def parse(source: bytes | ModelProto, file: str = "<input>") -> Model:
        try:
            data = source.SerializeToString() if isinstance(source, ModelProto) else source
        except (EncodeError, ValueError):
            problem = "a ModelProto is past protobuf's limit of 2 GiB: pass the model's path"
            raise LimitError(f"{file}: {problem}") from None
        return Model(io.BytesIO(data), file)

    @property
    def op_count(self) -> int:
        return len(self.proto.graph.node)

    def weight(self, name: str) -> Stored:
        """An initializer of the main graph. It is read once, so every graph shares its memory."""
        if name not in self._stored:
            self._stored.setdefault(name, self.weights.read(self.initializers[name]))
        return self._stored[name]

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.args = (f"{self.file}: {error}",)
            raise

    def _read(self, stream: BinaryIO) -> ModelProto:
        wire.check_not_lfs_pointer(stream.read(256), "the model file")
        try:
            data, spans = wire.without_weights(stream, stream.seek(0, os.SEEK_END))
            proto: ModelProto = ModelProto.FromString(data)
        except (ValueError, DecodeError) as error:
            if "MaxDepth" in str(error) or "ecursion" in str(error):
                raise LimitError(
                    "its graphs are nested past protobuf's limit of about 30 deep"
                ) from None
            raise ParseError(f"not a whole ONNX model: {error}") from None
        if not proto.HasField("graph") or not proto.opset_import:
            missing = "opset" if proto.HasField("graph") else "graph"
            raise ParseError(f"not a whole ONNX model: it has no {missing}")
        for position, span in spans.items():
            tensor = proto.graph.initializer[position]
            type_ = tensors.declared_type(tensor)
            if span.end - span.content != tensors.stored_bytes(type_):
                raise tensors.size_mismatch(tensor, type_)
            self._stored[tensor.name] = tensors.from_bytes(type_, _aligned_copy(stream, span))
        return proto


def _aligned_copy(stream: BinaryIO, span: wire.Field) -> Array:
    """Not a mapping: within a message, a weight lies at any address."""
    size = span.end - span.content
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    data = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size]
    stream.seek(span.content)
    assert isinstance(stream, io.BufferedIOBase)
    if stream.readinto(data.data) != size:
        raise ParseError("the file got shorter while it was being read")
    return data
