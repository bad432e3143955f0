"""Programs that are past a limit, and long chains of ops, for each front end."""

import io
import itertools
from functools import partial

import numpy as np

from tensorweld.frontends import limits

START = np.arange(1, 65, dtype=np.float32).reshape(8, 8) / 64
T = "tensor<8x8xf32>"


def saved(program, folder):
    """A number stands for a file of that size."""
    path = folder / "program"
    with open(path, "wb") as file:
        if isinstance(program, int):
            file.truncate(program)
        else:
            file.write(program.encode() if isinstance(program, str) else program)
    return path


def function(lines, result, type_=T, name="main", result_type=None):
    out = result_type or type_
    body = "\n".join(lines)
    return f"func.func @{name}(%v0: {type_}) -> {out} {{\n{body}\nreturn {result} : {out}\n}}\n"


def chain(steps, count, setup="", type_=T, name="main"):
    """Takes the steps in turn. In each, X is the latest value and N a new number."""
    lines = [
        step.replace("X", f"%v{n}").replace("%Y", f"%v{n + 1}").replace("_N", f"_{n}")
        for n, step in zip(range(count), itertools.cycle(steps))
    ]
    return function([setup, *lines], f"%v{count}", type_, name)


def bytecode(text):
    from tensorweld.frontends.stablehlo.mlir import MlirModule

    stream = io.BytesIO()
    MlirModule(text.encode(), "").raw.operation.write_bytecode(stream)
    return stream.getvalue()


def model(nodes, result, shape=(8, 8), functions=(), constants=()):
    from onnx import TensorProto, helper, numpy_helper

    ports = [helper.make_tensor_value_info("v0", TensorProto.FLOAT, shape)]
    ports += [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
    initializers = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants]
    graph = helper.make_graph(nodes, "main", ports[:1], ports[1:], initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    made = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)
    return made.SerializeToString()


def onnx_chain(steps, count, constants=()):
    from onnx import NodeProto

    nodes = (
        NodeProto(op_type=op, input=[f"v{n}", *others], output=[f"v{n + 1}"])
        for n, (op, *others) in zip(range(count), itertools.cycle(steps))
    )
    return model(list(nodes), f"v{count}", constants=constants)


NEGATE = {
    "stablehlo": f"%Y = stablehlo.negate X : {T}",
    "linalg": f"%Y = linalg.negf ins(X : {T}) outs(X : {T}) -> {T}",
}


def many_functions(dialect):
    size = limits.OPS // 100 + 1
    parts = [chain([NEGATE[dialect]], size, name=f"f{n}") for n in range(100)]
    calls = [f"%Y = func.call @f{n}(X) : ({T}) -> {T}" for n in range(100)]
    return "".join(parts) + chain(calls, 100)


def doubling_calls(dialect):
    """Each function calls the one before twice."""
    names = [*(f"f{n}" for n in range(40)), "main"]
    return chain([NEGATE[dialect]], 1, name="f0") + "".join(
        chain([f"%Y = func.call @{callee}(X) : ({T}) -> {T}"], 2, name=name)
        for callee, name in itertools.pairwise(names)
    )


def doubling_functions():
    from onnx import helper

    def call(level, x, y):
        return helper.make_node(
            f"f{level}" if level else "Neg", [x], [y], domain="local" * bool(level)
        )

    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    functions = [
        helper.make_function(
            "local", f"f{n + 1}", ["x"], ["z"], [call(n, "x", "y"), call(n, "y", "z")], opsets
        )
        for n in range(40)
    ]
    return model([call(40, "v0", "y")], "y", functions=functions)


def nested(dialect, depth):
    """Branches within branches, of which the innermost negates."""
    if dialect == "stablehlo":
        setup = f"""%first = stablehlo.slice %v0 [0:1, 0:1] : ({T}) -> tensor<1x1xf32>
            %number = stablehlo.reshape %first : (tensor<1x1xf32>) -> tensor<f32>
            %p = stablehlo.convert %number : (tensor<f32>) -> tensor<i1>"""
        opening, closing = (
            '%rN = "stablehlo.if"(%p) ({',
            f"""stablehlo.return %rM : {T} }}, {{
            stablehlo.return %v0 : {T} }}) : (tensor<i1>) -> {T}""",
        )
    else:
        setup = f"""%zero = arith.constant 0 : index
            %number = tensor.extract %v0[%zero, %zero] : {T}
            %p = arith.cmpf oeq, %number, %number : f32"""
        opening = f"%rN = scf.if %p -> {T} {{"
        closing = f"scf.yield %rM : {T} }} else {{ scf.yield %v0 : {T} }}"
    innermost = NEGATE[dialect].replace("X", "%v0").replace("%Y", f"%r{depth}")
    lines = [setup, *(opening.replace("N", str(n)) for n in range(depth)), innermost]
    return function(lines + [closing.replace("M", str(depth - n)) for n in range(depth)], "%r0")


