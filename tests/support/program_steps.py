"""The operations that `support.programs` builds programs from."""

import math

import numpy as np

from support.rewriting import random_array
from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.node import MultiOp, Parameter
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, C64, DTYPES, F32, F64, I8, I32, I64, U8, U32, TensorType
from tensorweld.ir.walk import topological

_DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_UNARY = (
    ops.Neg, ops.Neg, ops.Abs, ops.Sign, ops.Not, ops.Not, ops.Popcount, ops.CountLeadingZeros,
    ops.Ceil, ops.Floor, ops.RoundEven, ops.RoundAway, ops.IsFinite, ops.Real, ops.Imag,
)  # fmt: skip
_BINARY = (
    *[ops.Add, ops.Mul] * 3, ops.Sub, ops.Sub, ops.Div, ops.Rem, ops.Max, ops.Min, ops.And,
    ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic,
)  # fmt: skip
_FUNCTIONS = (
    ops.Exp, ops.Expm1, ops.Log, ops.Log1p, ops.Logistic, ops.Sqrt, ops.Rsqrt, ops.Tanh, ops.Sin,
    ops.Cos,
)  # fmt: skip

STEPS = {}


def step(weight):
    def register(function):
        STEPS[function.__name__] = function, weight
        return function

    return register


class Scope:
    """The values of one region. A nested scope gets its inputs from its parent, as captures."""

    def __init__(self, rng, max_extent, dtypes, kinds, parent=None, long_extent=0):
        self.rng, self.max_extent, self.dtypes, self.kinds = rng, max_extent, dtypes, kinds
        self.parent, self.long_extent = parent, long_extent
        self.depth = parent.depth + 1 if parent else 0
        self.max_size = max(400, 3 * max_extent**2, 12 * long_extent)
        self.pool, self.params, self.captures, self.counters = [], [], [], []
        self.pick, self.between = rng.choice, rng.randint

    def nested(self):
        return Scope(self.rng, self.max_extent, self.dtypes, self.kinds, self, self.long_extent)

    def chance(self, probability):
        return self.rng.random() < probability

    def step(self):
        """The results of one new operation. Ill-typed and huge ones are drawn again."""
        functions, weights = zip(*[STEPS[kind] for kind in self.kinds])
        while True:
            try:
                node = self.rng.choices(functions, weights)[0](self)
            except ShapeError:
                continue
            values = node.results if isinstance(node, MultiOp) else (node,)
            types = [type_ for n in topological(values, set(self.pool)) for type_ in n.types]
            if all(type_.size <= self.max_size and type_.rank <= 5 for type_ in types):
                return [value for value in values if self.chance(0.8)] or [values[-1]]

    def grow(self, steps):
        for _ in range(steps):
            self.pool += self.step()

    def extent(self):
        if self.chance(0.015):
            return 0
        if self.long_extent and self.chance(0.4):
            return self.between(self.long_extent // 3, self.long_extent)
        return self.between(1, self.max_extent if self.chance(0.6) else 4)

    def shape(self, least_rank=0):
        return tuple(
            self.extent() for _ in range(max(least_rank, self.pick((0, 1, 1, 1, 2, 2, 2, 2, 3, 3))))
        )

    def axes(self, rank, probability=0.5):
        return tuple(axis for axis in range(rank) if self.chance(probability))

    def shuffled(self, items):
        return tuple(self.rng.sample(list(items), len(items)))

    def parameter(self, type_):
        self.params.append(Parameter(self, len(self.params), type_))
        return self.params[-1]

    def capture(self, value):
        self.captures.append(value)
        return self.parameter(value.type)

    def input(self, type_):
        if type_.size > self.max_size:
            raise ShapeError("too large")
        return self.capture(self.parent.like(type_)) if self.parent else self.parameter(type_)

    def value(self, least_rank=0):
        """Usually a recent value, so that operations form chains."""
        fitting = [value for value in self.pool if value.rank >= least_rank]
        if self.chance(0.75):
            fitting = [value for value in fitting if value.size > 1 and not value.dtype.is_bool]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.6) else self.pick(fitting)
        return self.like(TensorType(self.shape(least_rank), self.pick(self.dtypes)))

    def like(self, type_):
        """A value of this type."""
        same = [value for value in self.pool if value.type == type_]
        if same and self.chance(0.45):
            return self.pick(same)
        if self.pool and self.chance(0.25):
            return self.fitted(self.pick(self.pool), type_)
        if type_.shape and self.chance(0.15):
            dims = self.axes(type_.rank)
            smaller = type_.with_shape(type_.shape[axis] for axis in dims)
            return ops.Broadcast(self.like(smaller), type_.shape, dims)
        return self.literal(type_) if self.chance(0.3) else self.input(type_)

    def like_shaped(self, shape, dtype):
        return self.like(TensorType(tuple(shape), dtype))

    def literal(self, type_):
        if type_.shape and not type_.dtype.is_bool and type_.dtype.bits > 8 and self.chance(0.2):
            return ops.Iota(type_, self.rng.randrange(type_.rank))
        if self.chance(0.3) and type_.size <= self.max_size:
            data = np.random.default_rng(self.rng.getrandbits(32))
            return ops.constant(random_array(type_, data, self.chance(0.3)))
        floats = (-0.0, 0.5, math.inf, -math.inf, math.nan) if type_.dtype.is_float else ()
        return ops.splat(self.pick((0, 0, 0, 1, 1, 1, -1, 2, 3, 4, *floats)), type_)

    def fitted(self, x, type_):
        """The value cut, padded and converted to this type."""
        if x.size == type_.size:
            x = ops.reshape(x, type_.shape)
        elif x.rank != type_.rank:
            flat = self.fitted(ops.reshape(x, (x.size,)), TensorType((type_.size,), x.dtype))
            x = ops.reshape(flat, type_.shape)
        kept = [min(old, new) for old, new in zip(x.shape, type_.shape)]
        starts = [self.between(0, old - n) for old, n in zip(x.shape, kept)]
        x = ops.slice_box(x, starts, [start + n for start, n in zip(starts, kept)])
        if x.shape != type_.shape:
            low = tuple(self.between(0, new - n) for new, n in zip(type_.shape, kept))
            high = tuple(new - n - lo for new, n, lo in zip(type_.shape, kept, low))
            x = ops.Pad(x, self.fill(x.dtype), low, high, (0,) * x.rank)
        return ops.convert(x, type_.dtype)

    def fill(self, dtype):
        return ops.scalar(0, dtype) if self.chance(0.6) else self.like_shaped((), dtype)

    def index_dtype(self):
        return self.pick((I32, I32, I32, I64, I64, U32, I8, U8))

    def starts(self, shape):
        dtype = self.counters[0].dtype if self.counters else self.index_dtype()
        return tuple(self.start(extent, dtype) for extent in shape)

    def start(self, extent, dtype):
        if self.counters and self.chance(0.5):
            counter = self.counters[0]
            return self.pick((counter, counter, counter + 1, counter * 2, extent - counter))
        if self.chance(0.6):
            return ops.scalar(self.between(-1, extent + 1) if self.chance(0.6) else 0, dtype)
        return self.like_shaped((), dtype)

    def mask(self, shape):
        if not shape or self.chance(0.35):
            return self.like_shaped(shape, BOOL)
        axis = self.rng.randrange(len(shape))
        whole = self.chance(0.5)
        lanes = TensorType(shape if whole else (shape[axis],), self.index_dtype())
        bound = ops.broadcast(self.start(shape[axis], lanes.dtype), lanes.shape)
        if self.chance(0.7):
            bound = ops.splat(self.between(0, shape[axis]), lanes)
        found = ops.Compare(ops.Iota(lanes, axis if whole else 0), bound, self.pick(_DIRECTIONS))
        found = found if whole else ops.broadcast(found, shape, (axis,))
        return (
            self.pick((ops.And, ops.And, ops.Or))(found, self.mask(shape))
            if self.chance(0.3)
            else found
        )

    def indices(self, shape, extent):
        """Data, constants or a progression; perhaps masked, and often partly out of range."""
        type_ = TensorType(shape, self.index_dtype())
        if self.chance(0.35) or type_.size > self.max_size:
            found = self.like(type_)
        elif self.chance(0.4) or not shape:
            numbers = [self.between(-1, extent) for _ in range(type_.size)]
            found = ops.constant(np.reshape(numbers, shape).astype(type_.dtype.numpy))
        else:
            found = ops.Iota(type_, self.rng.randrange(len(shape)))
            if self.chance(0.5):
                found = ops.reshape(ops.Iota(type_.with_shape((type_.size,)), 0), shape)
            if self.chance(0.6):
                offset = ops.broadcast(self.start(extent // 2, type_.dtype), shape)
                found = found * self.pick((1, 1, 2, -1)) + offset
        if self.chance(0.3):
            found = ops.where(self.mask(shape), found, self.pick((-1, extent)))
        return found

    def indexing(self, x):
        """Indices, dimension numbers and slice sizes for a gather or a scatter on x."""
        batch = self.axes(x.rank, 0.15)
        rest = [axis for axis in range(x.rank) if axis not in batch]
        indexed = self.shuffled(rest)[: self.between(1, 2)]
        collapsed = tuple(
            a for a in rest if x.shape[a] and self.chance(0.7 if a in indexed else 0.1)
        )
        sizes = [self.between(min(n, 1), n) if self.chance(0.5) else n for n in x.shape]
        sizes = [min(n, 1) if a in batch + collapsed else n for a, n in enumerate(sizes)]
        lanes = self.shuffled([*batch, *[None] * self.pick((0, 1, 1, 1, 2))])
        shape = [self.extent() if axis is None else x.shape[axis] for axis in lanes]
        vector = len(shape) if self.chance(0.7) else self.between(0, len(shape))
        if len(indexed) != 1 or vector < len(shape) or self.chance(0.7):
            shape.insert(vector, len(indexed))
        paired = tuple(lanes.index(axis) + (lanes.index(axis) >= vector) for axis in batch)
        count = len(rest) - len(collapsed)
        window = sorted(self.shuffled(range(count + len(lanes)))[:count])
        dims = ops.IndexingDims(tuple(window), collapsed, indexed, vector, batch, paired)
        extent = x.shape[indexed[0]] if indexed else 1
        return self.indices(tuple(shape), extent), dims, tuple(sizes)

    def monoid(self, dtype):
        """A combining op and its neutral element."""
        if dtype.is_float or dtype.is_complex:
            choices = [(ops.Add, 0)] * 3 + [(ops.Max, -math.inf), (ops.Min, math.inf)]
        else:
            low, high = dtype.limits
            choices = [(ops.Add, 0)] * 3 + [(ops.Max, low), (ops.Min, high), (ops.Mul, 1)]
            choices += [(ops.And, -1), (ops.Or, 0), (ops.Xor, 0)]
        op, neutral = self.pick(choices)
        return ops.combiner(op, dtype), ops.scalar(neutral, dtype)

    def window(self, size):
        if self.chance(0.4):
            return ops.WindowAxis(size)
        stride, base, dilation = (self.pick((1, 1, 1, 2, 3)) for _ in range(3))
        low, high = (self.pick((0, 0, 1, 2, -1, size - 1)) for _ in range(2))
        return ops.WindowAxis(size, stride, low, high, min(base, 2), min(dilation, 2))


@step(6)
def unary(s):
    return s.pick(_UNARY)(s.value())


@step(5)
def function(s):
    x = s.value()
    return s.pick(_FUNCTIONS)(x if x.dtype.is_float else ops.convert(x, s.pick(s.dtypes)))


@step(12)
def binary(s):
    x = s.value()
    return s.pick(_BINARY)(*s.shuffled([x, s.like(x.type)]))


@step(2)
def compare(s):
    x = s.value()
    direction = s.pick(_DIRECTIONS[:2] if x.dtype.is_complex else _DIRECTIONS)
    return ops.Compare(x, s.like(x.type), direction, x.dtype.is_float and s.chance(0.1))


@step(4)
def select(s):
    x = s.value()
    if s.chance(0.15):
        return ops.Clamp(s.like(x.type), x, s.like(x.type))
    return ops.Select(s.mask(x.shape), *s.shuffled([x, s.like(x.type)]))


@step(3)
def convert(s):
    x = s.value()
    if C64 in s.dtypes and x.dtype is F32 and s.chance(0.3):
        return ops.Complex(x, s.like(x.type))
    if x.dtype.bits >= 8 and not x.dtype.is_complex and s.chance(0.15):
        return ops.Bitcast(x, DTYPES[f"{s.pick(('i', 'ui'))}{x.dtype.bits}"])
    return ops.Convert(x, s.pick(s.dtypes))


@step(3)
def transpose(s):
    x = s.value(1)
    return ops.Transpose(x, s.shuffled(range(x.rank)))


@step(1)
def reverse(s):
    x = s.value(1)
    return ops.Reverse(x, s.axes(x.rank))


@step(3)
def reshape(s):
    x = s.value()
    shape = [n for n in x.shape if n != 1 or s.chance(0.5)]
    for _ in range(s.between(1, 2)):
        at = s.between(0, len(shape))
        if at + 1 < len(shape) and s.chance(0.5):
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        elif at < len(shape) and shape[at]:
            factor = s.pick([n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
            shape[at : at + 1] = [factor, shape[at] // factor]
        else:
            shape.insert(at, 1)
    return ops.Reshape(x, s.shuffled(shape) if s.chance(0.15) else tuple(shape))


@step(3)
def broadcast(s):
    x = s.value()
    shape = [s.extent() for _ in range(x.rank + s.between(0, 2))]
    dims = s.shuffled(range(len(shape)))[: x.rank]
    dims = dims if s.chance(0.25) else tuple(sorted(dims))
    for axis, n in zip(dims, x.shape):
        if n != 1 or s.chance(0.4):
            shape[axis] = n
    return ops.Broadcast(x, tuple(shape), dims)


@step(7)
def slice_(s):
    x = s.value(1)
    starts = tuple(s.between(0, max(n - 1, 0)) if s.chance(0.5) else 0 for n in x.shape)
    limits = [s.between(min(a + 1, n), n) if s.chance(0.5) else n for a, n in zip(starts, x.shape)]
    return ops.Slice(x, starts, tuple(limits), tuple(s.pick((1, 1, 1, 1, 2, 3)) for _ in starts))


@step(4)
def pad(s):
    x = s.value(1)
    low, high = (tuple(s.pick((0, 0, 0, 1, 2, 3, -1)) for _ in x.shape) for _ in range(2))
    return ops.Pad(x, s.fill(x.dtype), low, high, tuple(s.pick((0,) * 8 + (1, 2)) for _ in low))


@step(4)
def concat(s):
    x = s.value(1)
    axis = s.rng.randrange(x.rank)
    cuts = [0, s.between(0, x.shape[axis]), x.shape[axis]]
    parts = [x] if s.chance(0.7) else [ops.slice_axis(x, axis, *cuts[i : i + 2]) for i in (0, 1)]
    for _ in range(s.between(0, 2)):
        shape = list(x.shape)
        shape[axis] = s.pick((shape[axis], s.extent()))
        parts.append(s.like_shaped(shape, x.dtype))
    return ops.Concat(s.shuffled(parts) if s.chance(0.6) else tuple(parts), axis)


@step(1)
def unrolled(s):
    """One operation on each of several slices, as a Python loop leaves it."""
    x = s.value(1)
    axis, y, op = s.rng.randrange(x.rank), s.like(x.type), s.pick(_BINARY)
    rows = range(min(x.shape[axis], 6))
    parts = [op(*[ops.slice_axis(z, axis, row, row + 1) for z in (x, y)]) for row in rows]
    if parts and s.chance(0.4):
        return sum(parts[1:], parts[0])
    return ops.Concat(s.shuffled(parts) if s.chance(0.2) else tuple(parts), axis)


@step(3)
def dynamic_slice(s):
    x = s.value(1)
    sizes = tuple(s.pick((n, min(n, 1), s.between(min(n, 1), n))) for n in x.shape)
    return ops.DynamicSlice(x, s.starts(x.shape), sizes)


@step(3)
def dynamic_update(s):
    x = s.value(1)
    sizes = [s.pick((n, min(n, 1), s.between(min(n, 1), n))) for n in x.shape]
    same = isinstance(x, ops.DynamicUpdateSlice) and s.chance(0.4)
    return ops.DynamicUpdateSlice(
        x, s.like_shaped(sizes, x.dtype), x.starts if same else s.starts(x.shape)
    )


@step(3)
def gather(s):
    x = s.value(1)
    match x.operands:
        case [ops.Scatter() as stored] if s.chance(0.5):
            return ops.Gather(x, stored.indices, stored.dims, stored.sizes)
    return ops.Gather(x, *s.indexing(x))


@step(3)
def scatter(s):
    x = s.value(1)
    indices, dims, sizes = s.indexing(x)
    shape = dims.shape(indices.shape, (sizes[axis] for axis in dims.windowed(x.rank)))
    overwrite = Region.of(scalar_parameters([x.dtype] * 2), lambda old, new: new)
    body = overwrite if s.chance(0.5) else s.monoid(x.dtype)[0]
    return ops.Scatter(body, (x,), indices, (s.like_shaped(shape, x.dtype),), dims)


@step(4)
def reduce(s):
    x = s.value(1)
    body, init = s.monoid(x.dtype)
    if isinstance(body.results[0], ops.Max | ops.Min | ops.And | ops.Or) and s.chance(0.3):
        init = s.like(init.type)  # it may be combined in any number of times
    return ops.Reduce(body, (x,), (init,), s.axes(x.rank, 0.6))


@step(1)
def argmax(s):
    def better(best, best_at, x, at):
        wins = (best > x) | best.ne(best)
        ties = best.eq(x) | (best.ne(best) & x.ne(x))
        first = ops.Select(ties, best_at < at, wins)
        return ops.Select(first, best, x), ops.Select(first, best_at, at)

    x = s.value(1)
    axis = s.rng.randrange(x.rank)
    least = ops.scalar(
        x.dtype.limits[0] if x.dtype.is_integer or x.dtype.is_bool else -math.inf, x.dtype
    )
    body = Region.of(scalar_parameters([x.dtype, I32] * 2), better)
    positions = ops.Iota(x.type.with_dtype(I32), axis)
    return ops.Reduce(body, (x, positions), (least, ops.scalar(2**31 - 1, I32)), (axis,))


@step(2)
def reduce_window(s):
    x = s.value(1)
    body, init = s.monoid(x.dtype)
    window = [s.window(s.between(1, 3)) if s.chance(0.6) else ops.WindowAxis(1) for _ in x.shape]
    if s.chance(0.3):
        axis = s.rng.randrange(x.rank)
        window = [ops.WindowAxis(1)] * x.rank
        window[axis] = ops.WindowAxis(x.shape[axis], low=x.shape[axis] - 1)  # a running total
    return ops.ReduceWindow(body, (x,), (init,), _valid(x.shape, window))


def _ordered_combiner(s, dtype):
    """An associative body that is not commutative, and its neutral elements."""
    if s.chance(0.5):  # It composes the maps t -> a * t + b.
        body = Region.of(scalar_parameters([dtype] * 4), lambda a, b, c, d: (a * c, b * c + d))
        return body, (ops.scalar(1, dtype), ops.scalar(0, dtype))
    keeps_first = s.chance(0.5)

    def nonzero(x, y):
        return ops.Select(x.ne(0), x, y) if keeps_first else ops.Select(y.ne(0), y, x)

    return Region.of(scalar_parameters([dtype] * 2), nonzero), (ops.scalar(0, dtype),)


@step(3)
def in_order(s):
    x = s.value(1)
    x = x if x.dtype.is_integer else s.like_shaped(x.shape, I32)
    body, inits = _ordered_combiner(s, x.dtype)
    xs = (x,) if len(inits) == 1 else (s.like(x.type) | 1, x)
    if s.chance(0.4):
        return ops.Reduce(body, xs, inits, s.axes(x.rank, 0.6))
    axis = s.rng.randrange(x.rank)
    extent, window = x.shape[axis], [ops.WindowAxis(1)] * x.rank
    running = ops.WindowAxis(extent, **{s.pick(("low", "high")): extent - 1})
    window[axis] = running if s.chance(0.6) else s.window(s.between(2, 4))
    return ops.ReduceWindow(body, xs, inits, _valid(x.shape, window))


@step(3)
def prefix(s):
    """Mostly as attention has it: a reduction or a product that can stop at the count."""
    x = _factor(s, 1)
    axis = s.rng.randrange(x.rank)
    count = s.like_shaped((), I32) + s.pick((0, 0, x.shape[axis] // 2))
    body, neutral = s.monoid(x.dtype)
    if s.chance(0.2):
        return ops.Prefix(x, axis, count, s.fill(x.dtype))
    if s.chance(0.6):
        return ops.Reduce(body, (ops.Prefix(x, axis, count, neutral),), (neutral,), (axis,))
    y, zero = s.like_shaped((x.shape[axis], s.extent()), x.dtype), ops.scalar(0, x.dtype)
    factors = ops.Prefix(x, axis, count, zero), ops.Prefix(y, 0, count, zero)
    return ops.Dot(*factors, ops.DotDims((axis,), (0,)), x.dtype)


def _valid(extents, window):
    """The window, if its padding cuts off no more than there is."""
    if any(w.low + w.high + n < 0 for n, w in zip(extents, window)):
        raise ShapeError("too much is cut off")
    return tuple(window)


def _factor(s, least_rank):
    x = s.value(least_rank)
    return ops.convert(x, s.pick((F32, F64, I32))) if x.dtype.is_bool else x


@step(4)
def dot(s):
    x = _factor(s, 0)
    order = s.shuffled(range(x.rank))
    contracting = order[: s.pick((0, 1, 1, 1, 1, 2))]
    batch = order[len(contracting) :][: s.pick((0, 0, 1))]
    roles = s.shuffled([*contracting, *batch, *[None] * s.pick((0, 1, 1, 1, 2))])
    y = s.like_shaped([s.extent() if axis is None else x.shape[axis] for axis in roles], x.dtype)
    paired = tuple(map(roles.index, contracting)), tuple(map(roles.index, batch))
    dtype = x.dtype
    if dtype.bits < 32 and s.chance(0.7):
        dtype = F32 if dtype.is_float else I32
    if s.chance(0.5):
        return ops.Dot(y, x, ops.DotDims(paired[0], contracting, paired[1], batch), dtype)
    return ops.Dot(x, y, ops.DotDims(contracting, paired[0], batch, paired[1]), dtype)


@step(2)
def convolution(s):
    x = _factor(s, 3)
    dims = ops.ConvDims(*[s.shuffled(range(x.rank)) for _ in range(3)])
    batch, features, *space = (x.shape[axis] for axis in dims.lhs)
    by_batch = s.chance(0.15)
    divided = batch if by_batch else features
    groups = s.pick([1, *(n for n in range(1, divided + 1) if divided % n == 0)])
    sizes = [s.between(1, 3) for _ in space]
    kernel = [
        groups * s.between(1, max(3, s.max_extent // 4)),
        features if by_batch else features // groups,
        *sizes,
    ]
    y = s.like_shaped([kernel[dims.rhs.index(axis)] for axis in range(x.rank)], x.dtype)
    window = _valid(space, list(map(s.window, sizes)))
    return ops.Convolution(x, y, dims, window, x.dtype, *((1, groups) if by_batch else (groups, 1)))


@step(1)
def sort(s):
    x = s.value(1)
    if s.chance(0.2):
        return ops.TopK(x, s.between(0, x.shape[-1]))
    xs = (x, *[s.like(x.type.with_dtype(s.pick(s.dtypes))) for _ in range(s.between(0, 1))])
    params = scalar_parameters(x.dtype for x in xs for _ in "lr")
    less = ops.Compare(*params[:2], s.pick(("LT", "GT")), x.dtype.is_float and s.chance(0.7))
    return ops.Sort(Region(params, (less,)), xs, s.rng.randrange(x.rank))


def _nested(s):
    if s.depth == 2:
        raise ShapeError("too deep")
    return s.nested()


@step(4)
def loop(s):
    inner, dtype = _nested(s), s.pick((I32, I32, I64))
    start, stride, trips = (
        s.pick((0, 0, 0, 1, 3)),
        s.pick((1, 1, 1, 2, -1)),
        s.pick((0, 1, 2, 3, 5, 6)),
    )
    inits = [ops.scalar(start, dtype), *[s.value() for _ in range(s.between(1, 3))]]
    counter, *carries = (inner.parameter(init.type) for init in inits)
    limit = ops.scalar(start + stride * trips, dtype)
    if s.chance(0.25):
        limit = inner.capture(ops.Min(ops.Max(s.like(limit.type), limit - 3), limit + 3))
    inner.counters.append(counter)
    inner.pool += [counter, *carries, inner.capture(s.value(1))]
    inner.pool.append(dynamic_slice(inner))
    inner.grow(s.between(0, 3))
    results = [counter + stride, *[_next_carry(inner, carry) for carry in carries]]
    test = counter < limit if stride > 0 else counter > limit
    cond, body = Region(tuple(inner.params), (test,)), Region(tuple(inner.params), tuple(results))
    return ops.While(tuple(inits), tuple(inner.captures), cond, body)


def _next_carry(s, carry):
    if s.chance(0.1):
        return carry
    if carry.rank and s.chance(0.5):
        axis = s.rng.randrange(carry.rank)
        shape = [min(n, 1) if at == axis else n for at, n in enumerate(carry.shape)]
        zero = ops.splat(0, s.counters[0].type)
        starts = tuple(s.counters[0] if at == axis else zero for at in range(carry.rank))
        row = s.fitted(s.value(), carry.type.with_shape(shape))
        return ops.DynamicUpdateSlice(carry, row, starts)
    new = s.fitted(s.value(), carry.type)
    return s.pick((ops.Add, ops.Add, ops.Max, ops.Mul))(carry, new) if s.chance(0.7) else new


@step(2)
def branch(s):
    inner, is_if = _nested(s), s.chance(0.5)
    shared = [inner.capture(s.value()) for _ in range(s.between(1, 2))]
    types = [s.pick(shared).type for _ in range(s.between(1, 2))]
    outcomes = []
    for _ in range(2 if is_if else s.between(1, 3)):
        inner.pool = list(shared)
        inner.grow(s.between(0, 2))
        outcomes.append(tuple(inner.fitted(inner.value(), type_) for type_ in types))
    branches = tuple(Region(tuple(inner.params), results) for results in outcomes)
    return ops.Case(s.like_shaped((), BOOL if is_if else I32), tuple(inner.captures), branches)
