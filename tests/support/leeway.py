"""How far a correct compiler may depart from the interpreter on given inputs.

Default numerics let sums be reordered, multiplies be contracted, subnormals be flushed and
elementary functions be 4 ULP off. A comparison or a subtraction would magnify such a difference
without bound, so no fixed tolerance is sound for whole programs. `run` follows the actual data:
a sum of small multiples of a power of two is exact in any order, a relative error is carried
through the ops that keep it small, and any other use of an inexact value raises `AmbiguousError`.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tensorweld.diagnose.faults.perturbation import term_count
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Result, Value

_MOVES = (
    ops.View, ops.Concat, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather,
    ops.Select, ops.Neg, ops.Barrier, ops.Complex, ops.Real, ops.Imag, ops.Prefix,
)  # fmt: skip
_READS_SIGN_OF_ZERO = (ops.Div, ops.Atan2, ops.Pow, ops.Rsqrt)


class AmbiguousError(Exception):
    """Correct compilers may give quite different results."""


class Expected(NamedTuple):
    array: np.ndarray
    error: int = 0
    """The relative error allowed, in units of the type's epsilon."""
    signed_zeros: bool = True

    def check(self, actual):
        actual, wanted = np.asarray(actual), self.array
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "c":
            self._replace(array=wanted.real).check(actual.real)
            self._replace(array=wanted.imag).check(actual.imag)
        elif not _is_float(wanted):
            np.testing.assert_array_equal(actual, wanted)
        else:
            info = ml_dtypes.finfo(wanted.dtype)
            actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            absolute = float(info.tiny) if self.error else 0
            np.testing.assert_allclose(actual, wanted, self.error * float(info.eps), absolute)
            if self.signed_zeros and not self.error:
                signs = np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0])
                np.testing.assert_array_equal(*signs, "the signs of zeros differ")


def run(nodes, known):
    """Add to `known` what to expect of each node: an `Expected`, or a list for a `MultiOp`."""
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in known:
                known[node] = _expect(node, [known[operand] for operand in node.operands])


def _run_region(region, arguments):
    known = dict(zip(region.params, arguments))
    run(region.nodes, known)
    return [known[result] for result in region.results]


def _run_loop(loop, operands):
    """A carry that each trip adds to is a sum, whose terms may be reordered."""
    trips, captures = [operands[: len(loop.inits)]], operands[len(loop.inits) :]
    while _run_region(loop.cond, trips[-1] + captures)[0].array:
        trips.append(_run_region(loop.body, trips[-1] + captures))
    for param, result, values in zip(loop.body.params, loop.body.results, zip(*trips)):
        is_sum = isinstance(result, ops.Add | ops.Sub) and param in result.inputs
        if is_sum and result.dtype.is_float and not result.dtype.is_narrow and len(trips) > 2:
            totals = [value.array for value in values]
            _require(_holds(result.dtype, 2 * _steps(*totals), 2 * _largest(*totals)))
    return trips[-1]


def _expect(node, operands):
    if isinstance(node, Result):
        return operands[0][node.index]
    if isinstance(node, ops.Case):
        return _run_region(node.branch_for(int(operands[0].array)), operands[1:])
    if isinstance(node, ops.While):
        return _run_loop(node, operands)
    arrays = [operand.array for operand in operands]
    signed_zeros = all(operand.signed_zeros for operand in operands)
    _check_signs(node, arrays, signed_zeros)
    error = _error(node, arrays, [operand.error for operand in operands])
    signed_zeros = signed_zeros and not _may_start_from_zero(node, arrays)
    results = [node.evaluate(*arrays)] if isinstance(node, Value) else node.evaluate(*arrays)
    expected = [_in_range(np.asarray(result), error, signed_zeros) for result in results]
    return expected[0] if isinstance(node, Value) else expected


def _may_start_from_zero(node, arrays):
    """A sum of negative zeros has either sign, since it may or may not add its initial zero."""
    if isinstance(node, ops.Reduce | ops.ReduceWindow) and node.monoid is ops.Add:
        parts = (part for part in (arrays[0].real, arrays[0].imag) if _is_float(part))
        return any(np.signbit(part[part == 0]).any() for part in parts)
    return isinstance(node, ops.Dot | ops.Convolution)


