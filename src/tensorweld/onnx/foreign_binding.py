"""ONNX Runtime's own `IOBinding` on our session. Optimum makes one for each session that it gets.

That class keeps its tensors in C++, is made from a session of ONNX Runtime's, and gives no input
back. So it is given one whose graph only echoes the inputs. None of the model is in that graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.onnx.binding import store, view_of

if TYPE_CHECKING:
    from tensorweld.onnx.session import InferenceSession, NodeArg

_ECHO = "echo of "
_FLOAT = onnx.TensorProto.FLOAT
_OPSET, _IR_VERSION = 21, 10


def echo_session(inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Any:
    helper = onnx.helper
    codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
    taken = {x.name: codes[x.type] for x in inputs if x.type in codes}
    # An output must exist to be bound, so each is an empty constant.
    made = {x.name: codes.get(x.type) or _FLOAT for x in outputs if x.name not in taken}
    given = {_ECHO + name: code for name, code in taken.items()} | made
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [_ECHO + name]) for name in taken],
        "echo",
        [helper.make_tensor_value_info(name, code, None) for name, code in taken.items()],
        [helper.make_tensor_value_info(name, code, None) for name, code in given.items()],
        [helper.make_tensor(name, code, [0], []) for name, code in made.items()],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return foreign_session(serialized(graph), options)


def serialized(graph: onnx.GraphProto) -> bytes:
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())


def foreign_session(model: str | bytes, options: Any) -> Any:
    """By the class's first name, since users set `onnxruntime.InferenceSession` to ours."""
    session = onnxruntime_inference_collection.InferenceSession
    return session(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def run_in(session: InferenceSession, echo: Any, binding: Any, run_options: Any) -> None:
    if not hasattr(binding, "_bound_outputs"):
        raise UnsupportedError("this IOBinding does not tell its outputs: use session.io_binding()")
    if not (bound := dict(zip(binding._bound_outputs, binding.get_outputs()))):
        raise ArgumentError("no output is bound")
    outputs = {name: value if value.has_value() else None for name, value in bound.items()}
    names = [x.name for x in echo.get_inputs()]
    try:
        # The values refer to the binding's own list, so each is first bound apart from it.
        keeper = echo.io_binding()
        for name, value in outputs.items():
            _bind(keeper, name, value)
        kept = zip(outputs.items(), keeper.get_outputs())
        outputs = {name: value and copy for (name, value), copy in kept}
        binding.clear_binding_outputs()
        for name in names:
            binding.bind_output(_ECHO + name)
        echo.run_with_iobinding(binding)
        feed = dict(zip(names, map(view_of, binding.get_outputs())))
        for name, result in zip(outputs, session.run(list(outputs), feed, run_options)):
            if buffer := outputs[name]:
                store(name, result, view_of(buffer))
            else:
                outputs[name] = owned = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
                    result.shape, result.dtype.type
                )
                store(name, result, view_of(owned))
    finally:
        binding.clear_binding_outputs()
        for name, value in outputs.items():
            _bind(binding, name, value)


def _bind(binding: Any, name: str, value: Any) -> None:
    if value is None:
        binding.bind_output(name)
    else:
        binding.bind_ortvalue_output(name, value)
