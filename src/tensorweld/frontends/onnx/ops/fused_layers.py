"""The nodes into which ONNX Runtime's optimizers fuse whole layers. Here they are taken apart."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.layers.norms import normalize, scale_and_shift
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.matmul import matmul
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.attention import multi_head_attention
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32

INERT_IN_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0}


@imports("Attention", domain=MICROSOFT)
def projected_attention(op: Op) -> list[Value]:
    attributes = "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes"
    accept_only(op, attributes, 6, INERT_IN_ATTENTION)
    x, weights = op.input(0), op.input(1)
    ends = itertools.accumulate(
        op.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3, initial=0
    )
    projections = [
        matmul(x, ops.slice_axis(weights, 1, *span)) for span in itertools.pairwise(ends)
    ]
    return attend(op, projections, *map(op.optional, range(2, 6)))


def attend(op: Op, projections: Sequence[Value], *rest: Value | None) -> list[Value]:
    """The result and the present. A past and a present hold the keys and then the values."""
    bias, mask, past, score_bias = rest
    if mask is not None and mask.rank > 3:
        raise op.unsupported("a mask of rank 4 is not supported")
    inner, cached = copy.copy(op), [past and ops.index_axis(past, 0, n) for n in range(2)]
    inner.items = [*projections, bias, mask, score_bias, *cached]
    own = "qkv_hidden_sizes", *INERT_IN_ATTENTION
    inner.attributes = {k: v for k, v in op.attributes.items() if k not in own}
    y, *present = multi_head_attention(inner)
    return (
        [y, ops.concat([ops.reshape(x, (1, *x.shape)) for x in present], 0)] if op.wants(1) else [y]
    )


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def normalized_embedding(op: Op) -> list[Value]:
    """The results are the embeddings, each row's length, and the embeddings before the norm."""
    accept_only(op, "epsilon mask_index_type", 9)
    words, mask, dtype = op.input(0), op.optional(7), op.input(2).dtype
    lookups = (3, op.optional(8) or ops.iota(words.shape, 1)), (4, op.optional(1))
    total = ops.widened(op.apply("Gather", op.input(2), words))
    for at, indices in lookups:
        if indices is not None:
            total += broadcast_to(
                ops.widened(op.apply("Gather", op.input(at), indices)), total.shape
            )
    y = normalize(total, op.get("epsilon", 1e-12), centres=True).value
    counted = ops.full(words.shape, 0, I32) if mask is None else ops.convert(mask.eq(1), I32)
    y = ops.convert(scale_and_shift(y, op.input(5), op.input(6)), dtype)
    return [y, ops.reduce(ops.Add, counted, [1]), ops.convert(total, dtype)]


@imports("FusedConv", domain=MICROSOFT)
def activated_convolution(op: Op) -> Value:
    geometry = "auto_pad dilations group kernel_shape pads strides"
    accept_only(op, f"{geometry} activation activation_params", 4)
    given = {name: op[name] for name in geometry.split() if name in op.attributes}
    y = op.apply("Conv", *map(op.optional, range(3)), **given)
    if (residual := op.optional(3)) is not None:
        y += broadcast_to(residual, y.shape)
    name, numbers = op.get("activation", "Identity"), op.get("activation_params", ())
    if name == "Clip":
        return op.apply(name, y, *(ops.scalar(number, y.dtype) for number in numbers))
    return op.apply(name, y, **dict(zip(("alpha", "beta"), numbers)))


@imports("FusedGemm", domain=MICROSOFT)
def activated_product(op: Op) -> Value:
    own, extra = "alpha beta transA transB", "activation_alpha activation_beta activation_gamma"
    accept_only(op, f"{own} {extra} activation", 3)
    given = [{name: op[name] for name in x.split() if name in op.attributes} for x in (own, extra)]
    y = op.apply("Gemm", *map(op.optional, range(3)), **given[0])
    numbers = {name.removeprefix("activation_"): value for name, value in given[1].items()}
    return op.apply(op.get("activation", "Identity"), y, **numbers)
