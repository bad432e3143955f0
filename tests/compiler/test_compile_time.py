"""Compile time follows what is distinct in a program. These count work, and never time it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import native
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.compiler.specialize import specialize
from tensorweld.rewrites import matcher
from tensorweld.runtime import llvm
from tensorweld.runtime.abi import QUICKLY
from tensorweld.runtime.program import LoadedProgram
from tensorweld.schedule import packing, tasks


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *xs, **named: calls.append(1) or function(*xs, **named)
    )
    return calls


def test_equal_layers_are_planned_and_emitted_once(monkeypatch):
    def loss(weights, x):
        for w, gain in zip(weights[::2], weights[1::2]):
            x = x + jnp.tanh((x - x.mean(1, keepdims=True)) * gain @ w)
        return (x * x).mean()

    def gradients(x, *weights):
        return jax.grad(loss)(weights, x)

    plans, nests = (
        counted(monkeypatch, packing, "_planned"),
        counted(monkeypatch, tasks, "_loop_nest"),
    )
    counts = []
    for layers in 4, 14:
        weights = zip(native.normal(layers, 48, 48) / 9, native.normal(layers, 48))
        arguments = native.normal(256, 48), *(x for pair in weights for x in pair)
        program = pipeline.lower(native.graph_of(gradients, *arguments), Options())
        counts.append((len(plans), len(nests)))
        plans.clear(), nests.clear()
    (few_plans, few_nests), (many_plans, many_nests) = counts
    assert many_plans == few_plans and many_nests < 2 * few_nests  # Their tiles may differ.
    for ours, theirs in zip(LoadedProgram(program)(*arguments), jax.jit(gradients)(*arguments)):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


def test_llvm_starts_on_a_partition_before_the_last_is_emitted():
    def program(x):
        return jnp.sort(x), jnp.fft.fft(x).real, jax.nn.softmax(x)

    early, usual = [], sys.getswitchinterval()
    with llvm.CodeGenerator() as generator:
        graph = native.graph_of(program, native.normal(3000))
        lowered = pipeline.lower(
            graph, Options(), None, lambda x: generator.start(x) or early.append(x)
        )
        assert len(generator.objects_of(lowered)) == len(lowered.partitions) > 1
    assert early[0] is lowered.partitions[0] and "@tensorweld_main" not in early[0]
    assert sys.getswitchinterval() == usual


def lowered_and_checked(function, *arguments, **tolerances):
    program = pipeline.lower(native.graph_of(function, *arguments), Options())
    for ours, theirs in zip(LoadedProgram(program)(*arguments), function(*arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, **tolerances)
    return program.llvm


def test_a_long_chain_calls_its_elementary_functions():
    def chain(x):
        for _ in range(60):
            x = jnp.sin(x * 0.9) ** 2.5 + 0.3
        return (x,)

    code = lowered_and_checked(chain, abs(native.normal(1000)) % 3, atol=1e-5)
    assert code.count("\n") < 2500  # Each of the 120 would take some 40 lines, in two loops.


@pytest.mark.parametrize("limit", ["steps._INLINED_OUTSIDE_LOOPS", "program._STEPS_IN_A_FUNCTION"])
def test_steps_past_the_entry_functions_room_become_functions(monkeypatch, limit):
    def loops(x, large):
        def step(i, carry):
            small, large = carry
            return small * 0.5 + scale + i, jnp.roll(large, 1) + small[0]

        scale = x.sum()
        for _ in range(4):
            x, large = jax.lax.fori_loop(0, 21, step, (x, large))
        return x, large

    monkeypatch.setattr(f"tensorweld.backends.cpu.{limit}", 1)
    code = lowered_and_checked(loops, native.normal(3), native.normal(700), rtol=1e-5)
    assert "llvm.loop" in code and "llvm.loop" not in code.partition("@tensorweld_main")[2]


def test_transposes_of_bytes_stay_short():
    def transposes(c, x):
        step = lambda c: c.reshape(383, 33).T + c + x  # noqa: E731
        return step(step(c)), c.T

    x = np.arange(33 * 383).astype(np.uint8).reshape(33, 383)
    assert lowered_and_checked(transposes, x, x[::-1].copy(), rtol=0).count("\n") < 6000


@pytest.mark.parametrize(("width", "is_quick"), [(130, True), (700, False)])
def test_only_a_short_initializer_is_compiled_quickly(width, is_quick):
    x, w = native.normal(9, 130), native.normal(130, width)
    graph = specialize(native.graph_of(jnp.dot, x, w), {1: w})
    program = pipeline.lower(graph, Options())
    largest = max(program.initializers, key=lambda x: x.result_types[0].size)
    assert largest.partitions[0].startswith(QUICKLY) == is_quick
    np.testing.assert_allclose(LoadedProgram(program)(x, w)[0], x @ w, atol=1e-4)


def test_an_edit_of_a_loop_does_not_retry_the_rules_on_its_body(monkeypatch):
    def program(x, has_dead_carry):
        def body(carries):
            y = carries[0]
            for _ in range(30):
                y = jnp.sin(y) * y
            return (y, carries[1] + y) if has_dead_carry else (y,)

        return jax.lax.while_loop(lambda ys: ys[0][0] > 0, body, (x, x)[: 1 + has_dead_carry])[0]

    attempts, counts = counted(monkeypatch, matcher, "_apply"), []
    for has_dead_carry in False, True:
        graph = native.graph_of(lambda x: program(x, has_dead_carry), native.normal(8))  # noqa: B023
        pipeline.rewrite_and_legalize(graph, Options())
        counts.append(len(attempts))
        attempts.clear()
    assert counts[1] < 1.6 * counts[0]


def test_a_small_compile_loads_nothing_that_it_does_not_use(tmp_path, monkeypatch):
    script = """
import sys, jax, numpy as np
jax.jit(lambda x: x + 1)(np.ones(4, "f"))
before = set(sys.modules)
import tensorweld
tensorweld.jit(lambda x: (x * x + 1).sum())(np.ones(4, "f"))
print(*set(sys.modules) - before)
"""
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unused = "jax.extend", "outlining", "batching.vmap", "blocked_nests", "backends.gpu"
    assert "tensorweld.compiler.pipeline" in loaded
    assert [name for name in loaded if any(part in name for part in unused)] == []
