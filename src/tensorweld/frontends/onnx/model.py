"""A model as it was read: its messages and its weights, with no node imported."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError, Error, LimitError, ParseError
from tensorweld.frontends import limits
from tensorweld.frontends.onnx import tensors
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.frontends.onnx.strings import Vocabulary, decoded, strings_in
from tensorweld.frontends.onnx.syntax import (
    Body,
    FunctionKey,
    domain_of,
    initializers_of,
    opsets_of,
)
from tensorweld.frontends.onnx.tensors import Stored
from tensorweld.frontends.onnx.weights import Weights

_MAIN: FunctionKey = "", "", "the graph"


class Model:
    """The large initializers of `proto` have no data: `weight` gives every initializer."""

    def __init__(self, contents: Contents) -> None:
        self._contents, path = contents, contents.path
        self.file = file = contents.file
        self.weights = Weights(path.absolute().parent if path else None, path)
        self._stored: dict[str, Stored] = {}
        with self.naming_errors():
            self.proto = self._read(contents)
            self.initializers = initializers_of(self.proto.graph)
            for name, tensor in self.initializers.items():
                is_external = getattr(tensor, "data_location", None) == TensorProto.EXTERNAL
                if is_external or name in contents.added:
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

    @property
    def digest(self) -> str | None:
        return self._contents.digest(self.weights.stamps)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """With the defaults of the attributes that name a string."""
        bodies = map(Body, [self.proto.graph, *self.functions.values()])
        found = (decoded(data) for body in bodies for data in strings_in(body))
        return Vocabulary(["_Unused", *found])

    @property
    def op_count(self) -> int:
        return len(self.proto.graph.node)

    def weight(self, name: str) -> Stored:
        """An initializer of the main graph. It is read once, so every graph shares its memory."""
        if name not in self._stored:
            self._stored.setdefault(name, self.read_initializer(name, self.initializers[name]))
        return self._stored[name]

    def read_initializer(self, name: str, tensor: TensorProto | SparseTensorProto) -> Stored:
        """Of any graph."""
        if name not in self._contents.added:
            return self.weights.read(tensor)
        added, declared = (
            tensors.from_array(self._contents.added[name]),
            tensors.declared_type(tensor),
        )
        if added.type != declared:
            problem = f"is {declared}, but the session's options give {added.type}"
            raise ArgumentError(f"the initializer {name!r} {problem}")
        return added

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.args = (f"{self.file}: {error}",)
            raise

    def _read(self, contents: Contents) -> ModelProto:
        try:
            proto: ModelProto = ModelProto.FromString(contents.messages)
        except (ValueError, DecodeError) as error:
            if "MaxDepth" in str(error) or "ecursion" in str(error):
                raise LimitError(
                    "its graphs are nested past protobuf's limit of about 30 deep"
                ) from None
            raise ParseError(f"not a whole ONNX model: {error}") from None
        if not proto.HasField("graph") or not proto.opset_import:
            missing = "opset" if proto.HasField("graph") else "graph"
            raise ParseError(f"not a whole ONNX model: it has no {missing}")
        for position, data in contents.raw_data.items():
            tensor = proto.graph.initializer[position]
            type_ = tensors.declared_type(tensor)
            if len(data) != tensors.stored_bytes(type_):
                raise tensors.size_mismatch(tensor, type_)
            if tensor.name not in contents.added:
                self._stored[tensor.name] = tensors.from_bytes(type_, data)
        return proto
