"""What each of linalg's named ops means: its indexing maps and its scalar body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir.affine import AffineExpr, AffineMap

from tensorweld.frontends.linalg import arithmetic
from tensorweld.frontends.linalg.attributes import Elements
from tensorweld.frontends.linalg.syntax import Operation, unsupported
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL


class Definition(NamedTuple):
    maps: Sequence[AffineMap]
    body: Callable[..., Value]
    """From an element of each input, and the old one of the output, to the new one."""


_PRODUCTS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "mmt4d": "mkac,nkbc,mnab",
    "batch_mmt4d": "zmkac,znkbc,zmnab",
    "quantized_matmul": "mk,kn,,,mn",
    "quantized_batch_matmul": "bmk,bkn,,,bmn",
    "contract": "",
}
_CONVOLUTIONS = (
    "1d", "2d", "3d", "1d_nwc_wcf", "1d_ncw_fcw", "2d_nhwc_hwcf", "2d_nhwc_fhwc", "2d_nchw_fchw",
    "2d_ngchw_fgchw", "2d_ngchw_gfchw", "2d_nhwgc_gfhwc", "3d_ndhwc_dhwcf", "3d_ncdhw_fcdhw",
    "2d_nhwc_hwcf_q", "2d_nhwc_fhwc_q", "2d_nchw_fchw_q", "2d_ngchw_gfchw_q", "2d_nhwgc_gfhwc_q",
    "3d_ndhwc_dhwcf_q",
)  # fmt: skip
_DEPTHWISE = (
    "1d_nwc_wc", "1d_ncw_cw", "1d_nwc_wcm", "2d_nhwc_hwc", "2d_nchw_chw", "2d_nhwc_hwcm",
    "3d_ndhwc_dhwc", "3d_ncdhw_cdhw", "3d_ndhwc_dhwcm", "2d_nhwc_hwc_q", "2d_nhwc_hwcm_q",
)  # fmt: skip
_POOLINGS = (
    *(f"{layout}_{how}" for layout in ("nwc", "nhwc", "ndhwc") for how in ("sum", "max", "min")),
    *(f"{layout}_{how}" for layout in ("ncw", "nchw") for how in ("sum", "max")),
    *(f"{layout}_{how}_unsigned" for layout in ("nwc", "nhwc") for how in ("max", "min")),
)
_WINDOWED = {
    *(f"conv_{name}" for name in _CONVOLUTIONS),
    *(f"depthwise_conv_{name}" for name in _DEPTHWISE),
    *(f"pooling_{name}" for name in _POOLINGS),
}

_BINARY = {
    "add": ("addf", "addi"),
    "sub": ("subf", "subi"),
    "mul": ("mulf", "muli"),
    "div": ("divf", "divsi"),
    "div_unsigned": ("divf", "divui"),
    "max_signed": ("maximumf", "maxsi"),
    "min_signed": ("minimumf", "minsi"),
    "max_unsigned": ("maximumf", "maxui"),
    "min_unsigned": ("minimumf", "minui"),
}
"""The `arith` op for floats, and that for integers."""


def _binary(kind: str, x: Value, y: Value) -> Value:
    if x.dtype.is_complex:
        return arithmetic.function(f"complex.{kind}")(x, y)
    if x.dtype is BOOL and kind in ("add", "mul"):
        return x | y if kind == "add" else x & y
    return arithmetic.function(f"arith.{_BINARY[kind][not x.dtype.is_float]}")(x, y)


_KINDS: dict[str, arithmetic.Function] = {
    **{kind: functools.partial(_binary, kind) for kind in _BINARY},
    **{
        kind: arithmetic.function(f"math.{kind}")
        for kind in ("exp", "log", "ceil", "floor", "round", "sqrt", "rsqrt", "tanh", "erf", "powf")
    },
    "max": functools.partial(_binary, "max_signed"),
    "min": functools.partial(_binary, "min_signed"),
    "abs": ops.Abs,
    "negf": ops.Neg,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: _binary("mul", x, x),
    "select": ops.Select,
}
_POINTWISE = ("fill", "copy", "elementwise", "elemwise_unary", "elemwise_binary")
_OWN_OPS = (kind for kind in _KINDS if kind == "div_unsigned" or not kind.endswith("signed"))

OPS = tuple(f"linalg.{name}" for name in (*_PRODUCTS, *sorted(_WINDOWED), *_POINTWISE, *_OWN_OPS))


def define(op: Operation, ranks: Sequence[int]) -> Definition:
    name = op.name.removeprefix("linalg.")
    is_unsigned = op.get("cast") == "cast_unsigned" or name.endswith("_unsigned")

    def cast_to_output(body: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *xs: body(*(arithmetic.cast(x, xs[-1].dtype, is_unsigned) for x in xs))

    if name in _PRODUCTS:
        maps = op.get("indexing_maps") or _maps(_PRODUCTS[name].split(","))
        return Definition(maps, cast_to_output(_multiply_add))
    if name in _WINDOWED:
        maps, words = _window_maps(op, name), name.split("_")
        if words[0] != "pooling":
            return Definition(maps, cast_to_output(_multiply_add))
        kind = "add" if words[2] == "sum" else f"{words[2]}_{'un' * is_unsigned}signed"
        return Definition(maps, cast_to_output(lambda x, _, old: _binary(kind, old, x)))
    rank = ranks[-1]
    identities = [AffineMap.identity(rank) if n else AffineMap(rank, 0, ()) for n in ranks]
    maps = op.get("indexing_maps") or identities
    if name in ("fill", "copy"):
        return Definition(maps, cast_to_output(lambda x, _: x))
    kind = (
        op.get("kind")
        or op.get("fun")
        or {"elemwise_unary": "exp", "elemwise_binary": "add"}.get(name, name)
    )
    if kind not in _KINDS:
        raise unsupported(f"{op.name} of the kind {kind}")

    def body(*xs: Value) -> Value:
        return _KINDS[kind](*xs[:-1])

    return Definition(maps, cast_to_output(body) if name.startswith("elemwise") else body)


def _multiply_add(x: Value, y: Value, *rest: Value) -> Value:
    *zero_points, old = rest
    if zero_points:
        x, y = (_binary("sub", z, point) for z, point in zip((x, y), zero_points, strict=True))
    return _binary("add", old, _binary("mul", x, y))


def _maps(operands: Sequence[str], **windows: tuple[int, int]) -> list[AffineMap]:
    """From letters. In the first operand, a letter of `windows` also moves with its capital."""
    loops = list(dict.fromkeys(operands[-1] + "".join(operands)))

    def position(letter: str, slides: bool) -> AffineExpr:
        own = AffineExpr.dimension(loops.index(letter))
        if not slides or letter not in windows:
            return own
        stride, dilation = windows[letter]
        return own * stride + AffineExpr.dimension(loops.index(letter.upper())) * dilation

    return [
        AffineMap(len(loops), 0, tuple(position(letter, at == 0) for letter in letters))
        for at, letters in enumerate(operands)
    ]


def _window_maps(op: Operation, name: str) -> list[AffineMap]:
    """The layouts are in the name."""
    words = name.removeprefix("depthwise_").split("_")
    if words[0] == "pooling":
        image = out = words[1]
        kernel = image.replace("n", "").replace("c", "")
    elif len(words) == 2:
        image = kernel = out = "dhw"[-int(words[1][0]) :]
    else:
        image, kernel = words[2:4]
        out = image.replace("c", "f") if "f" in kernel else image + "m" * ("m" in kernel)
    space = [letter for letter in image if letter in "dhw"]
    kernel = "".join(letter.upper() if letter in space else letter for letter in kernel)

    def per_axis(attribute: str) -> list[int]:
        given = op.get(attribute, 1)
        numbers = np.broadcast_to(given.array if isinstance(given, Elements) else given, len(space))
        if numbers.min() < 1:
            raise ValueError(f"its {attribute} must be positive")
        return [int(number) for number in numbers]

    windows = dict(zip(space, zip(per_axis("strides"), per_axis("dilations"))))
    return _maps([image, kernel, *[""] * 2 * (words[-1] == "q"), out], **windows)
