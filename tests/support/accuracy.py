"""Running the maths library, and measuring its errors in ULPs."""

import math

import ml_dtypes
import mpmath
import numpy as np

from tensorweld import maths
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region, parameters, scalar_parameters
from tensorweld.ir.types import TensorType, dtype_of
from tensorweld.runtime.program import LoadedProgram

PRECISE = {
    ops.Atan2: mpmath.atan2,
    ops.Cbrt: lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    ops.Digamma: mpmath.digamma,
    ops.Erf: mpmath.erf,
    ops.Exp: mpmath.exp,
    ops.Exp2: lambda x: 2**x,
    ops.Expm1: mpmath.expm1,
    ops.Lgamma: lambda x: mpmath.loggamma(x).real,
    ops.Log: mpmath.log,
    ops.Log1p: mpmath.log1p,
    ops.Log2: lambda x: mpmath.log(x, 2),
    ops.Logistic: lambda x: 1 / (1 + mpmath.exp(-x)),
    ops.Pow: mpmath.power,
    ops.Rsqrt: lambda x: 1 / mpmath.sqrt(x),
    ops.Sin: mpmath.sin,
    ops.Cos: mpmath.cos,
    ops.Tan: mpmath.tan,
    ops.Tanh: mpmath.tanh,
}


def region_of(build, *arrays):
    return Region.of(scalar_parameters(dtype_of(array.dtype) for array in arrays), build)


def interpreted(build, *arrays):
    return evaluate_each(region_of(build, *arrays), *arrays)[0]


def expanded_region(build, *arrays):
    region = region_of(lambda *xs: maths.expand(build(*xs)), *arrays)
    pending = [region]
    while pending:
        for node in pending.pop().all_nodes():
            assert maths.is_primitive(node), node
            if isinstance(node, ops.SlowPath):
                pending.append(node.slow)
    return region


def expanded(build, *arrays):
    """The op's expansion, which must be all primitives, on each element."""
    return evaluate_each(expanded_region(build, *arrays), *arrays)[0]


def compiled(build, *arrays, numerics=Numerics.STRICT, machine=None):
    """A native function of arrays like these. It returns a list."""
    params = parameters(TensorType(array.shape, dtype_of(array.dtype)) for array in arrays)
    return LoadedProgram(
        lower(Graph(Region.of(params, build)), Options(numerics), machine), threads=1
    )


def assert_identical(actual, expected):
    """Equal down to the sign of zero. Any NaN is as good as another."""
    assert actual.dtype == expected.dtype
    dtype = dtype_of(actual.dtype)
    with np.errstate(all="ignore"):
        a, e = (x.astype(np.float64) if dtype.is_float else x for x in (actual, expected))
    same = a == e
    if dtype.is_float:
        same = same & (np.signbit(a) == np.signbit(e)) | np.isnan(a) & np.isnan(e)
    assert same.all(), (np.flatnonzero(~same)[:5], actual[~same][:5], expected[~same][:5])


def every_value(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def edge_values(dtype):
    if not dtype.is_float:
        low, high = dtype.limits
        numbers = {low, low + 1, high - 1, high, -65, -3, -2, -1, 0, 1, 2, 3, 7, 63, 64, 101}
        return np.array(sorted(n for n in numbers if low <= n <= high), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 2.0**info.nmant + 1]
    sizes = np.array([*sizes, info.max, np.inf, np.nan], dtype.numpy)
    return np.concatenate([sizes, -sizes])


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def random_bits(rng, dtype, count):
    return rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype.numpy)


def arguments(op, dtype, count, seed=0):
    """Arguments from every binade, and more from where the algorithms change or struggle."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype.numpy)
    reach = (info.maxexp + info.nmant) * (1 if op is ops.Exp2 else math.log(2))
    spans = [1, 3, 10, 40, reach]
    share = count // 10

    def mixed():
        parts = [rng.uniform(-span, span, share) for span in spans]
        parts.append(rng.normal(size=share) * 2.0 ** rng.uniform(-info.nmant, info.nmant, share))
        parts.append(1 + rng.normal(size=share) * 2.0 ** rng.uniform(-info.nmant, 0, share))
        parts.append(np.rint(2.0 ** rng.uniform(0, 45, share)) * (np.pi / 2))
        parts.append(rng.uniform(-4, 4, share) * info.tiny)
        anywhere = random_bits(rng, dtype, share)
        return np.concatenate([*(part.astype(dtype.numpy) for part in parts), anywhere])

    x = mixed()
    if op is ops.Atan2:
        return x, np.where(rng.random(len(x)) < 0.5, mixed(), rng.permutation(x))
    if op is not ops.Pow:
        return (x,)
    with np.errstate(all="ignore"):
        y = (rng.uniform(-reach, reach, len(x)) / np.log(np.abs(x))).astype(dtype.numpy)
        y = np.where(rng.random(len(x)) < 0.7, y, rng.permutation(x))
        return x, np.where(x < 0, np.rint(y), y)


def ulp_errors(op, actual, *arrays):
    """Against double precision for singles, and against mpmath for doubles."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        wanted = interpreted(op, *(array.astype(np.float64) for array in arrays))
        size = np.abs(wanted)
        if op in (ops.Lgamma, ops.Digamma) and actual.dtype == np.float64:
            # Reflection subtracts terms of about this size, so the result's zeros are not special.
            terms = np.log(3 + np.abs(arrays[0])) * (np.abs(arrays[0]) + 1) ** (op is ops.Lgamma)
            size = np.where(arrays[0] < 0, np.maximum(size, terms), size)
        ulp = np.ldexp(1.0, np.frexp(np.clip(size, info.tiny, info.max))[1] - 1 - info.nmant)
        errors = np.abs(actual - wanted) / ulp
        if actual.dtype == np.float64:
            usable = np.all([np.isfinite(a) & (a != 0) for a in (wanted, *arrays)], axis=0)
            with mpmath.workprec(160):
                for at in np.flatnonzero(usable):
                    precise = PRECISE[op](*(mpmath.mpf(array[at]) for array in arrays))
                    errors[at] = abs(precise - actual[at]) / ulp[at]
        errors[np.isnan(errors)] = np.inf
        overflows = np.isinf(actual) & (actual == wanted.astype(actual.dtype))
        errors[overflows | np.isnan(actual) & np.isnan(wanted)] = 0
    return errors
