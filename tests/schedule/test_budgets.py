"""Tiles follow the machine's caches."""

import dataclasses

import jax
import numpy as np
import pytest

from support import native
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place


def two_layers(x, up, down):
    return jax.nn.relu(x @ up) @ down


@pytest.mark.parametrize(
    ("function", "shapes", "cache", "sizes"),
    [
        (jax.nn.softmax, [(1 << 14, 256)], "l1_bytes", (16 << 10, 32 << 10, 128 << 10)),
        (
            two_layers,
            [(1 << 16, 32), (32, 512), (512, 32)],
            "l2_bytes",
            (1 << 19, 1 << 20, 1 << 22),
        ),
    ],
)
def test_scratch_grows_with_the_cache_and_fits_in_it(function, shapes, cache, sizes):
    graph = native.graph_of(function, *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))
    used = []
    for size in sizes:
        machine = dataclasses.replace(native.narrower_machine(), **{cache: size})
        kernel = place(graph, Options(), machine).main.steps[-1]
        used.append(4 * max(kernel.scratch.values()))
        assert size // 16 <= used[-1] <= size
    assert used[0] < used[1] < used[2]
