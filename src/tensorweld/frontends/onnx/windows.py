"""The attributes that say how a convolution's or a pool's window slides."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.layers.windows import Window
from tensorweld.frontends.onnx.op import Op
from tensorweld.ir.ops import WindowAxis
from tensorweld.ir.ops.shape import dilated


def per_axis(op: Op, name: str, count: int, default: int) -> Sequence[int]:
    numbers: Sequence[int] = op.get(name) or (default,) * count
    op.require(len(numbers) == count, f"{name} must have {count} elements, not {len(numbers)}")
    return numbers


def split_padding(total: int, mode: str) -> tuple[int, int]:
    """An odd element goes at the end for SAME_UPPER, and otherwise at the start."""
    low = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return low, total - low


def stated_window(op: Op, sizes: Sequence[int]) -> Window:
    """With the padding of `pads` alone."""
    rank = len(sizes)
    strides, dilations = (per_axis(op, name, rank, 1) for name in ("strides", "dilations"))
    op.require(min(*sizes, *strides, *dilations) > 0, "sizes, strides and dilations start at 1")
    op.require(op.get("kernel_shape", tuple(sizes)) == tuple(sizes), f"the kernel is {sizes}")
    mode = op.get("auto_pad") or "NOTSET"
    op.require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"no auto_pad is {mode!r}")
    pads = per_axis(op, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * 2 * rank
    return tuple(map(WindowAxis, sizes, strides, pads[:rank], pads[rank:], [1] * rank, dilations))


def window_over(op: Op, extents: Sequence[int], sizes: Sequence[int]) -> Window:
    op.require(0 < len(sizes) == len(extents), f"a kernel of {sizes} cannot slide over {extents}")
    window, mode = list(stated_window(op, sizes)), op.get("auto_pad", "")
    for axis, (w, extent) in enumerate(zip(window, extents) if mode.startswith("SAME") else ()):
        reach = (extent - 1) // w.stride * w.stride + dilated(w.size, w.dilation)
        low, high = split_padding(max(reach - extent, 0), mode)
        window[axis] = w._replace(low=low, high=high)
    return tuple(window)