def _require(condition):
    if not condition:
        raise AmbiguousError


def _is_float(array):
    return "float" in array.dtype.name


def _magnitudes(array):
    """The sizes of the finite elements other than zero."""
    sizes = np.abs(array.astype(np.float64))
    return sizes[np.isfinite(sizes) & (sizes > 0)]


def _in_range(array, error, signed_zeros):
    if not _is_float(array):
        return Expected(array) if array.dtype.kind != "c" else Expected(array, error, signed_zeros)
    info, sizes = ml_dtypes.finfo(array.dtype), _magnitudes(array)
    _require(sizes.min(initial=np.inf) >= float(info.tiny) * (2 if error else 1))
    _require(not error or sizes.max(initial=0) < float(info.max) / 2)
    _require(error * float(info.eps) < 0.05)
    return Expected(array, error, signed_zeros)


def _check_signs(node, arrays, signed_zeros):
    """Arithmetic leaves the bits of a NaN open, and a contraction the sign of a zero."""
    reads_bits = isinstance(node, ops.Bitcast | ops.Repack | ops.TopK | ops.Sort)
    reads_bits |= isinstance(node, ops.Compare) and node.total_order
    for operand, array in zip(node.operands, arrays):
        if _is_float(array) and (reads_bits or isinstance(node, _READS_SIGN_OF_ZERO)):
            _require(signed_zeros or not (array == 0).any())
        if _is_float(array) and reads_bits and np.isnan(array).any():
            ordered = not isinstance(node, ops.Sort) or node.body.results[0].total_order
            _require(ordered and isinstance(operand, Parameter) and operand.dtype.bits >= 32)


def _steps(*arrays):
    """The largest element, counted in the largest power of two that divides every element."""
    sizes = np.concatenate([_magnitudes(array) for array in arrays])
    if not sizes.size:
        return 0
    fractions, exponents = np.frexp(sizes)
    whole = np.ldexp(fractions, 53).astype(np.int64)
    return sizes.max() / np.ldexp((whole & -whole).astype(np.float64), exponents - 53).min()


def _holds(dtype, steps, largest):
    info = ml_dtypes.finfo(dtype.numpy)
    return steps <= 2**info.nmant and largest <= float(info.max)


def _largest(*arrays):
    return max(_magnitudes(array).max(initial=0) for array in arrays)


def _error(node, arrays, errors):
    if isinstance(node, _MOVES):
        return max(errors)
    dtype = node.types[0].dtype
    if any(x.dtype.is_complex for x in node.inputs):
        _require(isinstance(node, ops.Add | ops.Sub | ops.Compare) and not any(errors))
    if not dtype.is_float or len(node.types) > 1:
        _require(not any(errors))
        return 0
    monoid = node.monoid if isinstance(node, ops.Combining) else None
    if isinstance(node, ops.Abs | ops.Max | ops.Min) or monoid in (ops.Max, ops.Min):
        return max(errors)
    if isinstance(node, ops.Mul | ops.Div) and any(errors):
        return sum(errors) + 1
    if monoid is ops.Add:
        terms = [array for array in arrays if _is_float(array)]
        count = 1 + term_count(node)
        if not any(errors) and _holds(dtype, _steps(*terms) * count, _largest(*terms) * count):
            return 0
        _require(not any((term < 0).any() for term in terms))
        return max(errors) + count
    _require(not any(errors) and monoid is not ops.Mul)
    if isinstance(node, ops.Dot | ops.Convolution):
        count, (lhs, rhs) = term_count(node), arrays
        _require(
            _holds(dtype, _steps(lhs) * _steps(rhs) * count, _largest(lhs) * _largest(rhs) * count)
        )
        # Whether a padding zero meets an infinite weight is left open.
        _require(isinstance(node, ops.Dot) or np.isfinite(rhs).all())
    if isinstance(node, ops.Mul) and not dtype.is_narrow:
        x, y = arrays
        return int(not _holds(dtype, _steps(x) * _steps(y), _largest(x) * _largest(y)))
    return 5 if isinstance(node, ops.Function) else 0
