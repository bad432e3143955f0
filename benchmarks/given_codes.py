"""Compares a dynamically quantized model with ONNX Runtime at a tolerance for floats.

A last-bit difference can move a value to the next integer, and later layers spread that until it is
as large as the quantization's own error, in any runtime. So each rounding is compared by itself,
and what follows it goes on from ONNX Runtime's codes.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import tensorweld as tw

_MOST_FLIPPED = 1e-3


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def error_on_given_codes(path, feeds):
    """Of the first output; infinite if a rounding is off by more than a last bit explains."""
    model = onnx.load(path)
    graph = model.graph
    roundings = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = [node.output[0] for node in roundings]
    del graph.output[1:]
    graph.output.extend(_bytes_named(name) for name in names)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    wanted, *codes = peer.run(None, feeds)
    for node, output, name in zip(roundings, graph.output[1:], names):
        node.output[0] = output.name = f"{name}/own"
        graph.input.append(_bytes_named(name))
    found, *own = tw.onnx.InferenceSession(model).run(None, feeds | dict(zip(names, codes)))
    for ours, theirs in zip(own, codes):
        steps = np.abs(ours.astype(int) - theirs)
        if steps.max() > 1 or steps.mean() > _MOST_FLIPPED:
            return np.inf
    return relative_error(found, wanted)


def _bytes_named(name):
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, None)
