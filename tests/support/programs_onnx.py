"""Random ONNX models. Each node is run on ONNX Runtime as it is added, which tells its shape."""

import math
import random

import numpy as np
import onnx
from onnx import helper

from support.contrib import Draft, oracle

_MOST_ELEMENTS = 6000
_FLOAT_UNARY = [
    "Abs",
    "Neg",
    "Relu",
    "Relu",
    "Sigmoid",
    "Tanh",
    "Exp",
    "Erf",
    "Floor",
    "Ceil",
    "Round",
    "Sign",
    "Softsign",
    "Softplus",
    "Sin",
    "Cos",
    "Atan",
    "Elu",
    "Selu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Gelu",
    "Mish",
    "Identity",
    "Sqrt",
    "Log",
    "Reciprocal",
]
_REDUCTIONS = ["Sum", "Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
_CASTS = [np.float32, np.float32, np.float32, np.float64, np.int32, np.int64, np.bool_]

STEPS = []


def step(weight):
    return lambda function: STEPS.extend([function] * weight) or function


class RefusedError(Exception):
    pass


def _ints(*numbers):
    return np.array(numbers, np.int64)


class Builder:
    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.rng.choice, self.rng.randint
        self.opset, self.largest = self.pick([18, 20, 22]), self.pick([5, 9, 20])
        self.draft, self.values, self.pool = Draft(), {}, []

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self):
        return self.between(1, self.largest if self.chance(0.6) else 4)

    def array(self, shape, dtype=np.float32):
        """Quarters, so that most sums are exact, and ties do occur."""
        if dtype == np.bool_:
            return np.asarray(self.data.random(shape) < 0.5)
        scale = 4 if np.dtype(dtype).kind == "f" else 1
        return np.asarray(self.data.integers(-12, 13, shape) / scale, dtype)

    def input(self, array):
        name = f"x{len(self.draft.inputs)}"
        dims = [f"{name}_{at}" if self.chance(0.15) else n for at, n in enumerate(array.shape)]
        self.values[name] = array
        return self.draft.input(array, name, dims)

    def given(self, array, as_input=0.15):
        return self.input(array) if self.chance(as_input) else array

    def like(self, shape, dtype=np.float32):
        same = [x for x in self.pool if (self[x].shape, self[x].dtype) == (tuple(shape), dtype)]
        if same and self.chance(0.6):
            return self.pick(same)
        return self.given(self.array(shape, dtype), 0.5)

    def broadcasting(self, x, dtype=None):
        shape = [n if self.chance(0.75) else 1 for n in self[x].shape]
        shape = shape[self.between(0, len(shape)) :] if self.chance(0.3) else shape
        return self.like(shape, dtype or self[x].dtype)

    def value(self, ranks=range(1, 5), floats=False):
        fitting = [x for x in self.pool if self[x].ndim in ranks and self[x].size]
        fitting = [x for x in fitting if self[x].dtype == np.float32 or not floats]
        if fitting and self.chance(0.92):
            return fitting[-1] if self.chance(0.7) else self.pick(fitting)
        shape = [self.extent() for _ in range(self.pick(ranks))]
        while math.prod(shape) > _MOST_ELEMENTS // 2:
            shape[int(np.argmax(shape))] //= 2
        return self.input(self.array(shape))

    def axis(self, x):
        return self.between(-self[x].ndim, self[x].ndim - 1)

    def axes(self, x):
        rank = self[x].ndim
        chosen = self.rng.sample(range(rank), self.between(1, rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def __getitem__(self, x):
        return x if isinstance(x, np.ndarray) else self.values[x]

    def evaluated(self, op, arrays, outputs, attributes):
        """ONNX leaves open what most ops do with NaN, so only finite results are kept."""
        alone = Draft()
        names = [None if x is None else alone.input(x) for x in arrays]
        model = alone.model(alone.node(op, *names, outputs=outputs, **attributes), self.opset)
        try:
            results = oracle(model.SerializeToString(), quiet=True).run(None, alone.feed)
        except Exception as error:
            raise RefusedError from error
        if not all(
            x.size <= _MOST_ELEMENTS and x.ndim <= 5 and (abs(1.0 * x) < 1e4).all() for x in results
        ):
            raise RefusedError
        return results

    def node(self, op, *inputs, outputs=1, **attributes):
        arrays = [None if x is None else self[x] for x in inputs]
        results = self.evaluated(op, arrays, outputs, attributes)
        made = self.draft.node(op, *inputs, outputs=outputs, **attributes)
        self.values.update(zip([made] if outputs == 1 else made, results))
        return made

    def model(self):
        wanted = self.between(3, 9)
        while len(self.pool) < wanted:
            try:
                made = self.pick(STEPS)(self)
            except RefusedError:
                continue
            self.pool += [made] if isinstance(made, str) else made
        read = {name for node in self.draft.nodes for name in node.input}
        results = [x for x in self.pool if x not in read or self.chance(0.1)]
        return self.draft.model(results, self.opset), list(self.draft.feed.values())


def generate(seed):
    """A model and its inputs."""
    return Builder(seed).model()


def describe(model):
    return onnx.printer.to_text(model)


@step(6)
def unary(b):
    x, op = b.value(floats=True), b.pick(_FLOAT_UNARY)
    return b.node(op, b.node("Abs", x) if op in ("Sqrt", "Log") else x)


@step(8)
def binary(b):
    x = b.value()
    ops = ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Less", "Equal", "GreaterOrEqual"]
    op = b.pick(["And", "Or", "Xor"] if b[x].dtype == np.bool_ else ops)
    return b.node(op, *b.rng.sample([x, b.broadcasting(x)], 2))


@step(1)
def divide(b):
    x = b.value()
    divisor = np.array(b.pick([2, 3, -3, 4]), b[x].dtype)
    if b.chance(0.5):
        return b.node("Div", x, divisor)
    return b.node("Mod", x, divisor, fmod=int(divisor.dtype.kind == "f" or b.chance(0.5)))


@step(2)
def choose(b):
    x = b.value()
    if b.chance(0.4):
        bounds = (b.given(b.array((), b[x].dtype)) if b.chance(0.8) else None for _ in "lh")
        return b.node("Clip", x, *bounds)
    return b.node("Where", b.broadcasting(x, np.bool_), x, b.broadcasting(x))


@step(2)
def cast(b):
    return b.node("Cast", b.value(), to=helper.np_dtype_to_tensor_dtype(np.dtype(b.pick(_CASTS))))


@step(4)
def reduce(b):
    x, keeps = b.value(), b.between(0, 1)
    if b.chance(0.25):
        op, last = b.pick(["ArgMax", "ArgMin"]), b.between(0, 1)
        return b.node(op, x, axis=b.axis(x), keepdims=keeps, select_last_index=last)
    op = b.pick(_REDUCTIONS if b[x].dtype.kind == "f" else ["Sum", "Max", "Min"])
    return b.node(f"Reduce{op}", x, _ints(*b.axes(x)) if b.chance(0.9) else None, keepdims=keeps)


@step(2)
def normalize(b):
    x = b.value(floats=True)
    axis = b.axis(x)
    if b.chance(0.6):
        return b.node(b.pick(["Softmax", "Softmax", "LogSoftmax", "Hardmax"]), x, axis=axis)
    scale, bias = (b.like(b[x].shape[axis:]) for _ in "sb")
    return b.node("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.5)


@step(1)
def batch_norm(b):
    x = b.value(range(3, 5), floats=True)
    scale, bias, mean, variance = (b.array(b[x].shape[1:2]) for _ in range(4))
    return b.node("BatchNormalization", x, scale, bias, mean, abs(variance) + 1)


@step(1)
def running(b):
    x, flags = b.value(), {"exclusive": b.between(0, 1), "reverse": b.between(0, 1)}
    return b.node("CumSum", x, np.array(b.axis(x)), **flags)


@step(4)
def product(b):
    x = b.value(floats=True)
    *batch, depth = b[x].shape
    if len(batch) == 1 and b.chance(0.5):
        columns, turned = b.extent(), b.between(0, 1)
        y = b.like((columns, depth) if turned else (depth, columns))
        return b.node("Gemm", x, y, b.like((columns,)), transB=turned, alpha=0.5, beta=2.0)
    lead = [n if b.chance(0.7) else 1 for n in batch[:-1]] if b.chance(0.5) else []
    return b.node("MatMul", x, b.like((*lead, depth, b.extent()) if b.chance(0.9) else (depth,)))


def _window(b, x):
    """Its sizes, and attributes with which it fits."""
    sizes = [b.between(1, min(n, 3)) for n in b[x].shape[2:]]
    pads = [b.between(0, size - 1) for size in sizes * 2]
    return sizes, {"strides": [b.pick([1, 1, 2]) for _ in sizes], "pads": pads}


@step(3)
def convolution(b):
    x = b.value(range(3, 5), floats=True)
    (sizes, attributes), channels = _window(b, x), b[x].shape[1]
    groups, each = b.pick([1, 1, channels]), b.between(1, 5)
    if b.chance(0.25):
        return b.node(
            "ConvTranspose", x, b.like((channels, each, *sizes)), group=groups, **attributes
        )
    weights = b.like((groups * each, channels // groups, *sizes))
    bias, dilations = b.like((groups * each,)), [b.pick([1, 1, 2]) for _ in sizes]
    return b.node("Conv", x, weights, bias, group=groups, dilations=dilations, **attributes)


@step(2)
def pool(b):
    x = b.value(range(3, 5), floats=True)
    sizes, attributes = _window(b, x)
    if b.chance(0.2):
        return b.node(b.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
    if b.chance(0.5):
        return b.node("MaxPool", x, kernel_shape=sizes, ceil_mode=b.between(0, 1), **attributes)
    return b.node(
        "AveragePool", x, kernel_shape=sizes, count_include_pad=b.between(0, 1), **attributes
    )


@step(1)
def resize(b):
    x = b.value(range(4, 5), floats=True)
    scales = np.float32([1, 1, b.pick([1, 2, 4]), b.pick([0.5, 2])])
    mapping = b.pick(["half_pixel", "asymmetric"])
    mode = b.pick(["nearest", "linear"])
    return b.node("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=mapping)


@step(3)
def transpose(b):
    x = b.value()
    return b.node("Transpose", x, perm=b.rng.sample(range(b[x].ndim), b[x].ndim))


@step(4)
def reshape(b):
    x = b.value()
    rank = b[x].ndim
    match b.between(0, 3):
        case 0:
            return b.node("Flatten", x, axis=b.between(-rank, rank))
        case 1:
            return b.node("Unsqueeze", x, _ints(b.between(-rank - 1, rank)))
        case 2:
            return b.node("Squeeze", x)
    kept = b.node("Shape", x, end=b.between(0, rank))
    return b.node(
        "Reshape", x, b.node("Concat", kept, _ints(*b.pick([[-1], [2, -1], [-1, 3]])), axis=0)
    )


@step(4)
def slice_(b):
    x = b.value()
    axes = b.axes(x)
    steps = [b.pick([1, 1, 1, 2, -1, -2]) for _ in axes]
    starts = [
        b.between(0, b[x].shape[axis] - 1) - b[x].shape[axis] * b.chance(0.3) for axis in axes
    ]
    ends = [b.pick([2**62, 100, -1, 3]) * (1 if step > 0 else -1) for step in steps]
    return b.node("Slice", x, b.given(_ints(*starts)), _ints(*ends), _ints(*axes), _ints(*steps))


@step(3)
def join_or_split(b):
    x = b.value()
    axis, shape = b.axis(x), list(b[x].shape)
    if b.chance(0.35):
        cut = b.between(0, shape[axis])
        return b.node("Split", x, _ints(cut, shape[axis] - cut), axis=axis, outputs=2)
    shape[axis] = b.pick([shape[axis], b.extent()])
    return b.node("Concat", *b.rng.sample([x, b.like(shape, b[x].dtype)], 2), axis=axis)


@step(2)
def pad(b):
    x, mode = b.value(), b.pick(["constant", "constant", "edge", "reflect"])
    widths = [b.between(0, min(2, n - 1)) for n in b[x].shape * 2]
    return b.node("Pad", x, _ints(*widths), b.array((), b[x].dtype), mode=mode)


@step(2)
def repeat(b):
    x = b.value(range(1, 4))
    if b.chance(0.5):
        return b.node("Tile", x, _ints(*[b.between(1, 3) for _ in b[x].shape]))
    return b.node("Expand", x, _ints(2, *[b.extent() if n == 1 else 1 for n in b[x].shape]))


@step(3)
def gather(b):
    x = b.value()
    axis = b.axis(x)
    extent, by_element = b[x].shape[axis], b.chance(0.4)
    shape = [b.between(1, n) for n in b[x].shape] if by_element else [3] * b.between(0, 2)
    indices = b.given(np.asarray(b.data.integers(-extent, extent, shape)), 0.5)
    return b.node("GatherElements" if by_element else "Gather", x, indices, axis=axis)


@step(2)
def scatter(b):
    x, reduction = b.value(floats=True), b.pick(["add", "max", "none"])
    count = b.between(1, len(b[x]))
    rows = b.data.choice(len(b[x]), count, replace=reduction != "none")
    updates = b.like((count, *b[x].shape[1:]))
    return b.node("ScatterND", x, b.given(rows[:, None], 0.5), updates, reduction=reduction)


@step(1)
def order(b):
    x = b.value(range(2, 5))
    if b.chance(0.4):
        return b.node("Trilu", x, np.array(b.between(-2, 2)), upper=b.between(0, 1))
    axis = b.axis(x)
    count = _ints(b.between(1, b[x].shape[axis]))
    return b.node("TopK", x, count, axis=axis, largest=b.between(0, 1), outputs=2)


@step(1)
def sized_by_data(b):
    x = b.value()
    axis = b.axis(x)
    if b.chance(0.5):
        return b.node("NonZero", b.input(b.array(b[x].shape, np.bool_)))
    return b.node("Compress", x, b.input(b.array(b[x].shape[axis], np.bool_)), axis=axis)


@step(1)
def loop(b):
    x, tag = b.value(floats=True), f"loop{len(b.draft.nodes)}"
    trip, going, carry, other, *made = (f"{tag}_{name}" for name in "igcoGCO")
    nodes = [
        helper.make_node("Identity", [going], made[:1]),
        helper.make_node(b.pick(["Add", "Max", "Sub"]), [carry, other], made[1:2]),
        helper.make_node(b.pick(["Neg", "Relu"]), [carry], made[2:]),
    ]
    types = onnx.TensorProto.INT64, *[onnx.TensorProto.BOOL, *[onnx.TensorProto.FLOAT] * 2] * 2
    shapes = (), *[(), b[x].shape, b[x].shape] * 2
    ports = list(
        map(helper.make_tensor_value_info, (trip, going, carry, other, *made), types, shapes)
    )
    body = helper.make_graph(nodes, tag, ports[:4], ports[4:])
    trips = b.given(np.array(b.between(0, 5)), 0.5)
    return b.node("Loop", trips, np.array(True), x, b.like(b[x].shape), body=body, outputs=2)
