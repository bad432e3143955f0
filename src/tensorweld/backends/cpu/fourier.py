"""The routine for `FftColumns`. A task takes a panel of columns, one in each vector lane.
Matrices of one column are taken several at a time instead, and transposed on their way in and out.

Each pass is a loop of small transforms that are done in registers. They decimate in frequency, in
place, so that a panel takes half as much of L1 as Stockham's would. The digit reversal that this
leaves is undone as the panel goes back from scratch.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu import tasks
from tensorweld.backends.cpu.access import MemRef
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    ModuleBuilder,
    Register,
    constant_vector,
    from_bits,
    literal,
    memory_type,
)
from tensorweld.ir.loops import padded
from tensorweld.ir.ops.fourier import (
    FftColumns,
    bluestein_tables,
    convolution_length,
    small_factors,
)
from tensorweld.ir.types import I32, Array, DType

_LARGEST_WRITTEN_OUT = 13
"""The code for a prime grows with its square, so a larger one gets loops."""
_PADDING_ROWS = 13
"""Spare rows, so that the areas of scratch do not compete for the same sets of the cache."""


class _Complex(NamedTuple):
    re: Register
    im: Register


class _Panel(NamedTuple):
    """Where the first row starts, how far apart rows lie, and which lanes exist if not all."""

    starts: _Complex
    stride: int
    mask: Register | None = None
    is_real: bool = False
    """Its imaginary part is read as zero, and is never written."""


_Store = Callable[[Sequence[Register | int], Sequence[_Complex]], None]


def fft_function(
    module: ModuleBuilder, op: FftColumns, instrument: tasks.Instrument | None
) -> tuple[tasks.TaskFunction, int]:
    """A function of the op's parts, and the bytes of scratch that it needs."""
    type_, is_real, out = op.matrices, len(op.parts) == 1, FunctionBuilder(module)
    (batch, n, columns), itemsize = type_.shape, type_.dtype.itemsize
    side_by_side = batch if columns == 1 else columns
    lanes = min(module.machine.vector_bytes // itemsize, padded(side_by_side))
    panels, primes = -(-side_by_side // lanes), small_factors(n)
    length = n if primes else convolution_length(n)
    height = length + -length % lanes + _PADDING_ROWS
    code = _Emitter(out, type_.dtype, lanes)
    buffers, scratch = tasks.buffers_of(out, len(op.parts)), tasks.own_scratch(out)
    is_in_place = primes and primes[0] <= _LARGEST_WRITTEN_OUT and not is_real
    scratch_bytes = (2 if is_in_place else 4) * height * lanes * itemsize
    if instrument:
        instrument(out, [*buffers, scratch], scratch_bytes)
    areas = [out.address(scratch, code.element, at * height * lanes) for at in range(4)]
    panel, spare = (_Panel(_Complex(*areas[at : at + 2]), lanes) for at in (0, 2))
    whole = _Panel(_Complex(buffers[0], buffers[-1]), columns, is_real=is_real)
    count = panels if columns == 1 else batch * panels
    with tasks.counted_loop(out, count, over_tasks=True) as task:
        first = out.binary("mul", out.binary("urem", task, panels), lanes)
        if columns == 1:
            # Spare lanes repeat the last signal, and store what its own lane does.
            last = literal("i64", batch - 1)
            own = (out.intrinsic("umin", out.binary("add", first, k), last) for k in range(lanes))
            signals = [out.binary("mul", row, n) for row in own]
            source = panel._replace(is_real=is_real)
            target = spare._replace(is_real=True) if is_real else panel
            code.transpose_signals(whole, signals, source, n, None)
        else:
            matrix = out.binary("mul", out.binary("udiv", task, panels), n * columns)
            starts = code.shifted(whole.starts, out.binary("add", matrix, first))
            source = target = whole._replace(starts=starts, mask=code.lanes_before(columns, first))
        rows = np.arange(n)
        if not primes:
            _bluestein(code, source, target, panel, spare, n)
        elif is_real:
            _hartley(code, source, target, panel, spare, n)
        else:
            rows = code.passes(source, target, panel, spare, n)
        if columns == 1:
            code.transpose_signals(whole, signals, target, n, rows)
    return tasks.define(out, count), scratch_bytes


def _hartley(
    code: _Emitter, source: _Panel, target: _Panel, panel: _Panel, spare: _Panel, n: int
) -> None:
    """A frequency that the passes leave out is the conjugate of its negative."""
    rows = code.passes(source, panel, panel, spare, n)
    mirrored = rows[-np.arange(n)]
    factors = np.where(rows <= mirrored, 1 + 1j, 1 - 1j)
    code.multiply_rows(panel, target, factors, np.minimum(rows, mirrored))


def _bluestein(
    code: _Emitter, source: _Panel, target: _Panel, panel: _Panel, spare: _Panel, n: int
) -> None:
    """A convolution with a chirp. Exchanging the parts before and after makes the inverse."""
    chirp, kernel = bluestein_tables(n)
    code.multiply_rows(source, panel, chirp)
    code.clear_rows(panel, n, len(kernel))
    rows = code.passes(panel, panel, panel, spare, len(kernel))
    swapped = spare._replace(starts=_Complex(spare.starts.im, spare.starts.re))
    code.multiply_rows(panel, swapped, kernel, rows)
    rows = code.passes(spare, spare, spare, panel, len(kernel))
    code.multiply_rows(swapped, target, chirp, rows[:n])


def _radices(n: int, largest: int) -> list[int]:
    """The fewest factors that fit in registers, as even as they can be made."""
    primes = small_factors(n) or []
    for count in range(1, len(primes)):
        radices = [1] * count
        for prime in primes:
            radices[radices.index(min(radices))] *= prime
        if all(radix <= largest or radix in primes for radix in radices):
            return sorted(radices)  # the last pass has no twiddles, so it has room for the largest
    return primes


class _Variable:
    """A stack slot for each part, which LLVM promotes to registers."""

    def __init__(self, out: FunctionBuilder, z: _Complex) -> None:
        self._out, self._like, self._slots = out, z.re, [out.alloca(x.type, 64) for x in z]
        self.set(z)

    def get(self) -> _Complex:
        out, x = self._out, self._like
        return _Complex(
            *(out.compute(x.element, x.width, f"load {x.type}, {at}") for at in self._slots)
        )

    def set(self, z: _Complex) -> None:
        self._out.lines += [f"store {x}, {at}" for x, at in zip(z, self._slots)]


class _Emitter:
    def __init__(self, out: FunctionBuilder, dtype: DType, lanes: int) -> None:
        self._out, self._dtype, self._lanes = out, dtype, lanes
        self.element, self._zero = memory_type(dtype), self._number(0)

    def passes(self, source: _Panel, target: _Panel, panel: _Panel, spare: _Panel, n: int) -> Array:
        """Transform by way of the panel. Returns the target's row for each frequency.

        Of a real source, it computes only the blocks up to the middle one of the first pass.
        """
        radices, count = _radices(n, self._out.module.machine.vector_registers // 2), n
        radices = radices[::-1] if source.is_real else radices
        frequencies = np.arange(n).reshape(radices[::-1]).T.ravel()  # of each row, at the end
        order = None if target is panel else frequencies
        stops = [source, *[panel] * (len(radices) - 1), target]
        for at, radix in enumerate(radices):
            rest, is_prime = math.prod(radices[at:]), small_factors(radix) == [radix]
            room = spare if is_prime and radix > _LARGEST_WRITTEN_OUT else None
            own_order = order if rest == radix else None
            self._butterflies(stops[at], stops[at + 1], count, rest, radix, room, own_order)
            count = n // radices[0] * (radices[0] // 2 + 1) if source.is_real else n
        return np.argsort(frequencies) if order is None else np.arange(n)

    def multiply_rows(
        self, source: _Panel, target: _Panel, factors: Array, rows: Array | None = None
    ) -> None:
        """Each row of the target becomes a factor times that of the source, or one of `rows`."""
        out, table = self._out, self._out.table(factors.view(float).astype(self._dtype.numpy))
        with tasks.counted_loop(out, len(factors)) as row:
            origin = self._from_row(source, row if rows is None else self._look_up(rows, row))
            pair = out.address(table, self.element, out.binary("mul", row, 2))
            z = self._product(self._load(origin, 0), *(self._load_splat(pair, k) for k in (0, 1)))
            self._store_rows([(self._from_row(target, row), 0)], [z])

    def clear_rows(self, panel: _Panel, start: int, end: int) -> None:
        with tasks.counted_loop(self._out, end - start) as row:
            self._store(self._from_row(panel, row), start, _Complex(self._zero, self._zero))

    def _butterflies(
        self,
        source: _Panel,
        target: _Panel,
        n: int,
        rest: int,
        radix: int,
        room: _Panel | None,
        order: Array | None,
    ) -> None:
        """A pass over `n` rows, in blocks of `rest`. A large prime needs `room`.

        The last pass may be given the `order`: the row of the target for each of its own.
        """
        out, spacing = self._out, rest // radix
        step = spacing if order is None else n // radix
        powers = np.outer(range(spacing), range(1, radix))
        twiddles = np.exp(-2j * np.pi * powers / rest).view(float).astype(self._dtype.numpy)
        with tasks.counted_loop(out, n // rest) as block, tasks.counted_loop(out, spacing) as j:
            row = out.binary("add", out.binary("mul", block, rest), j)
            source = self._from_row(source, row)
            target = self._from_row(target, row if order is None else self._look_up(order, row))
            first_twiddle = out.binary("mul", j, 2 * (radix - 1))
            own_twiddles = out.address(out.table(twiddles), self.element, first_twiddle)

            def store(frequencies: Sequence[Register | int], results: Sequence[_Complex]) -> None:
                ks = [literal("i64", k) if isinstance(k, int) else k for k in frequencies]
                turned = list(results)
                for at, k in enumerate(ks if rest > radix else ()):
                    if frequencies[at] != 0:
                        pair = out.address(own_twiddles, self.element, out.binary("mul", k, 2))
                        twiddle = (self._load_splat(pair, part) for part in (-2, -1))
                        turned[at] = self._product(results[at], *twiddle)
                rows = (self._from_row(target, out.binary("mul", k, step)) for k in ks)
                self._store_rows([(panel, 0) for panel in rows], turned)

            if room:
                self._looped_dft(
                    source, spacing, radix, room._replace(is_real=source.is_real), store
                )
            else:
                given = [self._load(source, k * spacing) for k in range(radix)]
                kept = radix // 2 + 1 if source.is_real else radix
                store(range(kept), self._dft(given)[:kept])

    def _looped_dft(
        self, source: _Panel, spacing: int, n: int, room: _Panel, store: _Store
    ) -> None:
        """`_dft_odd` as a product with a table, a register tile of frequencies at a time."""
        out, half, first = self._out, n // 2, self._load(source, 0)
        total = _Variable(out, first)
        with tasks.counted_loop(out, half) as j:
            rows = out.binary("add", j, 1), out.binary("sub", literal("i64", n - 1), j)
            pair = [
                self._load(self._from_row(source, out.binary("mul", x, spacing)), 0) for x in rows
            ]
            folded = [self._each(opcode, *pair) for opcode in ("fadd", "fsub")]
            for at, z in enumerate(folded):
                self._store(self._from_row(room, out.binary("mul", j, 2)), at, z)
            total.set(self._each("fadd", total.get(), folded[0]))
        store([0], [total.get()])

        # The last tile overlaps the one before it.
        tile = min(out.module.machine.vector_registers // (2 if source.is_real else 4) - 1, 6)
        starts = np.minimum(range(0, half, tile), half - tile)
        powers = np.arange(1, half + 1)[:, None] * (starts[:, None, None] + range(1, tile + 1))
        table = np.exp(2j * np.pi * (powers % n) / n).view(float).astype(self._dtype.numpy)
        with tasks.counted_loop(out, len(starts)) as number:
            zero = _Complex(self._zero, self._zero)
            sums = [[_Variable(out, start) for _ in range(tile)] for start in (first, zero)]
            with tasks.counted_loop(out, half) as j:
                entry = out.binary("add", out.binary("mul", number, half), j)
                factors = out.address(
                    out.table(table), self.element, out.binary("mul", entry, 2 * tile)
                )
                for part, accumulators in enumerate(sums):
                    z = self._load(self._from_row(room, out.binary("mul", j, 2)), part)
                    for k, own in enumerate(accumulators):
                        factor = self._load_splat(factors, 2 * k + part)
                        own.set(self._plus_scaled(own.get(), z, factor))
            start = out.intrinsic(
                "umin", out.binary("mul", number, tile), literal("i64", half - tile)
            )
            for at, (cosines, sines) in enumerate(zip(*sums), 1):
                even, odd = cosines.get(), self._times_i(sines.get())
                frequency = out.binary("add", start, at)
                results = [self._each(opcode, even, odd) for opcode in ("fsub", "fadd")]
                both = frequency, out.binary("sub", literal("i64", n), frequency)
                kept = 1 if source.is_real else 2
                store(both[:kept], results[:kept])

    def transpose_signals(
        self,
        whole: _Panel,
        signals: Sequence[Register],
        panel: _Panel,
        n: int,
        order: Array | None,
    ) -> None:
        """Copy the signals at these offsets to the panel's columns, a square at a time.

        Or copy them back, given the `order`: the panel's row for each element.
        """
        out, lanes, inward = self._out, self._lanes, order is None
        with tasks.counted_loop(out, -(-n // lanes)) as square:
            first = out.binary("mul", square, lanes)
            parts, mask = self.shifted(whole.starts, first), self.lanes_before(n, first)
            outside = [(_Panel(self.shifted(parts, x), 0, mask, whole.is_real), 0) for x in signals]
            rows = [out.binary("add", first, k) for k in range(lanes)]
            if order is not None:
                rows = [self._look_up(np.pad(order, (0, -n % lanes)), row) for row in rows]
            inside = [(self._from_row(panel, row), 0) for row in rows]
            sources, targets = (outside, inside) if inward else (inside, outside)
            turned = map(self._transposed, zip(*(self._load(*source) for source in sources)))
            self._store_rows(targets, list(map(_Complex, *turned)))

    def _transposed(self, rows: Sequence[Register]) -> Sequence[Register]:
        """Each round exchanges one bit of the row's number with that bit of the lane's."""
        rows, lanes = list(rows), self._lanes
        for bit in (1 << at for at in range(lanes.bit_length() - 1)):
            lower = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            upper = [lane + bit for lane in lower]
            for at in (row for row in range(lanes) if not row & bit):
                x, y = rows[at], rows[at + bit]
                rows[at], rows[at + bit] = (
                    self._out.shuffle(x, half, y) for half in (lower, upper)
                )
        return rows

    # Memory

    def shifted(self, parts: _Complex, offset: Register) -> _Complex:
        return _Complex(*(self._out.address(part, self.element, offset) for part in parts))

    def lanes_before(self, end: int, first: Register) -> Register | None:
        """The mask for a vector that starts at `first`, unless whole vectors reach the end."""
        out, lanes = self._out, self._lanes
        if end % lanes == 0:
            return None
        left = out.splat(out.binary("sub", literal("i64", end), first), lanes)
        return out.binary("icmp ult", constant_vector("i64", range(lanes)), left)

    def _look_up(self, table: Array, at: Register) -> Register:
        out = self._out
        entry = MemRef(out, out.address(out.table(table.astype(np.int32)), "i32", at), I32)
        return out.int_cast(entry.load([0]), "i64")

    def _from_row(self, panel: _Panel, row: Register) -> _Panel:
        offset = self._out.binary("mul", row, panel.stride)
        return panel._replace(starts=self.shifted(panel.starts, offset))

    def _addresses(self, panel: _Panel, row: int) -> list[Register]:
        starts = panel.starts[: 1 if panel.is_real else 2]
        return [self._out.address(x, self.element, row * panel.stride) for x in starts]

    def _load(self, panel: _Panel, row: int) -> _Complex:
        out = self._out

        def load(address: Register) -> Register:
            if panel.stride != self._lanes:  # the processor does not foresee the next vector
                hints = [literal("i32", number) for number in (0, 2, 1)]
                ahead = out.address(address, self.element, 2 * self._lanes)
                out.call("void", 1, "llvm.prefetch.p0", [ahead, *hints])
            memory = MemRef(out, address, self._dtype)
            return memory.load_masked(panel.mask) if panel.mask else memory.load(range(self._lanes))

        return _Complex(*[*map(load, self._addresses(panel, row)), self._zero][:2])

    def _store_rows(self, places: Sequence[tuple[_Panel, int]], rows: Sequence[_Complex]) -> None:
        """The rows share a mask. Where masks are slow, only a ragged vector uses it."""
        out, mask = self._out, places[0][0].mask
        whole, ragged, done = (out.fresh("b") for _ in range(3))
        if mask and not out.module.machine.has_masks:
            out.branch(out.extract_lanes(mask, [self._lanes - 1]), whole, ragged, then=whole)
            self._store_rows([(panel._replace(mask=None), row) for panel, row in places], rows)
            out.lines += [f"br label %{done}", f"{ragged}:"]
        for (panel, row), z in zip(places, rows):
            self._store(panel, row, z)
        out.begin_block(done)

    def _store(self, panel: _Panel, row: int, z: _Complex) -> None:
        for part, address in zip(z, self._addresses(panel, row)):
            memory = MemRef(self._out, address, self._dtype)
            if panel.mask:
                memory.store_masked(panel.mask, part)
            else:
                memory.store(range(self._lanes), part)

    def _load_splat(self, table: Register, position: int) -> Register:
        return self._out.splat(MemRef(self._out, table, self._dtype).load([position]), self._lanes)

    # Arithmetic

    def _number(self, value: float) -> Register:
        bits = np.array(value, self._dtype.numpy).tobytes()
        return self._out.splat(from_bits(bits, self._dtype), self._lanes)

    def _negated(self, x: Register) -> Register:
        return self._out.compute(x.element, x.width, f"fneg {x}")

    def _each(self, opcode: str, z: _Complex, w: _Complex) -> _Complex:
        return _Complex(*(self._out.binary(opcode, x, y) for x, y in zip(z, w)))

    def _plus_scaled(self, total: _Complex | None, z: _Complex, factor: Register) -> _Complex:
        if total is None:
            return self._each("fmul", z, _Complex(factor, factor))
        fma = functools.partial(self._out.intrinsic, "fmuladd")
        return _Complex(*(t if x == self._zero else fma(x, factor, t) for x, t in zip(z, total)))

    def _times_i(self, z: _Complex) -> _Complex:
        return _Complex(self._negated(z.im), z.re)

    def _product(self, z: _Complex, re: Register, im: Register) -> _Complex:
        return self._plus_scaled(self._plus_scaled(None, z, re), self._times_i(z), im)

    def _twiddled(self, z: _Complex, power: int, n: int) -> _Complex:
        if 4 * power % n:
            root = cmath.exp(-2j * math.pi * power / n)
            return self._product(z, self._number(root.real), self._number(root.imag))
        for _ in range(4 * power // n):
            z = _Complex(z.im, self._negated(z.re))
        return z

    def _dft(self, zs: Sequence[_Complex]) -> list[_Complex]:
        n = len(zs)
        if n == 2:
            return [self._each("fadd", *zs), self._each("fsub", *zs)]
        rows = next(divisor for divisor in range(math.isqrt(n), 0, -1) if n % divisor == 0)
        if rows == 1:
            return self._dft_odd(zs)
        width = n // rows
        columns = [self._dft(zs[j::width]) for j in range(width)]
        spectra = [
            self._dft([self._twiddled(column[k], j * k, n) for j, column in enumerate(columns)])
            for k in range(rows)
        ]
        return [z for group in zip(*spectra) for z in group]

    def _dft_odd(self, zs: Sequence[_Complex]) -> list[_Complex]:
        """Frequencies k and -k share their sums of cosines and of sines."""
        n, half = len(zs), range(1, len(zs) // 2 + 1)
        sums, differences = (
            [self._each(op, zs[j], zs[-j]) for j in half] for op in ("fadd", "fsub")
        )
        results = [zs[0]] * n
        for k in half:
            results[0] = self._each("fadd", results[0], sums[k - 1])
            even, odd = zs[0], None
            for j, total, difference in zip(half, sums, differences):
                angle = 2 * math.pi * (j * k % n) / n
                even = self._plus_scaled(even, total, self._number(math.cos(angle)))
                odd = self._plus_scaled(odd, difference, self._number(math.sin(angle)))
            assert odd
            odd = self._times_i(odd)
            results[k], results[-k] = self._each("fsub", even, odd), self._each("fadd", even, odd)
        return results
