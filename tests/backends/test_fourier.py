import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.native import graph_of, load, narrower_machine, normal
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.legalize import legalize

SHAPES = {
    "one element": ((3, 1), 1),
    "one pass": ((7,), 1),
    "a ragged panel": ((2, 30, 19), 2),
    "three passes": ((2 * 3 * 7 * 11, 8), 2),
    "ragged rows": ((21, 44), 1),
    "few short rows": ((3, 12), 1),
    "two steps": ((2, 160), 1),
    "two tables of turns": ((1 << 16,), 1),
    "primes in loops": ((17 * 23, 9), 2),
    "a large prime": ((3, 2 * 211), 1),
    "a large prime in a long row": ((30 * 211,), 1),
    "a convolution in a panel": ((211, 7), 2),
    "convolutions of rows": ((7, 223), 1),
    "odd real rows": ((7, 75), 1),
    "odd real rows with primes in loops": ((2, 3, 17 * 19), 1),
    "three axes": ((3, 4, 2), 3),
}


def complex_normal(shape, dtype):
    return (normal(*shape, 2, dtype=dtype) @ np.array([1, 1j])).astype(np.result_type(dtype, 1j))


def assert_transforms(x, rank, names, **options):
    """Within a few roundings of NumPy's result in double precision."""
    axes = tuple(range(-rank, 0))

    def transforms(fft, x):
        inputs = {"rfftn": x.real, "irfftn": x[..., : x.shape[-1] // 2 + 1]}
        return [getattr(fft, name)(inputs.get(name, x), x.shape[-rank:], axes) for name in names]

    program = load(graph_of(lambda x: transforms(jnp.fft, x), x), rewrites=True, **options)
    for actual, wanted in zip(program(x), transforms(np.fft, x.astype(complex)), strict=True):
        error = np.linalg.norm(actual - wanted)
        assert error <= 4 * np.finfo(x.dtype).eps * np.linalg.norm(wanted)
    assert program.stats.host_calls == 0


@pytest.mark.parametrize("case", SHAPES)
def test_every_kind_of_transform(case):
    shape, rank = SHAPES[case]
    dtype = (np.float32, np.float64)[list(SHAPES).index(case) % 2]
    assert_transforms(complex_normal(shape, dtype), rank, ["fftn", "ifftn", "rfftn", "irfftn"])


@pytest.mark.parametrize(("n", "parts"), [(1009, [2]), (4096, [2]), (387, [1])])
def test_many_rows_take_one_routine(n, parts):
    graph = legalize(graph_of(jnp.fft.rfft, normal(64, n)), Numerics.DEFAULT)
    assert [len(x.parts) for x in graph.main.nodes if isinstance(x, ops.FftColumns)] == parts


def test_narrow_vectors_without_masks():
    cpu = narrower_machine("avx512f", "avx2")
    assert_transforms(complex_normal((64, 14), np.float32), 2, ["fftn"], machine=cpu)


@pytest.mark.parametrize("n", [16, 15])
def test_a_row_of_nan_spoils_no_other(n):
    x = normal(20, n)
    x[3] = np.nan
    (spectra,) = load(graph_of(jnp.fft.rfft, x))(x)
    assert np.flatnonzero(np.isnan(spectra).any(axis=1)).tolist() == [3]


def test_the_legalized_graph_means_the_same():
    z = complex_normal((2, 3, 74), np.float64)
    graph = legalize(graph_of(lambda z: jax.lax.fft(z, "fft", (3, 74)), z), Numerics.STRICT)
    assert any(isinstance(node, ops.FftColumns) for node in graph.main.nodes)
    (pairs,) = graph.main.evaluate(z[..., None].view(float))
    np.testing.assert_allclose(pairs @ [1, 1j], np.fft.fft2(z), atol=1e-12)
