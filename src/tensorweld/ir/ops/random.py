"""Random numbers. The generators' streams are XLA's on the CPU, bit for bit.

Each op's meaning is the integer arithmetic that `expand` builds. The block functions are those of
Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from tensorweld.ir.hidden import Seeds
from tensorweld.ir.node import MultiOp, Value
from tensorweld.ir.ops.build import bitcast, broadcast, concat, convert, reshape, slice_axis, where
from tensorweld.ir.ops.constants import Iota, scalar
from tensorweld.ir.ops.elementwise import Floor, Rem
from tensorweld.ir.ops.functions import Cos, Log, Sqrt
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F64, U32, U64, Array, Shape, TensorType

_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def threefry(key: Sequence[Value], counter: Sequence[Value]) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds. The words of the key may be scalars."""
    schedule = *key, key[0] ^ key[1] ^ _THREEFRY_PARITY
    x, y = counter

    def inject(turn: int) -> tuple[Value, Value]:
        first, second = schedule[turn % 3], schedule[(turn + 1) % 3] + turn
        return x + broadcast(first, x.shape), y + broadcast(second, y.shape)

    for turn in range(5):
        x, y = inject(turn)
        for rotation in _THREEFRY_ROTATIONS[turn % 2]:
            x += y
            y = (y << rotation | y >> 32 - rotation) ^ x
    return inject(5)


def _philox(key: Sequence[Value], counter: Sequence[Value]) -> Sequence[Value]:
    """Philox-4x32 with 10 rounds."""
    words = counter
    for turn in range(10):
        first, second = (
            broadcast(word + turn * step, words[0].shape)
            for word, step in zip(key, _PHILOX_KEY_STEPS)
        )
        (low0, high0), (low1, high1) = (
            halves(convert(word, U64) * factor)
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS)
        )
        words = high1 ^ words[1] ^ first, low1, high0 ^ words[3] ^ second, low0
    return words


def halves(x: Value) -> tuple[Value, Value]:
    """The low and the high word of a ui64."""
    return convert(x, U32), convert(x >> 32, U32)


def whole(low: Value, high: Value) -> Value:
    return convert(low, U64) | convert(high, U64) << 32


def _counters(first: Value, shape: Shape) -> Value:
    count = math.prod(shape)
    return reshape(broadcast(first, (count,)) + Iota(TensorType((count,), U64), 0), shape)


def _interleave(words: Sequence[Value], axis: int, length: int) -> Value:
    """Take from each in turn along an axis, until it has this length."""
    before, after = words[0].shape[: axis + 1], words[0].shape[axis + 1 :]
    joined = concat([reshape(word, (*before, 1, *after)) for word in words], axis + 1)
    flat = reshape(joined, (*before[:-1], before[-1] * len(words), *after))
    return slice_axis(flat, axis, 0, length)


