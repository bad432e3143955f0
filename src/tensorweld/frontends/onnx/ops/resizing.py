"""Resizing. It is separable, so each axis in turn is a short weighted sum.

Indices and weights are constants, unless an extent is dynamic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.frontends.layers.functions import clamped, relu
from tensorweld.frontends.layers.packing import per_element
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic, resolved, same
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64, I32

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: ops.Ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.Floor(x + 0.5),
    "floor": ops.Floor,
    "ceil": ops.Ceil,
}
_MAX_DENOMINATOR = 256
"""Of a scale whose product with an extent single precision does not round."""


class _Change(NamedTuple):
    axis: int
    old: int
    new: int
    scale: float | None
    """None if the new extent is given."""
    crop: Sequence[float]

    @property
    def is_dynamic(self) -> bool:
        return is_dynamic(self.old) or is_dynamic(self.new)

    @property
    def ratio(self) -> float | None:
        """Of the extents before rounding, if it is the same in every call."""
        if self.scale or not self.is_dynamic:
            return self.scale or self.new / max(self.old, 1)
        factor = resolved(self.new // self.old)
        return factor if not is_dynamic(factor) and same([factor * self.old], [self.new]) else None

    def exact(self, like: Value) -> Value:
        """The new extent before it was rounded."""
        extent = ops.splat(self.old if self.scale else self.new, like.type)
        return extent * self.scale if self.scale else extent


def _given(op: Op, at: int) -> list[float]:
    """An empty tensor also stands for an absent input."""
    value = op.optional(at)
    return [] if value is None else op.known(value).astype(np.float64).ravel().tolist()


def _scaled(old: int, scale: float) -> int:
    numerator, denominator = scale.as_integer_ratio()
    if is_dynamic(old) and denominator <= _MAX_DENOMINATOR:
        return old * numerator // denominator
    return int(np.float32(old * scale))


def _changes(op: Op, x: Value) -> list[_Change]:
    axes = [op.axis(axis, x.rank) for axis in op.get("axes") or range(x.rank)]
    olds, crops = [x.shape[axis] for axis in axes], [(0.0, 1.0)] * len(axes)
    scales = op.get("scales") or _given(op, 1 if op.opset < 11 else 2)
    news, policy = op.sizes(3) or [], op.get("keep_aspect_ratio_policy", "stretch")
    op.require(sorted(map(len, (scales, news))) == [0, len(axes)], "it needs scales or sizes")
    op.require(all(0 < s < math.inf for s in scales), "scales must be positive")
    if op.get("coordinate_transformation_mode") == "tf_crop_and_resize" and (roi := _given(op, 1)):
        crops = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True))
    if scales:
        news = list(map(_scaled, olds, scales))
    elif policy != "stretch":
        scale = {"not_larger": min, "not_smaller": max}[policy](n / m for n, m in zip(news, olds))
        news, scales = [int(old * scale + 0.5) for old in olds], [scale] * len(axes)
    return list(
        map(
            _Change,
            axes,
            map(resolved, olds),
            map(resolved, news),
            scales or [None] * len(axes),
            crops,
        )
    )


def _sources(op: Op, change: _Change) -> Value:
    """Where on the old axis each new element lies."""
    _, old, new, scale, (start, end) = change
    at = ops.iota((new,), 0, F64)
    exact, steps = change.exact(at), ops.splat(new - 1, at.type)

    def unscaled(places: Value) -> Value:
        # A scale such as 1.2 is a little off in single precision. Dividing in that precision, as
        # runtimes do, cancels the error, which would otherwise choose the neighbouring element.
        is_off = scale and not change.is_dynamic and old * scale != new
        precision = F32 if op["mode"] == "nearest" and is_off else F64
        return ops.convert(ops.convert(places * old / exact, precision), F64)

    centred = unscaled(at + 0.5) - 0.5
    match mode := op.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return unscaled(at)
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + (1 - (steps + 1) / exact) * old * 0.5
        case "pytorch_half_pixel":
            return ops.where(steps > 0, centred, 0)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "align_corners":
            return ops.where(steps > 0, at * (old - 1) / steps, 0)
        case "tf_crop_and_resize":
            return (ops.where(steps > 0, at / steps, 0.5) * (end - start) + start) * (old - 1)
    raise op.invalid(f"no coordinate_transformation_mode is {mode!r}")


def _indices(op: Op, places: Value, extent: int) -> Value:
    return op.folded(ops.convert(clamped(places, 0, extent - 1), I32))


def _nearest_places(op: Op, change: _Change) -> Value:
    mode = op.get("nearest_mode")
    if not mode:
        mode = (
            "floor" if (change.scale >= 1 if change.scale else change.new >= change.old) else "ceil"
        )
    return _indices(op, _ROUNDINGS[mode](_sources(op, change)), change.old)


def _repeats(op: Op, change: _Change) -> int | None:
    """How often nearest neighbours repeat each element, if that is all that they do."""
    if change.is_dynamic:
        mode = op.get("coordinate_transformation_mode")
        if not change.ratio or change.ratio % 1 or mode in ("align_corners", "tf_crop_and_resize"):
            return None
        change = change._replace(old=3, new=3 * int(change.ratio))  # All extents are alike.
    (count, rest), places = divmod(change.new, change.old), op.known(_nearest_places(op, change))
    return count if not rest and np.array_equal(places, np.arange(change.new) // count) else None


def _nearest(op: Op, x: Value, change: _Change) -> Value:
    if count := _repeats(op, change):
        return per_element(x, change.axis, count, change.new)
    return ops.take(x, _nearest_places(op, change), change.axis)


def _interpolated(op: Op, x: Value, change: _Change) -> Value:
    axis, old, new, _, _ = change
    is_cubic, a = op["mode"] == "cubic", op.get("cubic_coeff_a")
    narrowing = min(change.ratio or new / old, 1) if op.get("antialias") else 1
    reach = math.ceil((1 + is_cubic) / narrowing)
    sources = ops.broadcast(_sources(op, change), (2 * reach, new))
    places = ops.Floor(sources) + ops.iota(sources.shape, 0, F64) + (1 - reach)
    d = ops.Abs(places - sources) * narrowing
    weights = relu(1 - d)
    if is_cubic:
        far = (d - 1) * a * (relu(2 - d) * relu(2 - d))
        weights = ops.where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, far)
    if op.get("exclude_outside"):
        weights = ops.where((places >= 0) & (places < old), weights, 0)
    totals = ops.reduce(ops.Add, weights, [0])
    weights /= ops.broadcast(ops.where(totals.eq(0), 1, totals), weights.shape)
    terms = ops.take(x, _indices(op, places, old), axis)
    factors = ops.broadcast(op.folded(ops.convert(weights, x.dtype)), terms.shape, (axis, axis + 1))
    return ops.reduce(ops.Add, terms * factors, [axis])


@imports("Resize", "Upsample")
def resize(op: Op) -> Value:
    x = original = op.input(0)
    op.require(op["mode"] in ("nearest", "linear", "cubic"), f"no mode is {op['mode']!r}")
    changes = sorted(_changes(op, x), key=lambda change: change.ratio or 1)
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
        is_unscaled = change.scale == 1 if change.scale else change.new == change.old
        if is_unscaled and tuple(change.crop) == (0, 1):
            continue  # Not even tf_half_pixel_for_nn shifts an axis that is not scaled.
        sources = _sources(op, change)
        if change.is_dynamic or not np.array_equal(op.known(sources), np.arange(change.old)):
            x = (_nearest if op["mode"] == "nearest" else _interpolated)(op, x, change)
        if op.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            outside.append((change.axis, op.folded((sources < 0) | (sources > change.old - 1))))
    for axis, mask in outside:
        x = ops.where(ops.broadcast(mask, x.shape, [axis]), op["extrapolation_value"], x)
    rounds = x.dtype.is_float and not original.dtype.is_float
    return ops.convert(ops.RoundEven(x) if rounds else x, original.dtype)
