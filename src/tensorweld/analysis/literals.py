"""Infers ranges and affine forms from constants, so that folding an iota or a mask loses none."""

from __future__ import annotations

import numpy as np

from tensorweld.analysis import boxes
from tensorweld.analysis.boxes import AffineExpr, Box
from tensorweld.analysis.facts import Facts, Piece
from tensorweld.analysis.intervals import EITHER, full_range, range_of_array
from tensorweld.analysis.windows import size_of, whole, with_axis
from tensorweld.ir.types import Array, DType, Shape

MOST_READ = 1 << 20
"""Larger constants are weights, and are left unread."""

_SAFE = 1 << 40  # no sum of steps over MOST_READ elements within these bounds overflows int64
_PEELS = 4


def facts_of_array(array: Array, dtype: DType) -> Facts:
    digits = boxes.unsplit(array.shape)
    if array.size > MOST_READ:
        return Facts.uniform(digits, full_range(dtype))
    range_ = range_of_array(array, dtype)
    if range_.low == range_.high or not range_.within(-_SAFE, _SAFE):
        return Facts.uniform(digits, range_)
    # Of floats, only masks of ones and zeros are read further.
    if dtype.is_float and not (range_ == EITHER and ((array == 0) | (array == 1)).all()):
        return Facts.uniform(digits, range_)
    array = array.astype(np.int64)
    if dtype.is_integer:
        grid = _affine_grid(array.ravel())
        if affine := fit_affine(array.reshape(grid)):
            piece = Piece.of_affine(whole(grid), affine)
            return Facts(boxes.unsplit(grid), (piece,)).reshaped(array.shape)
    live = array != (array.flat[-1] if dtype.is_integer else 0)
    digits = tuple(_periods(_profile(live, axis)) for axis in range(array.ndim))
    return Facts.of(digits, _peel(array.reshape(boxes.flatten(digits)), dtype))


def _first_run(line: Array) -> int:
    """How many elements share the first step; 1 if all do."""
    steps = np.diff(line)
    return int(np.argmax(steps != steps[0])) + 1


def _affine_grid(line: Array) -> Shape:
    """The only grid on which the line could be affine: each digit is as long as its first run."""
    grid: Shape = ()
    while len(line) > 1:
        run = _first_run(line)
        run = run if run > 1 and len(line) % run == 0 else len(line)
        grid, line = (run, *grid), line[::run]
    return grid


def fit_affine(array: Array) -> AffineExpr | None:
    steps = []
    for axis in range(array.ndim):
        differences = np.diff(array, axis=axis)
        steps.append(int(differences.flat[0]) if differences.size else 0)
        if (differences != steps[-1]).any():
            return None
    return AffineExpr(int(array.flat[0]), tuple(steps))


def _profile(mask: Array, axis: int) -> Array:
    return np.asarray(mask.any(axis=tuple(a for a in range(mask.ndim) if a != axis)))


def _periods(line: Array) -> Shape:
    """Digits for a flattened mask, if on them it is true on a box."""
    grid: Shape = ()
    rest = line
    while len(rises := np.flatnonzero(np.diff(rest, prepend=False) & rest)) > 1:
        period = int(rises[1] - rises[0])
        if len(rest) % period:
            return line.shape
        grid, rest = (period, *grid), np.asarray(rest.reshape(-1, period).any(axis=1))
    grid = (len(rest), *grid)
    is_box = len(grid) > 1 and size_of(_around(line.reshape(grid))) == line.sum()
    return grid if is_box else line.shape


def _around(mask: Array) -> Box:
    found = (np.flatnonzero(_profile(mask, axis)) for axis in range(mask.ndim))
    return tuple(range(int(at[0]), int(at[-1]) + 1) for at in found)


def _part(array: Array, box: Box) -> Array:
    return array[tuple(slice(span.start, span.stop) for span in box)]


def _affine_piece(array: Array, box: Box, real: bool = False) -> Piece | None:
    affine = fit_affine(_part(array, box))
    if affine is None:
        return None
    corner = AffineExpr(0, affine.steps).at(span.start for span in box)
    return Piece.of_affine(box, affine.shifted(-corner), real)


def _two_runs(array: Array, box: Box) -> list[Piece]:
    """The box as two affine pieces, as the indices of a rotation are."""
    part = _part(array, box)
    for axis, span in enumerate(box):
        line = part[tuple(slice(None) if other == axis else 0 for other in range(part.ndim))]
        for run in (1, _first_run(line)) if len(line) > 2 else ():
            halves = (with_axis(box, axis, half) for half in (span[:run], span[run:]))
            pieces = [piece for half in halves if (piece := _affine_piece(array, half))]
            if len(pieces) == 2:
                return pieces
    return []


def _peel(array: Array, dtype: DType) -> list[Piece]:
    """Take off margins that are filled with one value, and describe what is left."""
    pieces: list[Piece] = []
    box = whole(array.shape)
    for _ in range(_PEELS):
        part = _part(array, box)
        piece = _affine_piece(array, box, dtype.is_float)
        if piece and (dtype.is_integer or piece.range.low == piece.range.high):
            return [*pieces, piece]
        if dtype.is_integer and (halves := _two_runs(array, box)):
            return [*pieces, *halves]
        fills = part.flat[[-1, 0]]
        inner, fill = min(((_around(part != f), f) for f in fills), key=lambda c: size_of(c[0]))
        if size_of(inner) == part.size:
            break
        inner = tuple(span[within.start : within.stop] for span, within in zip(box, inner))
        margin = range_of_array(np.asarray(fill), dtype)
        pieces += [Piece.of_range(rest, margin) for rest in boxes.subtract(box, inner)]
        box = inner
    part = _part(array, box)
    return [*pieces, Piece.of_range(box, range_of_array(part, dtype))]
