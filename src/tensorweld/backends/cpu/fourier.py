"""The routine for `FftColumns`. A task takes a panel of columns, one in each vector lane.
Matrices of one column are taken several at a time instead, and transposed on their way in and out.

Each pass is a loop of small transforms that are done in registers. They decimate in frequency, in
place, so that a panel takes half as much of L1 as Stockham's would. The digit reversal that this
leaves is undone as the panel goes back from scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.backends.cpu import tasks
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    ModuleBuilder,
    Register,
    literal,
)
from tensorweld.backends.cpu.fourier_panels import Complex, Panel, PanelEmitter
from tensorweld.backends.cpu.interleaved import interleave
from tensorweld.ir.loops import padded
from tensorweld.ir.ops.fourier import (
    FftColumns,
    bluestein_tables,
    convolution_length,
    roots_of_unity,
    small_factors,
)
from tensorweld.ir.types import Array

_LARGEST_WRITTEN_OUT = 13
"""The code for a prime grows with its square, so a larger one gets loops."""
_PADDING_ROWS = 13
"""Spare rows, so that the areas of scratch do not compete for the same sets of the cache."""


_Store = Callable[[Sequence[Register | int], Sequence[Complex]], None]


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
    is_in_place = not is_real and (not primes or primes[0] <= _LARGEST_WRITTEN_OUT)
    scratch_bytes = (2 if is_in_place else 4) * height * lanes * itemsize
    if instrument:
        instrument(out, [*buffers, scratch], scratch_bytes)
    areas = [out.address(scratch, code.element, at * height * lanes) for at in range(4)]
    panel, spare = (Panel(Complex(*areas[at : at + 2]), lanes) for at in (0, 2))
    whole = Panel(Complex(buffers[0], buffers[-1]), columns, is_real=is_real)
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
            _bluestein(code, source, target, panel, n)
        elif is_real:
            _hartley(code, source, target, panel, spare, n)
        else:
            rows = code.passes(source, target, panel, spare, n)
        if columns == 1:
            code.transpose_signals(whole, signals, target, n, rows)
    return tasks.define(out, count), scratch_bytes


def _hartley(
    code: _Emitter, source: Panel, target: Panel, panel: Panel, spare: Panel, n: int
) -> None:
    """A frequency that the passes leave out is the conjugate of its negative."""
    rows = code.passes(source, panel, panel, spare, n)
    mirrored = rows[-np.arange(n)]
    factors = np.where(rows <= mirrored, 1 + 1j, 1 - 1j)
    code.multiply_rows(panel, target, factors, np.minimum(rows, mirrored))


def _bluestein(code: _Emitter, source: Panel, target: Panel, panel: Panel, n: int) -> None:
    chirp, kernel = bluestein_tables(n)
    code.multiply_rows(source, panel, chirp)
    code.clear_rows(panel, n, len(kernel))
    code.convolve(panel, kernel)
    code.multiply_rows(panel, target, chirp)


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


def _frequencies(radices: Sequence[int]) -> Array:
    """Of each row, after these passes."""
    return np.arange(math.prod(radices)).reshape(radices[::-1]).T.ravel()


class _Variable:
    """A stack slot for each part, which LLVM promotes to registers."""

    def __init__(self, out: FunctionBuilder, z: Complex) -> None:
        self._out, self._like, self._slots = out, z.re, [out.alloca(x.type, 64) for x in z]
        self.set(z)

    def get(self) -> Complex:
        out, x = self._out, self._like
        return Complex(
            *(out.compute(x.element, x.width, f"load {x.type}, {at}") for at in self._slots)
        )

    def set(self, z: Complex) -> None:
        self._out.lines += [f"store {x}, {at}" for x, at in zip(z, self._slots)]


class _Emitter(PanelEmitter):
    def passes(self, source: Panel, target: Panel, panel: Panel, spare: Panel, n: int) -> Array:
        """Transform by way of the panel. Returns the target's row for each frequency.

        Of a real source, it computes only the blocks up to the middle one of the first pass.
        """
        radices, count = _radices(n, self._out.module.machine.vector_registers // 2), n
        radices = radices[::-1] if source.is_real else radices
        frequencies = _frequencies(radices)
        order = None if target is panel else frequencies
        stops = [source, *[panel] * (len(radices) - 1), target]
        for at, radix in enumerate(radices):
            rest, is_prime = math.prod(radices[at:]), small_factors(radix) == [radix]
            room = spare if is_prime and radix > _LARGEST_WRITTEN_OUT else None
            own_order = order if rest == radix else None
            self._butterflies(stops[at], stops[at + 1], count, rest, radix, room, own_order)
            count = n // radices[0] * (radices[0] // 2 + 1) if source.is_real else n
        return np.argsort(frequencies) if order is None else np.arange(n)

    def convolve(self, panel: Panel, spectrum: Array) -> None:
        """The inverse undoes the passes in reverse, on exchanged parts, so no row is reordered.

        Between the first pass and the last, each block is finished while it is in L1.
        """
        out, n = self._out, len(spectrum)
        radices = _radices(n, out.module.machine.vector_registers // 2)[::-1]
        outer, *inner = ((math.prod(radices[at:]), radix) for at, radix in enumerate(radices))
        size, factors = inner[0][0], self._table(spectrum[_frequencies(radices)].conj())
        self._butterflies(panel, panel, n, *outer, None, None)
        with tasks.counted_loop(out, radices[0]) as number:
            first = out.binary("mul", number, size)
            block = self._from_row(panel, first)
            for rest, radix in inner:
                self._butterflies(block, block, size, rest, radix, None, None)
            own = out.address(factors, self.element, out.binary("mul", first, 2))
            for rest, radix in inner[::-1]:
                self._butterflies_in_time(block, size, rest, radix, own if rest == radix else None)
        self._butterflies_in_time(panel, n, *outer, None)

    def _butterflies_in_time(
        self, panel: Panel, n: int, rest: int, radix: int, factors: Register | None
    ) -> None:
        """A pass of the inverse. The first has a factor for each row, in place of twiddles."""
        out, spacing = self._out, rest // radix
        panel = panel._replace(starts=Complex(panel.starts.im, panel.starts.re))
        table = factors or self._table(roots_of_unity(np.outer(range(spacing), range(radix)), rest))
        with tasks.counted_loop(out, n // rest) as block, tasks.counted_loop(out, spacing) as j:
            rows = self._from_row(panel, out.binary("add", out.binary("mul", block, rest), j))
            entry = out.binary("mul", block if factors else j, 2 * radix)
            own = out.address(table, self.element, entry)
            given = [self._load(rows, k * spacing) for k in range(radix)]
            for k in range(0 if factors else 1, radix):
                factor = (self._load_splat(own, 2 * k + part) for part in (0, 1))
                given[k] = self._product(given[k], *factor)
            self._store_rows([(rows, k * spacing) for k in range(radix)], self._dft(given))

    def multiply_rows(
        self, source: Panel, target: Panel, factors: Array, rows: Array | None = None
    ) -> None:
        """Each row of the target becomes a factor times that of the source, or one of `rows`."""
        out, table = self._out, self._table(factors)
        with tasks.counted_loop(out, len(factors)) as row:
            origin = self._from_row(source, row if rows is None else self._look_up(rows, row))
            pair = out.address(table, self.element, out.binary("mul", row, 2))
            z = self._product(self._load(origin, 0), *(self._load_splat(pair, k) for k in (0, 1)))
            self._store_rows([(self._from_row(target, row), 0)], [z])

    def clear_rows(self, panel: Panel, start: int, end: int) -> None:
        with tasks.counted_loop(self._out, end - start) as row:
            self._store(self._from_row(panel, row), start, Complex(self._zero, self._zero))

    def _butterflies(
        self,
        source: Panel,
        target: Panel,
        n: int,
        rest: int,
        radix: int,
        room: Panel | None,
        order: Array | None,
    ) -> None:
        """A pass over `n` rows, in blocks of `rest`. A large prime needs `room`.

        The last pass may be given the `order`: the row of the target for each of its own.
        """
        out, spacing = self._out, rest // radix
        step = spacing if order is None else n // radix
        powers = np.outer(range(spacing), range(1, radix))
        twiddles = self._table(roots_of_unity(powers, rest))
        with tasks.counted_loop(out, n // rest) as block, tasks.counted_loop(out, spacing) as j:
            row = out.binary("add", out.binary("mul", block, rest), j)
            source = self._from_row(source, row)
            target = self._from_row(target, row if order is None else self._look_up(order, row))
            first_twiddle = out.binary("mul", j, 2 * (radix - 1))
            own_twiddles = out.address(twiddles, self.element, first_twiddle)

            def store(frequencies: Sequence[Register | int], results: Sequence[Complex]) -> None:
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

    def _looped_dft(self, source: Panel, spacing: int, n: int, room: Panel, store: _Store) -> None:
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
        table = self._table(roots_of_unity(-powers % n, n))
        with tasks.counted_loop(out, len(starts)) as number:
            zero = Complex(self._zero, self._zero)
            sums = [[_Variable(out, start) for _ in range(tile)] for start in (first, zero)]
            with tasks.counted_loop(out, half) as j:
                entry = out.binary("add", out.binary("mul", number, half), j)
                factors = out.address(table, self.element, out.binary("mul", entry, 2 * tile))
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
        whole: Panel,
        signals: Sequence[Register],
        panel: Panel,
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
            outside = [(Panel(self.shifted(parts, x), 0, mask, whole.is_real), 0) for x in signals]
            rows = [out.binary("add", first, k) for k in range(lanes)]
            if order is not None:
                rows = [self._look_up(np.pad(order, (0, -n % lanes)), row) for row in rows]
            inside = [(self._from_row(panel, row), 0) for row in rows]
            sources, targets = (outside, inside) if inward else (inside, outside)
            loaded = zip(*(self._load(*source) for source in sources))
            turned = (interleave(out, part, self._dtype.itemsize) for part in loaded)
            self._store_rows(targets, list(map(Complex, *turned)))
