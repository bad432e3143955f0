"""Complex numbers as pairs of real tensors."""

import itertools

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from support.legalizing import (
    assert_close,
    count,
    graph_of,
    interpreted,
    legalized,
    native,
    normal,
    on_xla,
    trace,
)
from support.rewriting import arg, assert_same_array
from tensorweld.ir import ops
from tensorweld.ir.types import BOOL, C64, C128, F32, F64, I32, U8, U64

EXACT = {
    ops.Abs: abs,
    ops.Sign: mpmath.sign,
    ops.Sqrt: mpmath.sqrt,
    ops.Rsqrt: lambda z: 1 / mpmath.sqrt(z),
    ops.Cbrt: mpmath.cbrt,
    ops.Exp: mpmath.exp,
    ops.Expm1: mpmath.expm1,
    ops.Log: mpmath.log,
    ops.Log2: lambda z: mpmath.log(z, 2),
    ops.Log1p: mpmath.log1p,
    ops.Sin: mpmath.sin,
    ops.Cos: mpmath.cos,
    ops.Tan: mpmath.tan,
    ops.Tanh: mpmath.tanh,
    ops.Logistic: lambda z: 1 / (1 + mpmath.exp(-z)),
}
ANY_SIZE = ops.Abs, ops.Sign, ops.Sqrt, ops.Rsqrt, ops.Cbrt, ops.Log, ops.Log2, ops.Log1p


def grid(dtype, sizes):
    """Every pair of these sizes, in alternating quadrants."""
    signs = itertools.cycle([(1, 1), (-1, 1), (1, -1), (-1, -1), (1, 1)])
    pairs = zip(itertools.product(sizes, repeat=2), signs)
    return np.array([complex(x * s, y * t) for (x, y), (s, t) in pairs], dtype.numpy)


def extremes(dtype):
    info = np.finfo(dtype.numpy)
    return [info.tiny * 3, info.tiny**0.5, 1e-9, 0.6, 0.8, 1, 37, info.max**0.6, info.max * 0.7]


def apply(op, *arrays, run=interpreted):
    operands = [arg(f"c{x.itemsize * 8}[{x.size}]") for x in arrays]
    return run(graph_of(op(*operands)), *arrays)[0]


def assert_accurate(op, exact, *arrays, roundings=4, run=interpreted):
    """Against the modulus of the exact result, where the type can hold that."""
    info, checked = np.finfo(arrays[0].dtype), 0
    with mpmath.workprec(150):
        for got, *zs in zip(apply(op, *arrays, run=run), *arrays):
            wanted = exact(*[mpmath.mpc(complex(z)) for z in zs])
            largest = max(abs(mpmath.re(wanted)), abs(mpmath.im(wanted)))
            if float(info.tiny / info.eps) < largest < float(info.max):
                error = abs(mpmath.mpc(complex(got)) - wanted) / abs(wanted)
                assert error <= roundings * float(info.eps), f"{op.__name__}{zs} gave {got}"
                checked += 1
    assert checked > arrays[0].size // 3


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("op", EXACT, ids=lambda op: op.__name__)
def test_functions_are_accurate_up_to_overflow(op, dtype):
    just_over = np.log(np.finfo(dtype.numpy).max) + 0.2
    sizes = [1e-25, 1e-4, 0.3, 0.8, np.pi / 2, 2.3, 19, 50, just_over]
    z = grid(dtype, extremes(dtype) if op in ANY_SIZE else sizes)
    assert_accurate(op, EXACT[op], z, run=native)


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
def test_functions_of_two_numbers_are_accurate(dtype):
    z = grid(dtype, extremes(dtype))
    for turn in (0, 1, 10, 31):
        assert_accurate(ops.Div, lambda z, w: z / w, z, np.roll(z, turn))
    z, w = (normal((60,), dtype.numpy, seed) for seed in (1, 2))
    assert_accurate(ops.Pow, mpmath.power, z, w, roundings=8)
    assert_accurate(ops.Exp2, lambda z: 2**z, z)

    def atan2(y, x):
        return -1j * mpmath.log((x + 1j * y) / mpmath.sqrt(x * x + y * y))

    for scale in extremes(dtype)[1::3]:
        assert_accurate(ops.Atan2, atan2, z * scale, w * scale, roundings=16)


SPECIAL = [0.0, -0.0, 2.0, -2.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "op", [ops.Abs, ops.Sqrt, ops.Log, ops.Exp, ops.Sin, ops.Cos, ops.Tanh, ops.Tan]
)
def test_special_values_follow_c99(op):
    """NumPy hands these to the C library. C99 leaves some signs open beside infinities and NaN."""
    z = np.array([complex(*parts) for parts in itertools.product(SPECIAL, repeat=2)])
    with np.errstate(all="ignore"):
        got, wanted = apply(op, z), op.compute(z)
    finite = np.isfinite(z)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got)[finite], part(wanted)[finite], rtol=1e-15)
        assert (np.signbit(part(got)) == np.signbit(part(wanted)))[finite].all()
    defined = ~np.isnan(wanted)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got)[defined], part(wanted)[defined], rtol=1e-15)
    assert (np.isnan(got) == ~defined).all()


