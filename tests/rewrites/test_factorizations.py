"""JAX's idioms around its LAPACK calls, as traced from JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import rule_coverage
from support.legalizing import assert_close, count, interpreted, normal, on_xla, trace
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites import optimize_graph
from tensorweld.rewrites.report import Report


def optimized(rule, fires, function, *arguments, numerics=Numerics.DEFAULT, native=True):
    """`assert_rewrites` cannot evaluate a custom call, so this compares with XLA."""
    report = Report()
    graph = optimize_graph(trace(function, *arguments), numerics, native=native, report=report)
    assert_close(interpreted(graph, *arguments), on_xla(function, *arguments), 100)
    assert bool(report.counts[rule]) == fires
    rule_coverage.recorded.append(("fired" if fires else "declined", rule))
    return graph


def positive_definite(*shape):
    a = normal(shape)
    return a @ a.mT + shape[-1] * np.eye(shape[-1])


def test_cholesky_masks_itself():
    a = positive_definite(2, 9, 9)
    a[1, 4, 4] = -1
    graph = optimized("cholesky_masks_itself", True, jnp.linalg.cholesky, a)
    assert (count(graph, ops.CholeskyFactor), count(graph, ops.Select)) == (1, 0)
    optimized("cholesky_masks_itself", False, jnp.linalg.cholesky, a, native=False)
    optimized("cholesky_masks_itself", False, jnp.linalg.cholesky, a[:, :4, :4])


def _pullback(a, cotangent):
    return jax.vjp(jnp.linalg.cholesky, a)[1](cotangent)


@pytest.mark.parametrize("shape", [(9, 9), (2, 10, 10)])
def test_cholesky_pullback(shape):
    arguments = positive_definite(*shape), normal(shape, seed=1)
    graph = optimized("cholesky_pullback", True, _pullback, *arguments)
    kinds = ops.CholeskyPullback, ops.CustomCall, ops.Dot
    assert [count(graph, kind) for kind in kinds] == [1, 0, 0]
    optimized("cholesky_pullback", False, _pullback, *arguments, numerics=Numerics.STRICT)


@pytest.mark.parametrize(
    "change", [None, "full factor", "whole diagonal", "other product", "unequal halves"]
)
def test_only_the_symmetric_part_of_that_very_formula_is_a_pullback(change):
    def formula(a, cotangent):
        factor = a if change == "full factor" else jnp.tril(a)
        product = (factor if change == "other product" else factor.T) @ cotangent
        phi = jnp.tril(product) / (1 if change == "whole diagonal" else 1 + jnp.eye(9))
        solve = lax.linalg.triangular_solve
        s = solve(
            factor, solve(factor, phi, left_side=True, lower=True, transpose_a=True), lower=True
        )
        return s + (jnp.tril(s.T) if change == "unequal halves" else s.T)

    arguments = positive_definite(9, 9), normal((9, 9), seed=1)
    optimized("cholesky_pullback", change is None, formula, *arguments)


@pytest.mark.parametrize(("function", "mode"), [(jnp.linalg.eigvalsh, "N"), (jnp.linalg.eigh, "V")])
def test_eigenvalues_alone(function, mode):
    nodes = optimized(
        "eigenvalues_alone", mode == "N", function, positive_definite(6, 6)
    ).main.nodes
    (call,) = (node for node in nodes if isinstance(node, ops.CustomCall))
    assert dict(call.config)["mode"] == ord(mode)
