"""The library as machine code: the same bits as interpreted, and right with subnormals flushed."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from support.accuracy import (
    PRECISE,
    arguments,
    assert_identical,
    compiled,
    edge_values,
    every_value,
    expanded,
    interpreted,
    pairs,
    random_bits,
    ulp_errors,
)
from support.native import narrower_machine
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.fusion.prepare import prepare
from tensorweld.ir import ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BF16, DTYPES, F16, F32, F64, I4, I8, I32, I64, U8, U64, TensorType
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.program import LoadedProgram

each_function = pytest.mark.parametrize("op", PRECISE, ids=lambda op: op.__name__)
each_float = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
WITHOUT_FMA = narrower_machine("fma", "fma4", "avx2", "avx512f")


def native(build, *xs, **options):
    return compiled(build, *xs, **options)(*xs)[0]


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)


@each_function
@each_float
def test_strict_code_gives_the_bits_that_the_interpreted_library_does(op, dtype):
    edges = pairs(edge_values(dtype))
    xs = [np.concatenate(parts) for parts in zip(arguments(op, dtype, 300), edges)]
    assert_identical(native(op, *xs), expanded(op, *xs))


@each_function
@each_float
def test_flushing_subnormals_harms_no_normal_result(op, dtype):
    xs = arguments(op, dtype, 20_000 if dtype is F32 else 1_000)
    with np.errstate(all="ignore"):
        normal = ~np.any([is_subnormal(x) for x in (*xs, interpreted(op, *xs))], axis=0)
    xs = [x[normal] for x in xs]
    assert ulp_errors(op, native(op, *xs, numerics=Numerics.DEFAULT), *xs).max() <= 4


@each_function
@each_float
def test_functions_keep_their_bound_without_fma(op, dtype):
    xs = arguments(op, dtype, 20_000 if dtype is F32 else 300)
    assert ulp_errors(op, native(op, *xs, machine=WITHOUT_FMA), *xs).max() <= 4


@each_float
def test_an_emulated_fma_rounds_once(dtype):
    rng, bits = np.random.default_rng(0), np.finfo(dtype.numpy).nmant
    x, y, z = rng.normal(size=(3, 4000)).astype(dtype.numpy)
    # Products a hair from half a unit of z, which two roundings would take for a tie.
    hair = rng.integers(1, 9, 4000) * 2.0**-bits
    near_ties = 1 + hair, (1 - hair) * np.spacing(z) / 2, z
    edges = [grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 3)]
    cases = (
        (x, y, z),
        (x, y, -(x * y)),
        near_ties,
        edges,
        random_bits(rng, dtype, 12_000).reshape(3, -1),
    )
    xs = [np.concatenate(parts, dtype=dtype.numpy) for parts in zip(*cases)]
    assert_identical(native(ops.Fma, *xs, machine=WITHOUT_FMA), interpreted(ops.Fma, *xs))


@each_float
@pytest.mark.parametrize("numerics", [Numerics.STRICT, Numerics.DEFAULT])
@pytest.mark.parametrize("machine", [None, WITHOUT_FMA], ids=["host", "without FMA"])
def test_remainders_are_exact(dtype, numerics, machine):
    rng = np.random.default_rng(0)
    x, y = random_bits(rng, dtype, 20_000).reshape(2, -1)
    y[::2] = rng.uniform(1, 9, 5_000) * np.finfo(dtype.numpy).tiny
    x[::4] = y[::4] * rng.integers(1, 99, 2_500)
    expected = interpreted(ops.Rem, x, y)
    flushed = is_subnormal(x) | is_subnormal(y) | is_subnormal(expected)
    kept = ~flushed | (numerics is Numerics.STRICT)
    actual = native(ops.Rem, x, y, numerics=numerics, machine=machine)
    assert_identical(actual[kept], expected[kept])


@pytest.mark.parametrize("dtype", [I8, I32, U64], ids=str)
def test_integer_powers(dtype):
    xs = pairs(edge_values(dtype))
    assert_identical(native(ops.Pow, *xs), interpreted(ops.Pow, *xs))


@pytest.mark.parametrize("dtype", [F16, BF16, DTYPES["f8E4M3FN"], I4], ids=str)
def test_narrow_conversions_and_arithmetic(dtype):
    x = every_value(dtype)
    y = np.random.default_rng(0).permutation(x)
    others = [F32, F64, I64, U8]
    builds = [lambda x, y, op=op: op(x, y) for op in (ops.Add, ops.Div, ops.Rem, ops.Max)]
    builds += [lambda x, y, other=other: ops.Convert(x, other) for other in others]
    results = compiled(lambda x, y: [build(x, y) for build in builds], x, y)(x, y)
    for build, result in zip(builds, results):
        assert_identical(result, interpreted(build, x, y))
    narrowing = partial(ops.Convert, dtype=dtype)
    for other in others:
        assert_identical(
            native(narrowing, edge_values(other)), expanded(narrowing, edge_values(other))
        )


@pytest.mark.parametrize("hidden", [set(), {"f16c"}], ids=["by instruction", "by integers"])
def test_subnormal_halves_survive_flushing(hidden):
    cpu = replace(host_machine(), features=host_machine().features - hidden)
    x = every_value(F16)

    def build(x):
        return x * 0.3 + x

    assert_identical(
        native(build, x, numerics=Numerics.DEFAULT, machine=cpu), interpreted(build, x)
    )


def test_log1p_of_a_fraction_is_one_polynomial():
    def of_fraction(x):
        return ops.Log1p(ops.Min(ops.Abs(x), ops.splat(1, x.type)))

    x = np.concatenate([np.linspace(0, 1, 50_001), np.geomspace(1e-37, 1, 5000), [np.nan]])
    x = x.astype(np.float32)
    assert ulp_errors(ops.Log1p, native(of_fraction, x, numerics=Numerics.DEFAULT), x).max() <= 1.5

    def is_kept(build):
        region = Region.of(parameters([TensorType((8,), F32)]), build)
        return ops.Log1p in map(type, prepare(region, Numerics.DEFAULT, Thresholds()).nodes)

    assert not is_kept(of_fraction)
    assert not is_kept(lambda x: ops.Log1p(ops.Exp(-ops.Abs(x))))
    assert is_kept(lambda x: ops.Log1p(ops.Exp(x)))
    assert is_kept(lambda x: ops.Log1p(ops.Tanh(x)))


@each_float
@pytest.mark.parametrize("numerics", [Numerics.STRICT, Numerics.DEFAULT])
def test_remainders_by_a_constant_are_exact(dtype, numerics):
    rng, divisors = np.random.default_rng(0), np.array([1, -3, 0.1, 2 * np.pi, 1e9], dtype.numpy)
    counts = np.rint(2.0 ** rng.uniform(0, np.finfo(dtype.numpy).nmant + 3, (1000, 1)))
    multiples = (counts * divisors).astype(dtype.numpy).ravel()
    near = [np.nextafter(multiples, dtype.numpy.type(side)) for side in (0, np.inf)]
    x = np.concatenate([multiples, *near, random_bits(rng, dtype, 500), edge_values(dtype)])
    x = x[~is_subnormal(x)]
    function = compiled(
        lambda x: [ops.Rem(x, ops.splat(y, x.type)) for y in divisors], x, numerics=numerics
    )
    for actual, y in zip(function(x), divisors):
        assert_identical(actual, interpreted(ops.Rem, x, np.full_like(x, y)))


@pytest.mark.parametrize("name", ["i8", "ui8", "i16", "ui16", "i32", "ui32"])
@pytest.mark.parametrize("op", [ops.Div, ops.Rem])
def test_vectors_of_integers_divide_exactly(op, name):
    dtype, rng = DTYPES[name], np.random.default_rng(0)
    x, y = random_bits(rng, dtype, 60_000).reshape(2, -1)
    y = y >> rng.integers(0, dtype.bits, len(y)).astype(y.dtype)
    whole = x - interpreted(ops.Rem, x, y)
    cases = (x, y), (whole, y), (whole - 1, y), pairs(edge_values(dtype))
    xs = [np.concatenate(parts) for parts in zip(*cases)]
    assert_identical(native(op, *xs), interpreted(op, *xs))


@pytest.mark.parametrize("op", [ops.Lgamma, ops.Digamma])
def test_negative_arguments_are_reflected_in_vectors(op):
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    graph = Graph(Region.of(parameters([TensorType(x.shape, F32)]), op))
    assert "%skip" not in lower(graph, Options()).llvm
    assert_identical(native(op, x), expanded(op, x))


@pytest.mark.parametrize("op", [ops.Exp, ops.Log])
@each_float
def test_a_scalar_loop_gives_the_bits_of_vector_code(op, dtype):
    ends = np.log(np.finfo(dtype.numpy).max) * np.linspace(-1.1, 1.1, 4001)
    halfway = (np.arange(-130, 130) + 0.5) * np.log(2)
    parts = *arguments(op, dtype, 5000), edge_values(dtype), ends, halfway
    x = np.concatenate(parts, dtype=dtype.numpy)

    def one_by_one(x):
        return ops.map_loop(lambda each: [op(each)], x.shape, x)

    options = Options(Numerics.STRICT, patterns=())
    program = lower(Graph(Region.of(parameters([TensorType(x.shape, dtype)]), one_by_one)), options)
    assert "cold noinline" in program.llvm
    assert_identical(LoadedProgram(program, 1)(x)[0], native(op, x))