def test_zeros_and_infinities_in_division_and_powers():
    inf = np.inf
    z = np.array([1 + 2j, 1 + 2j, 1 + 2j, 0, 6 + 3j])
    w = np.array([0, inf, complex(inf, -inf), 0, 3])
    expected = np.array([complex(inf, inf), 0, 0, complex(np.nan, np.nan), 2 + 1j])
    assert_same_array(apply(ops.Div, z, w), expected, exact=False)
    z, w = np.array([0, 0, 0, 1, 10, inf + 0j]), np.array([0, 2, 2 + 1j, np.nan, 2, 0j])
    np.testing.assert_array_equal(apply(ops.Pow, z, w), [1, 0, 0, 1, 100, 1])


def test_comparisons_conversions_and_bitcasts_are_exact():
    z, w, x = arg("c64[6]"), arg("c64[6]"), arg("ui8[3,16]")
    directions = "EQ", "NE", "LT", "LE", "GT", "GE"
    graph = graph_of(
        [ops.Compare(z, w, direction) for direction in directions]
        + [ops.Max(z, w), ops.Min(z, w), ops.Clamp(w, z, -w), ops.Iota(z.type, 0)]
        + [ops.Convert(z, dtype) for dtype in (BOOL, I32, F64, C128)]
        + [ops.Convert(x, C64), ops.Bitcast(z, U64), ops.Bitcast(ops.Bitcast(z, F64), C64)]
        + [ops.Repack(z, F32), ops.Repack(z, U8), ops.Repack(x, C128)]
        + [ops.Repack(ops.Convert(z, C128), C64), ops.Repack(ops.Reshape(z, (3, 2)), C128)]
    )
    arrays = (
        np.array([1 + 2j, 1 + 2j, 1 + 2j, 1j, -3.5, 0], np.complex64),
        np.array([1 + 2j, 1 + 3j, 1 - 2j, 2 - 5j, -4 + 9j, 1], np.complex64),
        np.arange(48, dtype=np.uint8).reshape(3, 16),
    )
    assert_close(interpreted(graph, *arrays), graph.main.evaluate(*arrays))


def structured(z, x, at):
    def step(state, row):
        state = lax.cond(row[0].real > 0, lambda s: s * row, lambda s: s.conj() + x[0], state)
        return state, state.sum()

    window = (2, 1), (1, 1), "SAME"
    return (
        lax.scan(step, z[0], z),
        lax.optimization_barrier((z, x)),
        jnp.pad(z, 1, constant_values=2j)[::2, ::-1].T,
        jnp.concatenate([z, x + np.arange(4) * 1j]),
        lax.dynamic_update_slice(z, z[at][:2, :2], (at[0], at[1])),
        (z.sum(0), z.prod(1), lax.reduce_window(z, 0j, lax.add, *window), jnp.cumprod(z, 0)),
        (z.at[at].add(z[:3]), z.at[at].multiply(z[1:4]), z.at[at[:2]].set(1j)),
        (z @ z.T, x @ z.T, lax.dot(x, x.T, preferred_element_type=z.dtype)),
        lax.conv(z[None], z[None, :, :2], (1,), "SAME"),
        (jnp.fft.fft(z), jnp.fft.irfft2(jnp.fft.rfft2(x) * 2)),
    )


@pytest.mark.parametrize(("dtype", "run"), [(np.complex64, native), (np.complex128, interpreted)])
def test_complex_numbers_pass_through_every_op(dtype, run):
    z = normal((5, 4), dtype)
    arguments = z, z.imag * 2, np.array([3, 1, 3], np.int32)
    graph = trace(structured, *arguments)
    assert_close(run(graph, *arguments), on_xla(structured, *arguments), 16)
    assert count(legalized(graph), ops.HostCall) == 0


def test_sorting_by_complex_keys():
    def order(z, x):
        return lax.sort((x, z, x), dimension=0, num_keys=2), jnp.sort(z)

    z = np.round(normal((9, 3), np.complex64))
    x = np.round(normal((9, 3), np.float32, seed=1))
    assert_close(interpreted(trace(order, z, x), z, x), on_xla(order, z, x))


def test_edges_are_interleaved_and_an_untouched_argument_is_not_rebuilt():
    z = arg("c64[3]")
    main = legalized(graph_of([z, ops.Real(z)])).main
    assert str(main) == "Region([f32[3,2]] -> [f32[3,2], f32[3]])"
    assert main.results[0] is main.params[0]


def test_the_parts_of_a_sum_are_plain_sums():
    z = arg("c64[8]")
    total = ops.Reduce(ops.combiner(ops.Add, C64), (z,), (ops.scalar(0, C64),), (0,))
    nodes = legalized(graph_of(total)).main.nodes
    assert [node.monoid for node in nodes if isinstance(node, ops.Reduce)] == [ops.Add] * 2


def test_many_scattered_sums_keep_their_parts_side_by_side():
    z, at = normal((5000,), np.complex64), np.random.default_rng(0).integers(-9, 80, 5000)

    def function(z, at):
        return z[:70].at[at].add(z) * z[3]

    graph = trace(function, z, at)
    assert count(legalized(graph), ops.Scatter) == 1
    assert_close(native(graph, z, at), on_xla(function, z, at), roundings=200)
