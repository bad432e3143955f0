"""Resizing. It is separable, so each axis in turn is a short weighted sum at constant indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.frontends.layers.packing import per_element
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64, Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Change(NamedTuple):
    axis: int
    old: int
    new: int
    exact: float
    """The new extent before it was rounded."""
    crop: Sequence[float]


def _given(op: Op, at: int) -> list[float]:
    """An empty tensor also stands for an absent input."""
    value = op.optional(at)
    return [] if value is None else op.known(value).astype(np.float64).ravel().tolist()


def _changes(op: Op, x: Value) -> list[_Change]:
    axes = [op.axis(axis, x.rank) for axis in op.get("axes") or range(x.rank)]
    olds, crops = [x.shape[axis] for axis in axes], [(0.0, 1.0)] * len(axes)
    scales = op.get("scales") or _given(op, 1 if op.opset < 11 else 2)
    sizes, policy = _given(op, 3), op.get("keep_aspect_ratio_policy", "stretch")
    op.require(sorted(map(len, (scales, sizes))) == [0, len(axes)], "it needs scales or sizes")
    op.require(all(0 < s < math.inf for s in scales), "scales must be positive")
    if op.get("coordinate_transformation_mode") == "tf_crop_and_resize" and (roi := _given(op, 1)):
        crops = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True))
    if scales:
        exact = [old * scale for old, scale in zip(olds, scales)]
        news = [int(np.float32(extent)) for extent in exact]
    elif policy == "stretch":
        exact, news = sizes, list(map(int, sizes))
    else:
        scale = {"not_larger": min, "not_smaller": max}[policy](np.divide(sizes, olds))
        exact = [old * scale for old in olds]
        news = [int(extent + 0.5) for extent in exact]
    return list(map(_Change, axes, olds, news, exact, crops))


def _sources(op: Op, change: _Change) -> Array:
    """Where on the old axis each new element lies."""
    _, old, new, exact, (start, end) = change
    at = np.arange(new, dtype=np.float64)

    def unscaled(places: Array) -> Array:
        # A scale such as 1.2 is a little off in single precision. Dividing in that precision, as
        # runtimes do, cancels the error, which would otherwise choose the neighbouring element.
        precision = np.float32 if op["mode"] == "nearest" and exact != new else np.float64
        return np.asarray((places * old / exact).astype(precision), np.float64)

    centred = unscaled(at + 0.5) - 0.5
    match mode := op.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return unscaled(at)
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - new / exact)
        case "pytorch_half_pixel":
            return centred * (new > 1)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            return (start + (end - start) * (at / (new - 1) if new > 1 else at + 0.5)) * (old - 1)
    raise op.invalid(f"no coordinate_transformation_mode is {mode!r}")


def _nearest(op: Op, x: Value, change: _Change, sources: Array) -> Value:
    axis, old, new, exact, _ = change
    rounding = _ROUNDINGS[op.get("nearest_mode", "floor" if exact >= old else "ceil")]
    places = np.clip(rounding(sources), 0, old - 1).astype(np.int32)
    if new % old == 0 and np.array_equal(places, np.arange(new) // (new // old)):
        return per_element(x, axis, new // old, new)
    return ops.take(x, ops.constant(places), axis)


def _interpolated(op: Op, x: Value, change: _Change, sources: Array) -> Value:
    axis, old, _, exact, _ = change
    is_cubic, a = op["mode"] == "cubic", op.get("cubic_coeff_a")
    narrowing = min(exact / old, 1) if op.get("antialias") else 1
    reach = math.ceil((1 + is_cubic) / narrowing)
    places = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(places - sources[:, None]) * narrowing
    weights = np.maximum(1 - d, 0)
    if is_cubic:
        far = a * (d - 1) * np.minimum(d - 2, 0) ** 2
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
    if op.get("exclude_outside"):
        weights *= (places >= 0) & (places < old)
    totals = weights.sum(1, keepdims=True)
    weights /= np.where(totals == 0, 1, totals)
    terms = ops.take(x, ops.constant(np.clip(places, 0, old - 1).astype(np.int32).T), axis)
    factors = ops.constant(weights.astype(x.dtype.numpy).T)
    return ops.reduce(
        ops.Add, terms * ops.broadcast(factors, terms.shape, (axis, axis + 1)), [axis]
    )


@imports("Resize", "Upsample")
def resize(op: Op) -> Value:
    x = original = op.input(0)
    op.require(op["mode"] in ("nearest", "linear", "cubic"), f"no mode is {op['mode']!r}")
    changes = sorted(_changes(op, x), key=lambda change: change.new / max(change.old, 1))
    if not x.size or not all(change.new for change in changes):
        news = {change.axis: change.new for change in changes}
        return ops.full([news.get(axis, n) for axis, n in enumerate(x.shape)], 0, x.dtype)
    if op["mode"] != "nearest":
        x = (
            ops.widened(x)
            if x.dtype.is_float
            else ops.convert(x, F32 if x.dtype.bits < 32 else F64)
        )
    outside = []
    for change in changes:
        if change.exact == change.old and tuple(change.crop) == (0, 1):
            continue  # Not even tf_half_pixel_for_nn shifts an axis that is not scaled.
        sources = _sources(op, change)
        if not np.array_equal(sources, np.arange(change.old)):
            x = (_nearest if op["mode"] == "nearest" else _interpolated)(op, x, change, sources)
        if op.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            outside.append((change.axis, (sources < 0) | (sources > change.old - 1)))
    for axis, mask in outside:
        x = ops.where(
            ops.broadcast(ops.constant(mask), x.shape, [axis]), op["extrapolation_value"], x
        )
    rounds = x.dtype.is_float and not original.dtype.is_float
    return ops.convert(ops.RoundEven(x) if rounds else x, original.dtype)