def nested_graphs(depth):
    """Written on the wire, since the protobuf library would not hold it."""
    from onnx import AttributeProto, GraphProto, ModelProto, helper

    from tensorweld.frontends.onnx.wire import _varint

    def holding(message, number, content):
        return (
            message.SerializeToString() + bytes([number << 3 | 2]) + _varint(len(content)) + content
        )

    output = [helper.make_value_info("y", helper.make_tensor_type_proto(1, None))]
    leaf = helper.make_graph([helper.make_node("Neg", ["v0"], ["y"])], "leaf", [], output)
    graph = leaf.SerializeToString()
    branch = helper.make_node("If", ["p"], ["y"], else_branch=leaf)
    for _ in range(depth):
        then = holding(AttributeProto(name="then_branch", type=AttributeProto.GRAPH), 6, graph)
        node = holding(branch, 5, then)
        graph = holding(GraphProto(name="level", output=output), 1, node)
    whole = ModelProto.FromString(model([], "y", constants=[("p", True)]))
    graph = holding(whole.graph, 1, node)
    whole.ClearField("graph")
    return holding(whole, 7, graph)


def high_rank(dialect):
    type_ = f"tensor<{'1x' * (limits.RANK + 1)}f32>"
    return chain([NEGATE[dialect].replace(T, type_)], 1, type_=type_)


def reshaped_to_high_rank():
    shape = np.array([1] * limits.RANK + [64])
    return onnx_chain([("Reshape", "shape")], 1, [("shape", shape)])


def spread(dialect, gigabytes):
    """Its result repeats the argument until it has this size."""
    rows = int(gigabytes * 1e9) // START.nbytes
    if dialect == "onnx":
        return onnx_chain([("Expand", "shape")], 1, [("shape", np.array([rows, 8, 8]))])
    big = f"tensor<{rows}x8x8xf32>"
    line = f"%r = stablehlo.broadcast_in_dim %v0, dims = [1, 2] : ({T}) -> {big}"
    if dialect == "linalg":
        line = f"""%e = tensor.empty() : {big}
            %r = linalg.broadcast ins(%v0 : {T}) outs(%e : {big}) dimensions = [0]"""
    return function([line], "%r", result_type=big)


def _past_limits():
    ops, deep, rank = f"limit of {limits.OPS:,} ops", f"limit of {limits.NESTING}", "limit of rank"
    yield "text", lambda: limits.TEXT_BYTES + 1, "limit of 1 GiB"
    for dialect in NEGATE:
        yield f"ops, {dialect}", partial(chain, [NEGATE[dialect]], limits.OPS + 1), ops
        yield f"ops in functions, {dialect}", partial(many_functions, dialect), ops
        yield f"ops by calls, {dialect}", partial(doubling_calls, dialect), ops
        for depth in (limits.NESTING + 1, 100_000):
            yield f"nesting of {depth}, {dialect}", partial(nested, dialect, depth), deep
        yield f"rank, {dialect}", partial(high_rank, dialect), rank
    yield "ops in functions, bytecode", lambda: bytecode(many_functions("stablehlo")), ops
    yield "nesting, bytecode", lambda: bytecode(nested("stablehlo", limits.NESTING + 1)), deep
    yield "rank, bytecode", lambda: bytecode(high_rank("stablehlo")), rank
    yield "ops, onnx", partial(onnx_chain, [("Neg",)], limits.OPS + 1), ops
    yield "ops by calls, onnx", doubling_functions, ops
    yield "nesting, onnx", partial(nested_graphs, limits.NESTING + 1), "limit of"
    yield "rank, onnx", lambda: model([], "v0", [1] * (limits.RANK + 1)), rank
    yield "rank by reshaping, onnx", reshaped_to_high_rank, rank
    for dialect in (*NEGATE, "onnx"):
        for gigabytes in (6, 10**6):
            name = f"memory of {gigabytes} GB, {dialect}"
            yield name, partial(spread, dialect, gigabytes), "its largest tensor is"


PAST_A_LIMIT = {name: (make, message) for name, make, message in _past_limits()}


def _repeated(steps, count):
    x = START
    for step in itertools.islice(itertools.cycle(steps), count):
        x = step(x)
    return x


