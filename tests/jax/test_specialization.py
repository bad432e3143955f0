"""Variants for the values of guards, picked while the program runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support.jitting import assert_same, record_compiles
from tensorweld.compiler.executable import Settings
from tensorweld.compiler.guards import MAX_VARIANTS
from tensorweld.jax import xla_lowering

X = np.arange(1, 16385, dtype=np.float32)


def prefix_sum(x, n, step=1):
    return jnp.where(jnp.arange(x.size) < n, x, 0).sum() + step


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    return request.param


@pytest.fixture
def compiled(backend, monkeypatch):
    """For each compile so far, how many parameters its program reads."""
    if backend == "cpu":
        compiles = record_compiles(monkeypatch)
    else:
        compiles, optimize = [], xla_lowering.optimize_for_xla

        def recording(module, *args, **options):
            compiles.append((module.graph(), options))
            return optimize(module, *args, **options)

        monkeypatch.setattr(xla_lowering, "optimize_for_xla", recording)
    return lambda: [len(set(g.main.params) & set(g.main.nodes)) for g, _ in compiles]


def test_the_bound_of_a_mask_is_chosen_and_a_plain_operand_is_not(backend, compiled):
    fast = tw.jit(prefix_sum, backend=backend)
    for n, step in [(3, 1), (3, 2), (5, 1), (3, 7)]:
        assert fast(X, n, step) == X[:n].sum() + step
    assert compiled() == [2, 2]


def test_past_the_limit_there_is_one_general_program(backend, compiled):
    fast = tw.jit(prefix_sum, backend=backend)
    for n in [*range(14), 2]:
        assert fast(X, n=jnp.int32(n)) == X[:n].sum() + 1
    assert compiled() == [1] * MAX_VARIANTS + [2]


def test_an_empty_selection_never_specializes(backend, compiled):
    fast = tw.jit(prefix_sum, backend=backend, specialize_argnums=())
    assert [fast(X, n) for n in (1, 2)] == [2, 4]
    assert compiled() == [2]


def test_chosen_arguments_may_be_trees_of_any_type_and_are_told_apart_by_their_bits(
    backend, compiled
):
    def function(mode, x, settings):
        return x[:2] / settings["scale"] + settings["shift"], settings["scale"]

    fast = tw.jit(function, backend=backend, static_argnums=0, specialize_argnums=-1)
    reference = jax.jit(function, static_argnums=0)
    shift = np.array([1, 2], np.int8)
    for scale in (0.0, -0.0, 2.0, 2.0):
        settings = {"scale": scale, "shift": shift}
        assert_same(fast("mode", X, settings), reference("mode", X, settings))
    shift[1] = 9
    assert fast("mode", X, settings)[0].tolist() == [1.5, 10]
    assert compiled() == [1] * 4


def test_under_an_outer_jit_only_the_handler_can_see_values(backend, compiled):
    fast = tw.jit(prefix_sum, backend=backend)
    outer = jax.jit(lambda x, bounds: lax.map(lambda n: fast(x, n), bounds))
    assert outer(X, np.array([2, 4, 2], np.int32)).tolist() == [4, 11, 4]
    assert compiled() == ([1, 1] if backend == "cpu" else [2])


def test_a_flag_that_chooses_between_costly_values(backend, compiled):
    fast = tw.jit(lambda flag, x, y: jnp.where(flag, jnp.sqrt(x), y), backend=backend)
    assert [fast(flag, X, -X)[3] for flag in (True, False, True)] == [2, -4, 2]
    assert compiled() == [2, 2]


def test_a_counter_that_chooses_a_branch_compiles_once(backend, compiled):
    fast = tw.jit(lambda i, x: lax.cond(i % 4 == 0, jnp.sqrt, jnp.negative, x), backend=backend)
    assert [fast(i, X)[3] for i in range(12)] == [2, -4, -4, -4] * 3
    assert compiled() == [2]


def every_fourth(x, step):
    body = lambda x, _: (jnp.where(step % 4 == 0, jnp.sqrt(x), x) + step, None)  # noqa: E731
    return lax.scan(body, x, length=2)[0]


def test_a_counter_compiles_once_for_each_outcome_that_saves_work(monkeypatch):
    compiles = record_compiles(monkeypatch)
    fast, reference = tw.jit(every_fourth, donate_argnums=0), jax.jit(every_fourth)
    for step in range(12):
        assert_same(fast(jnp.array(X), step), reference(X, step))
    assert len(compiles) == 3  # one computes the outcome
    builds, build = [], Settings.build
    monkeypatch.setattr(Settings, "build", lambda *xs: builds.append(xs) or build(*xs))
    exe = tw.compile(tw.parse(reference.lower(X, 0).as_text()), specialize_argnums="auto")
    for step in range(12):
        np.testing.assert_allclose(exe(X, np.int32(step))[0], reference(X, step), 1e-6)
    assert len(builds) == 2


def test_a_scalar_that_guards_nothing_compiles_once(backend, compiled):
    fast = tw.jit(lambda x, step: x * step, backend=backend)
    assert [fast(X, step)[1] for step in range(3)] == [0, 2, 4]
    assert compiled() == [2]
