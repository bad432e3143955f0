"""Small ONNX models of transformer ops, and ONNX Runtime as the oracle for them."""

import os

import numpy as np
from onnx import helper, numpy_helper

import tensorweld as tw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MICROSOFT = "com.microsoft"


class Draft:
    """A graph under construction. An array given to a node becomes an initializer."""

    def __init__(self):
        self.nodes, self.inputs, self.initializers, self.feed = [], [], [], {}

    def input(self, array, name=None, shape=None):
        name, array = name or f"x{len(self.inputs)}", np.asarray(array)
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, shape or array.shape))
        self.feed[name] = array
        return name

    def weight(self, array):
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        """`op` may start with "ms.". `outputs` is a count, or a list of names."""
        domain = MICROSOFT if op.startswith("ms.") else ""
        names = [self.weight(x) if isinstance(x, np.ndarray) else x or "" for x in inputs]
        if isinstance(outputs, int):
            outputs = [f"y{len(self.nodes)}_{at}" for at in range(outputs)]
        op = op.removeprefix("ms.")
        self.nodes.append(helper.make_node(op, names, outputs, domain=domain, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def model(self, outputs, opset=23):
        outputs = [outputs] if isinstance(outputs, str) else filter(None, outputs)
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def ours(self, outputs, target="reference"):
        session = tw.onnx.InferenceSession(self.model(outputs).SerializeToString(), target=target)
        return session.run(None, self.feed)

    def theirs(self, outputs):
        return oracle(self.model(outputs).SerializeToString()).run(None, self.feed)

    def assert_agrees(self, outputs, target="reference", tolerance=2e-5):
        """To a fraction of each output's largest element."""
        for ours, theirs in zip(self.ours(outputs, target), self.theirs(outputs), strict=True):
            scale = float(np.abs(theirs).max())
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


def oracle(model, quiet=False):
    """With no rewrites of its own, which would round the activations of a dequantized product."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3 + quiet
    return onnxruntime.InferenceSession(model, options)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def rotary_tables(positions, pairs, dtype=np.float32):
    angles = np.outer(np.arange(positions), 10000.0 ** -(np.arange(pairs) / pairs))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
