"""Whether results are what was expected, and if not, which element is worst."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorweld.diagnose.faults.perturbation import widened
from tensorweld.ir.types import F32, F64, Array, DType, TensorType, dtype_of

Results = Mapping[str, Array]
PerturbedRuns = Callable[[range], Sequence[Results]]
"""The interpreter's unperturbed results, and then those for these samples of `Perturbation`."""

_ROUNDS = (range(2), range(2, 6), range(6, 14))
"""More samples are taken only while a difference is unexplained."""
_RELATIVE = {F32: 1e-5, F64: 1e-12}
_MARGIN = 2
_GROSS = 1000


class Tolerance(NamedTuple):
    """If either is given, they alone decide."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def is_fixed(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def around(self, expected: Array, dtype: DType) -> Array:
        rtol = atol = 0.0
        if dtype.is_inexact and self.is_fixed:
            rtol, atol = self.rtol or 0, self.atol or 0
        elif dtype.is_inexact:
            rtol = _RELATIVE.get(dtype.real) or float(ml_dtypes.finfo(dtype.numpy).eps)
            atol = float(np.finfo((F64 if dtype.real is F64 else F32).numpy).tiny)
        return np.asarray(np.where(np.isfinite(expected), atol + rtol * abs(expected), 0))


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: Any
    expected: Any
    error: float
    allowed: float


@dataclass(frozen=True)
class Comparison:
    """How one result compares."""

    name: str
    type: str
    elements: int = 0
    wrong: int = 0
    sensitive: int = 0
    """Elements past their type's tolerance, but no further off than rounding can make them."""
    nans: int = 0
    """Elements that are NaN on both sides, and so show little."""
    worst: Element | None = None
    """The furthest past its tolerance or, if none is, the furthest off."""
    problem: str = ""
    """Why its elements cannot be compared."""

    @property
    def ok(self) -> bool:
        return not self.wrong and not self.problem


def _distance(x: Array, y: Array) -> Array:
    """Zero for equal infinities and for two NaNs, and infinite if only one side is such."""
    if x.dtype.kind == "c":
        return np.asarray(np.hypot(_distance(x.real, y.real), _distance(x.imag, y.imag)))
    wide, other = widened(x), widened(y)
    apart = np.nan_to_num(abs(wide - other), nan=np.inf, posinf=np.inf)
    if not dtype_of(x.dtype).is_inexact:
        return np.where(x == y, 0, np.maximum(apart, 1))  # floats cannot tell all integers apart
    return np.where((wide == other) | (np.isnan(wide) & np.isnan(other)), 0, apart)


def _type_of(array: Array) -> TensorType:
    return TensorType(array.shape, dtype_of(array.dtype))


@dataclass
class Oracle:
    expected: Results
    tolerance: Tolerance
    sample: PerturbedRuns
    assumes_finite: bool = False
    """Fast numerics promise nothing where a result is NaN or infinite."""
    fails_fast: bool = False
    """It stops sampling at a gross error, though a later sample might explain it."""
    _spread: dict[str, Array] = field(default_factory=dict)
    _rounds_taken: int = 0

    def compare(self, actual: Results) -> list[Comparison]:
        names = dict.fromkeys(itertools.chain(self.expected, actual))
        with np.errstate(all="ignore"):
            while True:
                found = [self._compare(name, actual.get(name)) for name in names]
                worst = [x.worst for x in found if x.wrong and x.worst]
                is_gross = self._rounds_taken and any(x.error > _GROSS * x.allowed for x in worst)
                if not worst or (self.fails_fast and is_gross) or not self._widen():
                    return found

    def _widen(self) -> bool:
        if self.tolerance.is_fixed or self._rounds_taken == len(_ROUNDS):
            return False
        samples = self.sample(_ROUNDS[self._rounds_taken])
        self._rounds_taken = self._rounds_taken + 1 if samples else len(_ROUNDS)
        for sample in samples[1:]:
            for name, plain in samples[0].items():
                if all(name in x and x[name].shape == plain.shape for x in (sample, self.expected)):
                    deviation = _distance(sample[name], plain)
                    self._spread[name] = np.maximum(self._spread.get(name, 0), deviation)
        return bool(samples)

    def _compare(self, name: str, actual: Array | None) -> Comparison:
        expected = self.expected.get(name)
        if actual is None or expected is None:
            return Comparison(
                name, "", problem="it is missing" if actual is None else "it is extra"
            )
        type_ = _type_of(expected)
        if _type_of(actual) != type_:
            return Comparison(name, str(type_), problem=f"it is {_type_of(actual)}, not {type_}")
        wide, errors = widened(expected), _distance(actual, expected)
        if self.assumes_finite:
            errors = np.where(np.isfinite(wide), errors, 0)
        usual = self.tolerance.around(wide, type_.dtype)
        allowed = np.asarray(usual + _MARGIN * self._spread.get(name, 0))
        wrong, worst = errors > allowed, None
        if errors.any():
            badness = errors
            if wrong.any():  # for integers, of which nothing is allowed, this is the error itself
                badness = np.where(wrong, errors / np.where(allowed > 0, allowed, 1), 0)
            at = tuple(map(int, np.unravel_index(np.argmax(badness), errors.shape)))
            pair = actual.item(at), expected.item(at)
            worst = Element(at, *pair, float(errors[at]), float(allowed[at]))
        counts = wrong, (errors > usual) & ~wrong, np.isnan(wide) & (errors == 0)
        wrongs, sensitive, nans = (int(np.count_nonzero(flags)) for flags in counts)
        return Comparison(name, str(type_), expected.size, wrongs, sensitive, nans, worst)
