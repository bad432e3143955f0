"""tensorweld as an `onnx.backend.base.Backend`. The module itself can stand for the class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper
from onnx.backend import base

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends import onnx as frontend
from tensorweld.onnx.session import InferenceSession

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_OPTIONS = "target", "threads", "numerics", "tune"


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [p.name for p in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or a single array. The result is indexed by position or by name."""
        return self._outputs(*self.session.run(None, _feed(self._inputs, inputs)))


class Backend(base.Backend):
    """Its functions take the keywords of `InferenceSession`. Only `target=` chooses a GPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every op is known. One may still be refused for its attributes or types."""
        try:
            frontend.parse(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device must be CPU, not {device!r}; target= chooses a GPU")
        options = {name: kwargs[name] for name in _SESSION_OPTIONS if name in kwargs}
        return PreparedModel(InferenceSession(model, **options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is that of the node's domain; by default the newest."""
        names = [name for name in node.input if name]
        feed = _feed(names, inputs)
        if missing := [name for name in names if name not in feed]:
            raise ArgumentError(f"the node also needs the input {missing[0]!r}")
        declared = [helper.make_value_info(name, _type_of(x)) for name, x in feed.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = defs.onnx_opset_version()
        opsets = {
            "": newest,
            node.domain: kwargs.get("opset_version", 1 if node.domain else newest),
        }
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        )
        return cls.run_model(model, feed, device, **kwargs)


def _feed(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(given) > len(names):
            raise ArgumentError(f"there are {len(given)} inputs, but only {len(names)} are taken")
        inputs = dict(zip(names, given))
    return {name: _as_array(value) for name, value in inputs.items()}


def _type_of(value: Any) -> TypeProto:
    """A list of arrays is a sequence, and anything else a tensor."""
    if isinstance(value, list) and value and all(isinstance(x, np.ndarray) for x in value):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _as_array(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
