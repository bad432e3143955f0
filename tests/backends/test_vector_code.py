"""Vector code: branches around costly arms, logic on masks, and registers in flight."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.native import check, graph_of, narrower_machine, normal
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.ir.machine import Machine
from tensorweld.runtime.llvm import assembly

HASWELL = Machine("haswell", frozenset({"avx2", "fma", "f16c"}), "x86_64-unknown-linux-gnu")
LENGTH = 2048


def llvm_of(function, *arrays):
    return lower(graph_of(function, *arrays), Options(), HASWELL).llvm


def shared_with_the_other_arm(x):
    return jnp.where(x > 0, jnp.exp(x), -jnp.exp(x))


def nested(x):
    return jnp.where(x > 0, jnp.where(x > 2, jnp.log(x), jnp.tanh(x)), x * x)


@pytest.mark.parametrize(
    ("function", "branches"),
    [
        (lambda x: jnp.where(x > 0, jnp.log(x), x * x), 1),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0), 0),
        (lambda x: jnp.where(x > 0, jnp.log(x), jnp.exp(x)), 2),
        (nested, 3),
        (lambda x: jnp.where(x > 0, x * x, x), 0),
        (shared_with_the_other_arm, 0),
    ],
)
def test_only_a_costly_arm_of_its_own_gets_a_branch(function, branches):
    assert len(re.findall(r"bitcast <\d+ x i1>", llvm_of(function, normal(LENGTH)))) == branches


def test_skipped_arms_change_no_value():
    def functions(x, rows):
        twice = jnp.where(x > 1, jnp.log(x), -x), jnp.log(x)
        invariant = jnp.where(x[:100] > -3, jnp.exp(x[:100]), -x[:100]) * rows[:, None]
        return nested(x), nested(x).sum(), *twice, invariant, jax.lax.erf_inv(x / 4)

    x = np.sort(normal(LENGTH + 5))  # some vectors take one arm, and some both
    check(functions, x, normal(7), machine=narrower_machine("avx512f"))


def test_selected_coefficients_become_selected_polynomials():
    def polynomial(x):
        total = jnp.where(x > 0, 1.5, 2.5)
        for k in range(3, 11):
            total = total * x + jnp.where(x > 0, 1 / k, -1 / k)
        return total

    assert llvm_of(polynomial, normal(8)).count("= select") == 1
    check(polynomial, normal(100))


def test_masks_are_not_packed():
    def inside(x, y):
        return jnp.where(~jnp.isnan(y) & (x >= 0) & jnp.isfinite(x) | (y > 1), x, y)

    x, y = normal(LENGTH, dtype=float), normal(LENGTH, dtype=float)[::-1].copy()
    assert "vpack" not in assembly(llvm_of(inside, x, y), HASWELL)
    x[::7], y[::5] = np.inf, np.nan
    check(inside, x, y, machine=narrower_machine("avx512f"))


def test_a_long_polynomial_interleaves_its_registers():
    code = assembly(llvm_of(jax.lax.erf, normal(LENGTH)), HASWELL)
    results = re.findall(r"vfmadd\w+ps.*(%ymm\d+)$", code, re.MULTILINE)
    assert len(results) >= 4 * 15
    assert not any(len(set(results[at : at + 7])) == 1 for at in range(len(results) - 6))


def test_a_scalar_half_is_loaded_without_waiting_for_a_vector():
    def smooth(x):
        return jax.lax.scan(lambda c, y: (c / 2 + y,) * 2, np.float16(1), x)

    x = normal(LENGTH, dtype=np.float16)
    assert not re.search(r"vpinsrw.*\(%r\w+,", assembly(llvm_of(smooth, x), HASWELL))
    check(smooth, x, rtol=0)
    arm = Machine("neoverse-n1", frozenset({"neon"}), "aarch64-unknown-linux-gnu")
    assert "fadd" in assembly(lower(graph_of(smooth, x), Options(), arm).llvm, arm)


def test_a_binary_search_has_many_lanes_in_flight():
    def search(table, x):
        return jnp.searchsorted(table, x, method="scan_unrolled")

    table, x = np.sort(normal(300, dtype=float)), normal(256, dtype=float)
    assert "fcmp ole <32 x double>" in llvm_of(search, table, x)
    check(search, table, x)


@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 32), (np.int64, 64)])
def test_a_mask_is_no_wider_than_its_bound(dtype, bits):
    def masked(x, n):
        return jnp.where(jnp.arange(LENGTH) >= n, x, 0)

    assert set(
        re.findall(r"icmp sge <\d+ x i(\d+)>", llvm_of(masked, normal(LENGTH), dtype(3)))
    ) == {str(bits)}
    check(masked, normal(LENGTH), dtype(37))


def test_only_a_long_chain_takes_four_registers():
    def stencil(x):
        terms = [x[k : k + LENGTH] * (k + 1.5) for k in range(32)]
        while len(terms) > 1:
            terms = [a * b for a, b in zip(terms[::2], terms[1::2])]
        return terms[0]

    assert "<32 x float>" in llvm_of(jnp.log, normal(LENGTH))
    assert "<32 x float>" not in llvm_of(stencil, normal(LENGTH + 32))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8])
def test_a_scalar_does_not_narrow_vectors_of_bytes(dtype):
    def flip(x, number):
        return jnp.where(number == 3, x, ~x)

    assert re.search(r"load <(32|64) x i8>", llvm_of(flip, np.zeros(LENGTH, dtype), np.int64(3)))


def test_a_divisor_that_does_not_vary_is_inverted_once():
    text = llvm_of(jnp.remainder, np.zeros(LENGTH, np.int32), np.int32(7))
    assert "fdiv double" in text and not re.search(r"fdiv <|srem", text)


@pytest.mark.parametrize(
    ("step", "fused"),
    [
        (lambda h, x: 0.9 * h + 0.1 * x, 1),
        (lambda h, x: h * 0.9 - x * 0.9, 0),
        (lambda h, x: jnp.abs(h) + 0.1 * x, 0),
        (lambda h, x: x + 0.1 * jnp.abs(h), 1),
    ],
    ids=["its own product", "a pair that may cancel", "an input's product", "one product"],
)
def test_multiply_adds_shorten_a_recurrence(step, fused):
    def scanned(xs):
        return jax.lax.scan(lambda h, x: (step(h, x),) * 2, xs[0], xs)[1]

    assert len(re.findall(r"call .*llvm\.fm", llvm_of(scanned, normal(100)))) == fused
    check(scanned, normal(100) / 2)
