"""`FftColumns` as Stockham's passes. Each is an ordinary stage, so they fuse as stages do."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.fusion import combiners
from tensorweld.ir import index, ops
from tensorweld.ir.index import Index, axes_in
from tensorweld.ir.kernel import Reduction, Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.ops.fourier import small_factors
from tensorweld.ir.scalars import Tensor, load, new_variable
from tensorweld.ir.steps import Block, Call, Kernel, Step, Tensors
from tensorweld.ir.types import Array, DType

_LARGEST_WRITTEN_OUT = 8


class _Complex(NamedTuple):
    re: Value
    im: Value

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.re + other.re, self.im + other.im)

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(ops.Fma(a, c, -(b * d)), ops.Fma(a, d, b * c))

    def turned(self, power: int, n: int) -> _Complex:
        """Multiplies by a twiddle factor. Multiples of a quarter turn are exact."""
        re, im = self
        if 4 * power % n == 0:
            return _Complex(*[(re, im), (im, -re), (-re, -im), (-im, re)][4 * power // n % 4])
        root = cmath.exp(-2j * math.pi * (power % n) / n)
        return self.times(_Complex(*(ops.scalar(x, re.dtype) for x in (root.real, root.imag))))


def _transform(xs: Sequence[_Complex]) -> list[_Complex]:
    n = len(xs)
    if n % 2 == 0:
        even, odd = _transform(xs[::2]), _transform(xs[1::2])
        turned = [x.turned(k, n) for k, x in enumerate(odd)]
        return [even[k].plus(x.turned(half, 2)) for half in (0, 1) for k, x in enumerate(turned)]
    results = [xs[0]] * n
    for t in range(1, n):
        results = [total.plus(xs[t].turned(t * k, n)) for k, total in enumerate(results)]
    return results


def _radices(n: int) -> list[int]:
    """Odd primes, and the power of two in the fewest and most even factors."""
    odd = [prime for prime in small_factors(n) or () if prime > 2]
    twos = (n // math.prod(odd)).bit_length() - 1
    passes = math.ceil(twos / math.log2(_LARGEST_WRITTEN_OUT))
    return odd + [1 << (twos + at) // passes for at in range(passes)]


def _roots(powers: Array, n: int, dtype: DType) -> Callable[[Index], _Complex]:
    """A lookup table of twiddle factors: these powers of the root of unity."""
    roots = np.exp(-2j * np.pi * (powers % n) / n)
    table = np.stack([roots.real, roots.imag]).astype(dtype.numpy)
    tensor = Tensor(table.shape, dtype, contents=table)
    return lambda at: _Complex(load(tensor, at), load(tensor, at + powers.size))


def _one_pass(
    sources: Tensors, targets: Tensors, shape: Sequence[int], done: int, radix: int
) -> Stage:
    """`done` is the product of the earlier radices."""
    (batch, n, columns), dtype = shape, targets[0].dtype
    rest = n // (done * radix)
    extents = batch, rest, radix, done, columns, radix
    b, j, q, k, c, t = (index.counter(index.fresh_name(), extent) for extent in extents)

    def given(t: Index) -> _Complex:
        offset = index.flatten((b, t, j, k, c), (batch, radix, rest, done, columns))
        return _Complex(*(load(source, offset) for source in sources))

    def writes(q: Index, z: Sequence[Value]) -> list[Write]:
        offset = index.flatten((b, j, q, k, c), extents[:5])
        return [Write(target, offset, part) for target, part in zip(targets, z)]

    if radix > _LARGEST_WRITTEN_OUT:
        powers = np.outer(range(radix), range(radix * done))
        term = given(t).times(_roots(powers, radix * done, dtype)((t * radix + q) * done + k))
        zeros, accs = (ops.scalar(0, dtype),) * 2, (new_variable(dtype), new_variable(dtype))
        body = combiners.monoid_body([ops.Add] * 2, [dtype] * 2)
        sums = (Reduction(body, zeros, tuple(term), accs),)
        return Stage(
            axes_in((b, j, q, k, c)),
            tuple(writes(q, accs)),
            axes_in([t]),
            sums,
            location=targets[0].location,
        )
    xs = [given(index.const(at)) for at in range(radix)]
    if done > 1:
        turn = _roots(np.outer(range(radix), range(done)), radix * done, dtype)
        xs[1:] = [xs[at].times(turn(k + at * done)) for at in range(1, radix)]
    written = (w for at, z in enumerate(_transform(xs)) for w in writes(index.const(at), z))
    return Stage(axes_in((b, j, k, c)), tuple(written), location=targets[0].location)


def _passes(call: Call, shape: Sequence[int]) -> Iterator[Kernel]:
    sources, radices = call.consumes, _radices(shape[1]) or [1]
    for output in call.outputs:
        output.base = None
    for at, radix in enumerate(radices):
        fresh = tuple(Tensor(x.shape, x.dtype, x.location) for x in call.outputs)
        targets = fresh if at + 1 < len(radices) else call.outputs
        yield Kernel((_one_pass(sources, targets, shape, math.prod(radices[:at]), radix),))
        sources = targets


def expand_transforms(block: Block) -> Block:
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Call) and isinstance(step.op, ops.FftColumns):
            steps += _passes(step, step.op.matrices.shape)
        else:
            steps.append(step)
    return Block(tuple(steps), block.results)
