"""The rows of an FFT's panel: their loads and stores, and small transforms in registers."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.access import MemRef
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    Register,
    constant_vector,
    from_bits,
    literal,
    memory_type,
)
from tensorweld.ir.types import I32, Array, DType


class Complex(NamedTuple):
    re: Register
    im: Register


class Panel(NamedTuple):
    """Where the first row starts, how far apart rows lie, and which lanes exist if not all."""

    starts: Complex
    stride: int
    mask: Register | None = None
    is_real: bool = False
    """Its imaginary part is read as zero, and is never written."""


class PanelEmitter:
    def __init__(self, out: FunctionBuilder, dtype: DType, lanes: int) -> None:
        self._out, self._dtype, self._lanes = out, dtype, lanes
        self.element, self._zero = memory_type(dtype), self._number(0)

    # Memory

    def shifted(self, parts: Complex, offset: Register) -> Complex:
        return Complex(*(self._out.address(part, self.element, offset) for part in parts))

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

    def _from_row(self, panel: Panel, row: Register) -> Panel:
        offset = self._out.binary("mul", row, panel.stride)
        return panel._replace(starts=self.shifted(panel.starts, offset))

    def _addresses(self, panel: Panel, row: int) -> list[Register]:
        starts = panel.starts[: 1 if panel.is_real else 2]
        return [self._out.address(x, self.element, row * panel.stride) for x in starts]

    def _load(self, panel: Panel, row: int) -> Complex:
        out = self._out

        def load(address: Register) -> Register:
            if panel.stride != self._lanes:  # the processor does not foresee the next vector
                hints = [literal("i32", number) for number in (0, 2, 1)]
                ahead = out.address(address, self.element, 2 * self._lanes)
                out.call("void", 1, "llvm.prefetch.p0", [ahead, *hints])
            memory = MemRef(out, address, self._dtype)
            return memory.load_masked(panel.mask) if panel.mask else memory.load(range(self._lanes))

        return Complex(*[*map(load, self._addresses(panel, row)), self._zero][:2])

    def _store_rows(self, places: Sequence[tuple[Panel, int]], rows: Sequence[Complex]) -> None:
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

    def _store(self, panel: Panel, row: int, z: Complex) -> None:
        for part, address in zip(z, self._addresses(panel, row)):
            memory = MemRef(self._out, address, self._dtype)
            if panel.mask:
                memory.store_masked(panel.mask, part)
            else:
                memory.store(range(self._lanes), part)

    def _table(self, numbers: Array) -> Register:
        return self._out.table(numbers.view(float).astype(self._dtype.numpy))

    def _load_splat(self, table: Register, position: int) -> Register:
        return self._out.splat(MemRef(self._out, table, self._dtype).load([position]), self._lanes)

    # Arithmetic

    def _number(self, value: float) -> Register:
        bits = np.array(value, self._dtype.numpy).tobytes()
        return self._out.splat(from_bits(bits, self._dtype), self._lanes)

    def _negated(self, x: Register) -> Register:
        return self._out.compute(x.element, x.width, f"fneg {x}")

    def _each(self, opcode: str, z: Complex, w: Complex) -> Complex:
        return Complex(*(self._out.binary(opcode, x, y) for x, y in zip(z, w)))

    def _plus_scaled(self, total: Complex | None, z: Complex, factor: Register) -> Complex:
        if total is None:
            return self._each("fmul", z, Complex(factor, factor))
        fma = functools.partial(self._out.intrinsic, "fmuladd")
        return Complex(*(t if x == self._zero else fma(x, factor, t) for x, t in zip(z, total)))

    def _times_i(self, z: Complex) -> Complex:
        return Complex(self._negated(z.im), z.re)

    def _product(self, z: Complex, re: Register, im: Register) -> Complex:
        return self._plus_scaled(self._plus_scaled(None, z, re), self._times_i(z), im)

    def _twiddled(self, z: Complex, power: int, n: int) -> Complex:
        if 4 * power % n:
            root = cmath.exp(-2j * math.pi * power / n)
            return self._product(z, self._number(root.real), self._number(root.imag))
        for _ in range(4 * power // n):
            z = Complex(z.im, self._negated(z.re))
        return z

    def _dft(self, zs: Sequence[Complex]) -> list[Complex]:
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

    def _dft_odd(self, zs: Sequence[Complex]) -> list[Complex]:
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
