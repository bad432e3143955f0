"""ONNX Runtime as the reference, and the first node on which the two sides disagree."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tensorweld.compiler.module import Module, parse
from tensorweld.diagnose.faults.invocations import Invocation
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.onnx import is_onnx

if TYPE_CHECKING:
    from onnx import ModelProto

    from tensorweld.frontends.onnx.program import OnnxProgram

_QUIET = 4


class WrongNode(NamedTuple):
    place: str
    model: ModelProto
    """That node alone."""
    inputs: Sequence[Any]


def run_on_onnxruntime(module: Module, arguments: Sequence[Any]) -> Sequence[Any]:
    program = _model(module)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError("this comparison needs: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _QUIET
    # Its optimizer changes results, as when it rounds the activations of a dequantized product.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    file = program.module.file
    source = file if os.path.isfile(file) else _whole(module).SerializeToString()
    feeds = {
        port.name: x
        if port.wrappers or port.has_strings
        else np.asarray(x, port.type.dtype.numpy, order="C")
        for port, x in zip(program.inputs, arguments)
    }
    try:
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return list(session.run(None, feeds))
    except Exception as error:  # Its errors have no common base.
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"ONNX Runtime cannot run {file}: {reason}") from None


def _model(module: Module) -> OnnxProgram:
    if not is_onnx(getattr(module.program.module, "proto", None)):
        raise ArgumentError(
            f"ONNX Runtime runs only ONNX, and {module.program.module.file} is not that"
        )
    return cast("OnnxProgram", module.program)


def _whole(module: Module) -> ModelProto:
    """The model with its weights back in it."""
    import onnx

    model, proto = _model(module).module, onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for tensor in proto.graph.initializer:
        array = model.weight(tensor.name).array()
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return proto


def _returning(proto: ModelProto, names: Iterable[str]) -> None:
    del proto.graph.output[:]
    for name in filter(None, names):
        proto.graph.output.add().name = name


def first_wrong_node(invocation: Invocation) -> WrongNode | None:
    """Every node's results are made results of the model, on ONNX Runtime and the interpreter."""
    import onnx

    from tensorweld.frontends.onnx.syntax import Body

    proto = _whole(invocation.module)
    nodes = Body(proto.graph).nodes
    _returning(proto, (name for node in proto.graph.node for name in node.output))
    exposed = replace(invocation, module=parse(proto))
    oracle = exposed.oracle()[0]
    comparisons = oracle.compare(exposed.results(lambda case: case.reference[0]))
    wrong = {comparison.name for comparison in comparisons if not comparison.ok}
    node = next((node for node in nodes if wrong.intersection(node.proto.output)), None)
    if node is None:
        return None
    names = invocation.module.program.param_names
    known = {**dict(zip(names, invocation.arguments)), **oracle.expected}
    inputs = {name: np.asarray(known[name]) for name in node.reads if name in known}
    declared = [
        onnx.helper.make_tensor_value_info(
            n, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for n, x in inputs.items()
    ]
    weights = [tensor for tensor in proto.graph.initializer if tensor.name in node.reads]
    proto.graph.CopyFrom(onnx.helper.make_graph([node.proto], "main", declared, [], weights))
    _returning(proto, proto.graph.node[0].output)
    return WrongNode(str(node), proto, [*inputs.values()])
