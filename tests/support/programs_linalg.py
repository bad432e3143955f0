"""Random linalg programs, with results from NumPy code that shares nothing with the compiler.

Every float is a small whole number, so any order of evaluation gives the same values.
"""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

_TYPES = {"f32": np.float32, "f64": np.float64, "i32": np.int32, "i64": np.int64}
_ARITHMETIC = [
    (np.add, "addf", "addi"),
    (np.add, "addf", "addi"),
    (np.subtract, "subf", "subi"),
    (np.multiply, "mulf", "muli"),
    (np.maximum, "maximumf", "maxsi"),
    (np.minimum, "minimumf", "minsi"),
]
_LARGEST_FLOAT = 2**14
_MOST_POINTS = 6000


class _InexactError(Exception):
    pass


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


def _listed(items):
    return ", ".join(map(str, items))


class _Writer:
    """Each op adds a line, and a function that does the same to a dict of arrays."""

    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.rng.choice, self.rng.randint
        self.element = self.pick(["f32", "f32", "f64", "i32", "i32", "i64"])
        self.dtype, self.is_float = _TYPES[self.element], self.element[0] == "f"
        self.largest = self.pick([5, 9, 20, 40])
        self.params, self.entry, self.inputs = [], [], {}
        self.lines, self.actions, self.pool = [], [], []
        self._numbers = itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def fresh(self):
        return f"%v{next(self._numbers)}"

    def type(self, shape):
        return f"tensor<{''.join(f'{n}x' for n in shape)}{self.element}>"

    def group(self, word, tensors):
        types = _listed(self.type(x.shape) for x in tensors)
        return f"{word}({_listed(x.name for x in tensors)} : {types})" if tensors else ""

    def constant(self, number, type_=None):
        literal = f"{number}.0" if self.is_float and not type_ else number
        self.entry.append(
            f"{(name := self.fresh())} = arith.constant {literal} : {type_ or self.element}"
        )
        return name

    def emit(self, text, shape, compute):
        name = self.fresh()
        self.lines.append(f"{name} = {text}")

        def act(values):
            values[name] = np.asarray(compute(values), self.dtype)
            self.require_exact(values[name])

        self.actions.append(act)
        return _Tensor(name, tuple(shape))

    def require_exact(self, array):
        if self.is_float and np.abs(array).max(initial=0) > _LARGEST_FLOAT:
            raise _InexactError

    def extent(self):
        return self.between(1, self.largest if self.chance(0.6) else 4)

    def argument(self, shape):
        name, mark = self.fresh(), " {bufferization.writable = true}" * self.chance(0.4)
        self.inputs[name] = np.asarray(self.data.integers(-3, 4, shape), self.dtype)
        declared = self.type("?" if self.chance(0.1) else n for n in shape)
        if "?" in declared:
            self.entry.append(
                f"{name} = tensor.cast {name}_open : {declared} to {self.type(shape)}"
            )
        self.params.append(f"{name}{'_open' * ('?' in declared)}: {declared}{mark}")
        return _Tensor(name, tuple(shape))

    def tensor(self, least_rank=0):
        fitting = [x for x in self.pool if len(x.shape) >= least_rank]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.6) else self.pick(fitting)
        return self.argument([self.extent() for _ in range(max(least_rank, self.between(1, 2)))])

    def shaped(self, shape):
        same = [x for x in self.pool if x.shape == tuple(shape)]
        if same and self.chance(0.75):
            return self.pick(same)
        if self.chance(0.6):
            return self.argument(shape)
        number, empty = self.pick([0, 0, 1, -2]), self.group("outs", [self.empty(shape)])
        filled = f"linalg.fill ins({self.constant(number)} : {self.element}) {empty}"
        return self.emit(f"{filled} -> {self.type(shape)}", shape, lambda _: np.full(shape, number))

    def empty(self, shape):
        return self.emit(f"tensor.empty() : {self.type(shape)}", shape, lambda _: np.zeros(shape))

    def scalar_op(self, body, x, y, choice=None):
        """x and y are pairs of a name and a function of the block's arguments."""
        function, *names = choice or self.pick(_ARITHMETIC)
        name = self.fresh()
        body.append(f"{name} = arith.{names[not self.is_float]} {x[0]}, {y[0]} : {self.element}")

        def compute(scalars):
            self.require_exact(result := function(x[1](scalars), y[1](scalars)))
            return result

        return name, compute

    def access(self, loops):
        """For each axis, the coefficient of each loop and an offset; and the least shape."""
        axes = []
        for loop in self.rng.sample(range(len(loops)), self.between(0, min(len(loops), 3))):
            terms, offset = {loop: self.pick([1, 1, 1, 1, 1, 2, -1])}, self.pick([0, 0, 0, 0, 1])
            if self.chance(0.15):
                terms.setdefault(self.rng.randrange(len(loops)), 1)
            axes.append((terms, offset + (loops[loop] - 1) * (terms[loop] < 0)))
        ends = (sum(max(c, 0) * (loops[n] - 1) for n, c in terms.items()) + k for terms, k in axes)
        return axes, [end + 1 for end in ends]

    def generic(self, x):
        """x's axes and the output's give the loops their extents."""
        loops = [*x.shape, *[self.extent() for _ in range(self.pick([0, 0, 1]))]]
        loops = loops if math.prod(loops) <= _MOST_POINTS else list(x.shape)
        order = self.rng.sample(range(len(loops)), len(loops))
        kept = [n for n in order if n >= len(x.shape) or self.chance(0.75)]
        kept = sorted(kept) if self.chance(0.6) else kept
        reduced = [n for n in range(len(loops)) if n not in kept]
        ins, maps = [x], [[({n: 1}, 0) for n in range(len(x.shape))]]
        for _ in range(self.between(0, 2)):
            axes, shape = self.access(loops)
            ins.append(self.shaped(shape))
            maps.append(axes)
        shape = [loops[n] for n in kept]
        out, body = self.shaped(shape), []
        maps.append([({n: 1}, 0) for n in kept])
        names = [self.fresh() for _ in maps]
        *terms, old = [(name, lambda s, at=at: s[at]) for at, name in enumerate(names)]
        if loops and self.chance(0.25):
            n, (index, cast, real) = self.rng.randrange(len(loops)), [self.fresh() for _ in "icr"]
            whole = "i32" if self.is_float else self.element
            body += [f"{index} = linalg.index {n} : index"]
            body += [f"{cast} = arith.index_cast {index} : index to {whole}"]
            body += [f"{real} = arith.sitofp {cast} : i32 to {self.element}"] * self.is_float
            terms.append((real if self.is_float else cast, lambda s: s[-1][n].astype(self.dtype)))
        value = terms[0]
        for term in terms[1:]:
            value = self.scalar_op(body, *self.rng.sample([value, term], 2))
        if reduced or self.chance(0.4):
            value = self.scalar_op(body, *self.rng.sample([value, old], 2))
        if reduced and self.chance(0.15):  # No monoid, so the order of the trips shows.
            value = self.scalar_op(body, value, terms[0])

        def compute(values):
            grid = dict(zip(kept, np.indices(shape)))
            total = values[out.name]
            for point in np.ndindex(*[loops[n] for n in reduced]):
                at = grid | dict(zip(reduced, np.array(point)))
                places = [[sum(c * at[n] for n, c in t.items()) + k for t, k in m] for m in maps]
                scalars = [values[y.name][tuple(place)] for y, place in zip(ins, places)]
                total = np.broadcast_to(value[1]([*scalars, total, at]), shape)
            return total

        def spelled(axes):
            sums = (" + ".join([*(f"d{n} * {c}" for n, c in t.items()), str(k)]) for t, k in axes)
            return (
                f"affine_map<({_listed(f'd{n}' for n in range(len(loops)))}) -> ({_listed(sums)})>"
            )

        kinds = _listed('"parallel"' if n in kept else '"reduction"' for n in range(len(loops)))
        text = (
            f"linalg.generic {{indexing_maps = [{_listed(map(spelled, maps))}], "
            f"iterator_types = [{kinds}]}} {self.group('ins', ins)} {self.group('outs', [out])} {{",
            f"^bb0({_listed(f'{name}: {self.element}' for name in names)}):",
            *body,
            f"linalg.yield {value[0]} : {self.element}\n}} -> {self.type(shape)}",
        )
        return self.emit("\n".join(text).replace(" * 1 ", " ").replace(" + 0", ""), shape, compute)

    def named(self, op, ins, out, compute, attributes=None):
        operands = f"linalg.{op} {self.group('ins', ins)} {self.group('outs', [out])}"
        text = f"{operands} {attributes or f'-> {self.type(out.shape)}'}"
        return self.emit(text, out.shape, lambda v: compute(*[v[x.name] for x in (*ins, out)]))

    def elementwise(self, x):
        op, function = self.pick([("add", np.add), ("sub", np.subtract), ("max", np.maximum)])
        ins, out = [x, self.shaped(x.shape)], self.shaped(x.shape)
        return self.named(op, ins, out, lambda a, b, _: function(a, b))

    def matmul(self, x):
        x, columns = x if len(x.shape) == 2 else self.shaped((self.extent(),) * 2), self.extent()
        ins, out = [x, self.shaped((x.shape[1], columns))], self.shaped((x.shape[0], columns))

        def compute(a, b, c):
            self.require_exact(abs(a) @ abs(b) // 256)
            return c + a @ b

        return self.named("matmul", ins, out, compute)

    def transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        out = self.shaped([x.shape[n] for n in order])
        return self.named(
            "transpose", [x], out, lambda a, _: a.transpose(order), f"permutation = {order}"
        )

    def box(self, shape):
        """Offsets, sizes and strides. An offset may be the name of a counter."""
        strides = [self.pick([1, 1, 1, 2]) for _ in shape]
        sizes = [self.between(1, (n - 1) // step + 1) for n, step in zip(shape, strides)]
        room = (n - 1 - (size - 1) * step for n, size, step in zip(shape, sizes, strides))
        return [self.between(0, n) for n in room], sizes, strides

    @staticmethod
    def slices(values, box):
        spans = ((values.get(at, at), size, step) for at, size, step in zip(*box))
        return tuple(slice(at, at + (size - 1) * step + 1, step) for at, size, step in spans)

    def extract(self, x, box=None):
        box = box or self.box(x.shape)
        place = " ".join(f"[{_listed(part)}]" for part in box)
        text = f"tensor.extract_slice {x.name}{place} : {self.type(x.shape)} to {self.type(box[1])}"
        return self.emit(text, box[1], lambda v: v[x.name][self.slices(v, box)])

    def insert(self, x, box=None, source=None):
        box = box or self.box(x.shape)
        if source is None:
            source = (
                self.shaped(box[1]) if self.chance(0.4) else self.elementwise(self.extract(x, box))
            )

        def compute(values):
            result = values[x.name].copy()
            result[self.slices(values, box)] = values[source.name]
            return result

        place, types = " ".join(f"[{_listed(part)}]" for part in box), self.type(box[1])
        text = f"{source.name} into {x.name}{place} : {types} into {self.type(x.shape)}"
        return self.emit(f"tensor.insert_slice {text}", x.shape, compute)

    def pad(self, x):
        low, high = ([self.pick([0, 0, 1, 2]) for _ in x.shape] for _ in "lh")
        shape, fill = [*map(sum, zip(low, x.shape, high))], self.pick([0, 0, 2])
        block = f"^bb0({_listed(f'{self.fresh()}: index' for _ in shape)}):"
        text = (
            f"tensor.pad {x.name} low{low} high{high} {{\n{block}\ntensor.yield "
            f"{self.constant(fill)} : {self.element}\n}} : "
            f"{self.type(x.shape)} to {self.type(shape)}"
        )
        widths = list(zip(low, high))
        return self.emit(text, shape, lambda v: np.pad(v[x.name], widths, constant_values=fill))

    def concat(self, x):
        axis, y = self.rng.randrange(len(x.shape)), self.shaped(x.shape)
        shape = [n * (1 + (at == axis)) for at, n in enumerate(x.shape)]
        types = f"({self.type(x.shape)}, {self.type(x.shape)}) -> {self.type(shape)}"
        text = f"tensor.concat dim({axis}) {x.name}, {y.name} : {types}"
        return self.emit(text, shape, lambda v: np.concatenate([v[x.name], v[y.name]], axis))

    def collapse(self, x):
        cut = self.between(0, len(x.shape) - 1)
        groups = [list(part) for part in (range(cut), range(cut, len(x.shape))) if part]
        shape = [math.prod(x.shape[n] for n in group) for group in groups]
        text = f"{x.name} {groups} : {self.type(x.shape)} into {self.type(shape)}"
        return self.emit(f"tensor.collapse_shape {text}", shape, lambda v: v[x.name].reshape(shape))

    def loop(self, x):
        """Each trip rewrites a block of the carry, from that block or from a fixed one."""
        counter, carry, box = self.fresh(), _Tensor(self.fresh(), x.shape), self.box(x.shape)
        axis, step = self.rng.randrange(len(x.shape)), self.between(1, 3)
        end = min(x.shape[axis] - (box[1][axis] - 1) * box[2][axis], 8 * step)
        moving = [counter if at == axis else n for at, n in enumerate(box[0])], *box[1:]
        outer = self.lines, self.actions, self.pool
        self.lines, self.actions, self.pool = [], [], [*self.pool, carry]
        self.pool.append(
            self.extract(self.pick([carry, carry, x]), self.pick([moving, moving, box]))
        )
        if self.chance(0.3):
            self.pool.append(self.generic(self.pool[-1]))
        result = self.insert(carry, moving, self.elementwise(self.shaped(box[1])))
        result = self.elementwise(result) if self.chance(0.2) else result
        lines, actions = self.lines, self.actions
        self.lines, self.actions, self.pool = outer

        def compute(values):
            inner = {**values, result.name: values[x.name]}
            for inner[counter] in range(0, end, step):
                inner[carry.name] = inner[result.name]
                for act in actions:
                    act(inner)
            return inner[result.name]

        start, limit, stride = (self.constant(n, "index") for n in (0, end, step))
        head = f"scf.for {counter} = {start} to {limit} step {stride}"
        head += f" iter_args({carry.name} = {x.name}) -> ({self.type(x.shape)}) {{"
        tail = f"scf.yield {result.name} : {self.type(x.shape)}\n}}"
        return self.emit("\n".join([head, *lines, tail]), x.shape, compute)

    def program(self):
        steps = [self.generic] * 6 + [self.elementwise, self.matmul, self.transpose, self.extract]
        steps += [self.insert, self.insert, self.pad, self.concat, self.collapse, *[self.loop] * 2]
        for _ in range(self.between(2, 7)):
            made = self.pick(steps)(self.tensor(least_rank=1))
            if math.prod(made.shape) <= _MOST_POINTS and len(made.shape) <= 4:
                self.pool.append(made)
        results = [x for x in self.pool[:-1] if self.chance(0.3)] + [made]
        values = dict(self.inputs)
        for act in self.actions:
            act(values)
        types = _listed(self.type(x.shape) for x in results)
        lines = [
            f"func.func @main({_listed(self.params)}) -> ({types}) {{",
            *self.entry,
            *self.lines,
        ]
        lines.append(f"return {_listed(x.name for x in results)} : {types}\n}}\n")
        return "\n".join(lines), list(self.inputs.values()), [values[x.name] for x in results]


def generate(seed):
    """The text, its arguments and its results."""
    for attempt in itertools.count():
        try:
            with np.errstate(all="ignore"):
                return _Writer(seed + (attempt << 40)).program()
        except _InexactError:
            continue