def _threefry_stream(state: Sequence[Value], shape: Shape, wide: bool) -> tuple[list[Value], Value]:
    key, counter = state
    blocks = list(shape or (1,))
    # Two words are neighbours along the first even axis, or else along the longest.
    axis = next((a for a, n in enumerate(blocks) if n % 2 == 0), blocks.index(max(blocks)))
    length = blocks[axis]
    if not wide:
        blocks[axis] = -(-length // 2)
    words = threefry(halves(key), halves(_counters(counter, tuple(blocks))))
    bits = whole(*words) if wide else _interleave(words, axis, length)
    return [key, counter + math.prod(blocks)], reshape(bits, shape)


def _philox_stream(state: Sequence[Value], shape: Shape, wide: bool) -> tuple[list[Value], Value]:
    key, low, high = (*state, state[0])[:3]  # a short state uses its key as the upper counter
    size = math.prod(shape)
    count = -(-size // (2 if wide else 4))
    lows = _counters(low, (count,))
    highs = broadcast(high, (count,)) + convert(lows < broadcast(low, (count,)), U64)
    words = _philox(halves(key), (*halves(lows), *halves(highs)))
    if wide:
        words = whole(*words[:2]), whole(*words[2:])
    following = [key, low + count, high + convert(low + count < low, U64)]
    return following[: len(state)], reshape(_interleave(words, 0, size), shape)


class RngBitGenerator(MultiOp):
    """The next state, and uniform bits. `algorithm` is DEFAULT, THREE_FRY or PHILOX."""

    algorithm: str
    state: Value
    type: TensorType

    def infer(self) -> Iterable[TensorType]:
        known = self.algorithm in ("DEFAULT", "THREE_FRY", "PHILOX")
        self.require(known, f"there is no algorithm {self.algorithm}")
        words = (2,) if self.algorithm == "THREE_FRY" else (2, 3)
        fits = self.state.rank == 1 and self.state.dtype is U64 and self.state.size in words
        self.require(fits, f"the state must be a ui64 vector whose length is in {words}")
        dtype = self.type.dtype
        self.require(dtype.is_integer or dtype.is_float, f"it cannot make {dtype} elements")
        return self.state.type, self.type

    def expand(self) -> tuple[Value, Value]:
        dtype = self.type.dtype
        state = [reshape(slice_axis(self.state, 0, i, i + 1), ()) for i in range(self.state.size)]
        stream = _threefry_stream if self.algorithm == "THREE_FRY" else _philox_stream
        state, bits = stream(state, self.type.shape, dtype.bits == 64)
        following = concat([reshape(word, (1,)) for word in state], 0)
        return following, bitcast(convert(bits, dtype.unsigned), dtype)

    def evaluate(self, state: Array) -> Sequence[Array]:
        params = parameters([self.state.type])
        return Region(params, self.with_operands(params).expand()).evaluate(state)


class Seed(Value):
    """Two words that differ from call to call: fresh entropy, and how many calls came before."""

    def infer(self) -> TensorType:
        return TensorType((2,), U64)

    def evaluate(self) -> Array:
        return Seeds()()

    def word(self, is_reproducible: bool) -> Value:
        return reshape(slice_axis(self, 0, int(is_reproducible), is_reproducible + 1), ())


def split_key(key: Value, number: Value) -> Value:
    """The key of one iteration of a loop, or of one of several loops."""
    return whole(*threefry(halves(key), halves(convert(number, U64))))


class Rng(Value):
    """UNIFORM in [a, b), or NORMAL with mean a and deviation b."""

    distribution: str
    a: Value
    b: Value
    shape: Shape
    site: int = 0
    """Distinguishes draws that are otherwise equal, which CSE must not merge."""

    def infer(self) -> TensorType:
        known = self.distribution in ("UNIFORM", "NORMAL")
        self.require(known, f"there is no distribution {self.distribution}")
        self.require(
            self.a.type == self.b.type and self.a.rank == 0, "a and b must be like scalars"
        )
        dtype = self.a.dtype
        fits = dtype.is_float or (self.distribution == "UNIFORM" and not dtype.is_complex)
        self.require(fits, f"it cannot draw {dtype} elements")
        return self.a.type.with_shape(self.shape)

    def expand(self, seed: Value) -> Value:
        """The draw for one ui64 seed."""
        a, b = (broadcast(x, self.shape) for x in (self.a, self.b))

        def bits(draw: int) -> Value:
            state = seed, scalar(0, U64), scalar(2 * self.site + draw, U64)
            return _philox_stream(state, self.shape, wide=True)[1]

        def fraction(draw: int) -> Value:
            return convert(bits(draw) >> 11, F64) * 2.0**-53

        if not self.dtype.is_float:
            low, span = convert(a, U64), convert(b, U64) - convert(a, U64)
            return where(a < b, convert(low + Rem(bits(0), span), self.dtype), a)
        start, end = convert(a, F64), convert(b, F64)
        if self.distribution == "NORMAL":
            normal = Sqrt(Log(1 - fraction(0)) * -2) * Cos(fraction(1) * math.tau)
            return convert(start + end * normal, self.dtype)
        steps = 2.0 ** (ml_dtypes.finfo(self.dtype.numpy).nmant + 1)
        part = Floor(fraction(0) * steps) / steps
        drawn = convert(start * (1 - part) + end * part, self.dtype)
        return where((drawn >= a) & (drawn < b), drawn, a)

    def evaluate(self, a: Array, b: Array) -> Array:
        params = parameters([self.a.type] * 2)
        drawn = self.with_operands(params).expand(Seed().word(False))
        return np.asarray(Region(params, (drawn,)).evaluate(a, b)[0])
