"""Decompositions that PyTorch lacks. They must not write a tensor in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional

aten = torch.ops.aten


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    parts = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        is_of_keys = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_of_keys else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if averages else weights) if needs_weights else y.new_empty(0)


def _encoder_layer(x: Any, width: int, *rest: Any) -> Any:
    attention, (is_gelu, norms_first, epsilon), norms, dense = (
        rest[:5],
        rest[5:8],
        rest[8:12],
        rest[12:16],
    )
    mask, mask_type = (*rest[16:], None, None)[:2]
    activation = functional.gelu if is_gelu else functional.relu

    def attend(x: Any) -> Any:
        named: dict[str, Any] = {"mask": mask, "mask_type": mask_type, "needs_weights": False}
        return _multi_head_attention(x, x, x, width, *attention, **named)[0]

    def feed_forward(x: Any) -> Any:
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    for layer, (gain, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        norm = functools.partial(
            functional.layer_norm, normalized_shape=[width], weight=gain, bias=bias, eps=epsilon
        )
        x = x + layer(norm(x)) if norms_first else norm(x + layer(x))
    return x


def _pseudoinverse(a: Any, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if not a.numel():
        return a.mT.clone()
    if hermitian:
        values, u = torch.linalg.eigh(a)
        v = u.mH
    else:
        u, values, v = torch.linalg.svd(a, full_matrices=False)
    atol = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = torch.where(atol > 0, 0, torch.finfo(values.dtype).eps * max(a.shape[-2:]))
    least = torch.maximum(atol[..., None], rtol[..., None] * values.abs().amax(-1, keepdim=True))
    return v.mH * torch.where(values.abs() > least, 1 / values, 0)[..., None, :] @ u.mH


def _renormalized(table: Any, indices: Any, most: float, order: float) -> Any:
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, order, -1, keepdim=True)
    return table.index_put(
        [indices], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    )


def _randomized_relu(
    x: Any,
    noise: Any,
    low: float = 1 / 8,
    high: float = 1 / 3,
    is_training: bool = False,
    _: Any = None,
) -> tuple[Any, Any]:
    if not is_training:
        return functional.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x <= 0, torch.rand_like(x) * (high - low) + low, 1)
    return x * slopes, slopes


def _replication_backward(grad: Any, x: Any, amounts: Any) -> Any:
    for axis, low in zip(range(x.ndim - 1, -1, -1), amounts[::2]):
        sources = (torch.arange(grad.shape[axis], device=x.device) - low).clamp(
            0, x.shape[axis] - 1
        )
        zeros = grad.new_zeros((*grad.shape[:axis], *x.shape[axis:]))
        grad = zeros.index_add(axis, sources, grad)
    return grad


def _weight_norm_backward(grad: Any, v: Any, gain: Any, norms: Any, dim: int) -> tuple[Any, Any]:
    others = [axis for axis in range(v.ndim) if axis != dim]
    along = (grad * v).sum(others, keepdim=True) if others else grad * v
    of_v = gain / norms * (grad - v * along / norms**2)
    return of_v.to(v.dtype), (along / norms).to(gain.dtype)


def _distances_backward(grad: Any, a: Any, b: Any, p: float, distances: Any) -> Any:
    gaps, distances = a[..., None, :] - b[..., None, :, :], distances[..., None]
    if p == math.inf:
        slopes = gaps.sign() * (gaps.abs() == distances)
    else:
        slopes = gaps.sign() * (gaps.abs() / distances) ** (p - 1) * (p > 0)
    return (grad[..., None] * torch.where(gaps == 0, 0, slopes)).sum(-2)


def _fake_quantized(x: Any, scale: Any, zero: Any, low: int, high: int) -> tuple[Any, Any]:
    """With where the gradient passes."""
    codes = (x.float() * (1 / scale)).round() + zero
    return ((codes.clamp(low, high) - zero) * scale).to(x.dtype), (codes >= low) & (codes <= high)


def _fake_quantized_by_channel(x: Any, scale: Any, zero: Any, axis: int, *ends: int) -> Any:
    if zero.is_floating_point():  # It is then added before the rounding.
        return NotImplemented
    shape = [-1 if at == axis % x.ndim else 1 for at in range(x.ndim)]
    return _fake_quantized(x, scale.view(shape), zero.view(shape), *ends)


def _taps(like: Any, old: int, new: int, scale: Any, aligns: bool, is_cubic: bool) -> Any:
    """For an antialiased resize: the places that each new element reads, and their weights."""
    step = (old - 1) / max(new - 1, 1) * (new > 1) if aligns else 1 / scale if scale else old / new
    reach = (1 + is_cubic) * (width := max(step, 1))
    dtype = torch.promote_types(like.dtype, torch.float32)
    centres = (torch.arange(new, dtype=dtype, device=like.device)[:, None] + 0.5) * step
    first = (centres - reach + 0.5).long().clamp(min=0)
    places = first + torch.arange(2 * math.ceil(reach) + 1, device=like.device)
    d = ((places - centres + 0.5) / width).abs()
    cubic = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - d / 2) * d - 4) * d + 2)
    weights = torch.where((places < old) & (d < 1 + is_cubic), cubic if is_cubic else 1 - d, 0)
    return torch.where(weights == 0, first, places), weights / weights.sum(1, keepdim=True)


def _antialiased(is_cubic: bool, x: Any, size: Any, aligns: bool, *scales: Any) -> Any:
    if not x.is_floating_point():  # Bytes are resized in fixed point.
        return NotImplemented
    y = x
    for axis in 1, 0:
        scale, old = (*scales, None, None)[axis], x.shape[2 + axis]
        places, weights = _taps(x, old, size[axis], scale, aligns, is_cubic)
        y = (y[..., places] * weights).sum(-1).mT
    return y.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _antialiased_backward(
    is_cubic: bool, grad: Any, size: Any, shape: Any, aligns: bool, *scales: Any
) -> Any:
    y = grad
    for axis in 1, 0:
        scale, old = (*scales, None, None)[axis], shape[2 + axis]
        places, weights = _taps(grad, old, size[axis], scale, aligns, is_cubic)
        terms = (y[..., None] * weights).flatten(-2)
        y = terms.new_zeros((*y.shape[:-1], old)).index_add(-1, places.flatten(), terms).mT
    return y.to(grad.dtype).contiguous(memory_format=suggest_memory_format(grad))


def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    """As `functional.grid_sample`, in operators that autograd can differentiate."""
    if input.ndim != 4:
        return functional.grid_sample(input, grid, mode, padding_mode, align_corners)
    if torch.is_autocast_enabled(input.device.type):
        input, grid = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (input, grid))
    modes = functional.GRID_SAMPLE_INTERPOLATION_MODES, functional.GRID_SAMPLE_PADDING_MODES
    sample = torch._decomp.decomposition_table[aten.grid_sampler_2d.default]
    sampled = sample(input, grid, modes[0][mode], modes[1][padding_mode], bool(align_corners))
    return sampled + 0 * grid.sum(-1)[:, None].nan_to_num(0, 0, 0) if mode == "nearest" else sampled


def _for_each(name: str, *arguments: Any, **named: Any) -> list[Any]:
    """What optimizers use on lists of tensors."""
    lists = [x for x in arguments if isinstance(x, list | tuple)]
    results = []
    for at in range(len(lists[0])):
        xs = [x[at] if isinstance(x, list | tuple) else x for x in arguments]
        if name in ("addcmul", "addcdiv"):
            x, y, z = xs[:3]
            scale: Any = xs[3] if xs[3:] else 1
            scale = scale[at] if getattr(scale, "ndim", 0) else scale
            results.append(x + scale * (y * z if name == "addcmul" else y / z))
        else:
            results.append(_ON_ONE.get(name, getattr(aten, name))(*xs, **named))
    return results


_ON_ONE: dict[str, Callable[..., Any]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
_FOR_EACH = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum mul neg "
    "norm pow reciprocal rsqrt sign sqrt sub zero"
)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.embedding_renorm.default: _renormalized,
    aten.rrelu_with_noise_functional.default: _randomized_relu,
    aten.replication_pad1d_backward.default: _replication_backward,
    aten.replication_pad2d_backward.default: _replication_backward,
    aten.replication_pad3d_backward.default: _replication_backward,
    aten.linalg_pinv.atol_rtol_tensor: _pseudoinverse,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten._cdist_backward.default: _distances_backward,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantized,
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantized_by_channel,
    aten._upsample_bilinear2d_aa.default: functools.partial(_antialiased, False),
    aten._upsample_bicubic2d_aa.default: functools.partial(_antialiased, True),
    aten._upsample_bilinear2d_aa_backward.default: functools.partial(_antialiased_backward, False),
    aten._upsample_bicubic2d_aa_backward.default: functools.partial(_antialiased_backward, True),
    **{
        getattr(packet, overload): functools.partial(_for_each, name)
        for name in _FOR_EACH.split()
        for packet in [getattr(aten, f"_foreach_{name}")]
        for overload in packet.overloads()
        if not overload.endswith("out")
    },
}
