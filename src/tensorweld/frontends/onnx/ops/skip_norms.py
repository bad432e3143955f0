"""ONNX Runtime's normalizations: the simplified one, and those that first add a residual."""

from __future__ import annotations

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.layers.norms import normalize, scale_and_shift
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value


@imports("SimplifiedLayerNormalization")
def simplified_layer_normalization(op: Op) -> list[Value]:
    accept_only(op, "axis epsilon stash_type", 2)
    x, gain = op.input(0), op.input(1)
    axis = op.axis(op.get("axis", -1), x.rank)
    y, _, inverse = normalize(x, op.get("epsilon", 1e-5), centres=False, axis=axis)
    y = scale_and_shift(y, broadcast_to(gain, x.shape))
    return [ops.convert(y, gain.dtype), ops.keep_dims(inverse, range(axis, x.rank), x)]


@imports("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(op: Op) -> list[Value]:
    centres = op.type == "SkipLayerNormalization"
    accept_only(op, "epsilon", 4 + centres)
    x, shift, bias = op.input(0), op.optional(3) if centres else None, op.optional(3 + centres)
    total = ops.widened(x) + broadcast_to(ops.widened(op.input(1)), x.shape)
    if bias is not None:
        total += broadcast_to(ops.widened(bias), x.shape)
    y, mean, inverse = normalize(total, op.get("epsilon", 1e-12), centres=centres)
    y = ops.convert(scale_and_shift(y, op.input(2), shift), x.dtype)
    statistics = (ops.keep_dims(value, [x.rank - 1], x) for value in (mean, inverse))
    return [y, *statistics, ops.convert(total, x.dtype)]