def _text_chain(steps, setup=""):
    """Each step is its text and its meaning. A step of several lines is several ops."""

    def make(ops):
        count = ops * len(steps) // sum(text.count("\n") + 1 for text, _ in steps)
        return chain([text for text, _ in steps], count, setup), _repeated(
            [f for _, f in steps], count
        )

    return make


def _nested_calls(ops):
    call = [f"%Y = func.call @f{{}}(X) : ({T}) -> {T}", f"%Y = stablehlo.add X, %v0 : {T}"]
    count = ops // 2
    text = chain(call[1:], 1, name="f0") + "".join(
        chain([call[0].format(n), call[1]], 2, name=f"f{n + 1}" if n + 1 < count else "main")
        for n in range(count)
    )
    return text, START * (count + 2)


def _onnx(ops):
    steps = [("Add", "v0"), ("Mul", "half"), ("Transpose",), ("Abs",)]
    meanings = [lambda x: x + START, lambda x: x / 2, np.transpose, np.abs]
    return onnx_chain(steps, ops, [("half", np.float32(0.5))]), _repeated(meanings, ops)


_CONSTANTS = f"""%half = stablehlo.constant dense<0.5> : {T}
%zero = stablehlo.constant dense<0.0> : tensor<f32>
%two = stablehlo.constant dense<2> : tensor<i32>"""
_ADD = f"%Y = stablehlo.add X, %v0 : {T}", lambda x: x + START
_HALVE = f"%Y = stablehlo.multiply X, %half : {T}", lambda x: x / 2
_TANH = f"%Y = stablehlo.tanh X : {T}", np.tanh
_TRANSPOSE = f"%Y = stablehlo.transpose X, dims = [1, 0] : ({T}) -> {T}", np.transpose
_REVERSE = f"%Y = stablehlo.reverse X, dims = [0] : {T}", lambda x: x[::-1]
_DOT = (
    f"%Y = stablehlo.dot_general X, %v0, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}",
    lambda x: x @ START,
)
_NORMALIZE = (
    f"""%s_N = stablehlo.reduce(X init: %zero) applies stablehlo.add across dimensions = [1] \
: ({T}, tensor<f32>) -> tensor<8xf32>
%b_N = stablehlo.broadcast_in_dim %s_N, dims = [0] : (tensor<8xf32>) -> {T}
%Y = stablehlo.divide X, %b_N : {T}""",
    lambda x: x / x.sum(1, keepdims=True),
)
_ROLL = (
    f"""%a_N = stablehlo.slice X [0:1, 0:8] : ({T}) -> tensor<1x8xf32>
%b_N = stablehlo.slice X [1:8, 0:8] : ({T}) -> tensor<7x8xf32>
%Y = stablehlo.concatenate %b_N, %a_N, dim = 0 : (tensor<7x8xf32>, tensor<1x8xf32>) -> {T}""",
    lambda x: np.roll(x, -1, 0),
)
_UPDATE = (
    f"""%a_N = stablehlo.slice X [0:2, 0:2] : ({T}) -> tensor<2x2xf32>
%Y = stablehlo.dynamic_update_slice X, %a_N, %two, %two \
: ({T}, tensor<2x2xf32>, tensor<i32>, tensor<i32>) -> {T}""",
    lambda x: np.where(np.pad(np.ones((2, 2)), (2, 4)), np.roll(x, (2, 2), (0, 1)), x),
)
_LINALG = [
    (f"%Y = linalg.add ins(X, %v0 : {T}, {T}) outs(X : {T}) -> {T}", _ADD[1]),
    (f"%Y = linalg.sqrt ins(X : {T}) outs(X : {T}) -> {T}", np.sqrt),
]

CHAINS = {
    "additions": _text_chain([_ADD]),
    "arithmetic": _text_chain([_ADD, _HALVE], _CONSTANTS),
    "tanh": _text_chain([_ADD, _TANH]),
    "views": _text_chain([_TRANSPOSE, _REVERSE]),
    "transposed sums": _text_chain([_ADD, _TRANSPOSE, _HALVE], _CONSTANTS),
    "rolls": _text_chain([_ROLL, _ADD]),
    "updates": _text_chain([_UPDATE, _ADD], _CONSTANTS),
    "layers": _text_chain([_DOT, _NORMALIZE], _CONSTANTS),
    "calls": _nested_calls,
    "linalg": _text_chain(_LINALG),
    "onnx": _onnx,
}
"""Each takes a number of ops, and gives a program and its result for `START`."""
