"""Compile time follows what is distinct in a program. These count work, and never time it."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from support import native
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.runtime import llvm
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
