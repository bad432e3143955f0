"""Whatever schedule a back end offers, and whatever it offers from there, computes the same."""

import random

import jax.numpy as jnp
import numpy as np
import pytest

from support import native
from support.programs import generate
from support.schedules import at_random
from tensorweld.backends.cpu import steps as emitter
from tensorweld.compiler.specialize import specialize
from tensorweld.schedule.choices import choosing


@pytest.mark.parametrize("seed", range(24))
def test_generated_programs_under_random_schedules(seed):
    program = generate(seed, 6, max_extent=40)
    with choosing(at_random(random.Random(seed))):
        program.check(native.run(program.graph, program.inputs, machine=native.small_machine()))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->nm"])
def test_products_under_random_schedules(subscripts, seed):
    def product(a, b):
        return jnp.einsum(subscripts, a, b) * 2 + 1

    sizes = {"m": 24, "k": 2048, "n": 70}
    shapes = [[sizes[name] for name in side] for side in subscripts[:5].split(",")]
    a, b = (np.round(native.normal(*shape) * 4) for shape in shapes)  # so that sums are exact
    with choosing(at_random(random.Random(seed))):
        (result,) = native.run(native.graph_of(product, a, b), [a, b])
    np.testing.assert_array_equal(result, np.einsum(subscripts, a, b) * 2 + 1)


def test_equal_layers_are_emitted_once_and_keep_their_own_constants(monkeypatch):
    def layers(x, *weights):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x

    emitted, to_tasks = [], emitter.to_tasks
    monkeypatch.setattr(emitter, "to_tasks", lambda *xs: emitted.append(1) or to_tasks(*xs))
    x, counts = native.normal(64, 40), []
    for count in (3, 9):
        weights = native.normal(count, 40, 40) / 6
        graph = specialize(native.graph_of(layers, x, *weights), dict(enumerate(weights, 1)))
        np.testing.assert_allclose(
            native.run(graph, [x, *weights])[0], layers(x, *weights), atol=1e-4
        )
        counts.append(len(emitted))
        emitted.clear()
    assert counts[0] == counts[1]
