"""Leading-dimension padding of the temporaries that contractions read."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.ir.steps import Kernel

RANDOM = np.random.default_rng(0)


def small_integers(*shape):
    """Their sums are exact in any order."""
    return RANDOM.integers(-1, 2, shape).astype(np.float32)


def hidden(x, w):
    return jnp.clip(x @ w, 0, 3)


def two_layers(x, w, v):
    return hidden(x, w) @ v


def also_returned(x, w, v):
    return (h := hidden(x, w)) @ v, h


def also_flattened(x, w, v):
    return (h := hidden(x, w)) @ v, h.ravel()[5:-7:3] * 2


def also_summed(x, w, v):
    return (h := hidden(x, w)) @ v, h[::-1].sum(0)


def also_gathered(x, w, v):
    h = hidden(x, w)
    return h @ v, jnp.take_along_axis(h, h.astype(jnp.int32), 1)


def in_a_loop(x, w, v):
    return lax.fori_loop(0, 3, lambda _, x: jnp.clip(two_layers(x, w, v), -1, 1), x)


def check(function, *inputs):
    """Compare it with the interpreter exactly, and give the shapes that its kernels write."""
    native.check(function, *inputs, rtol=0, checked=True)
    steps = pipeline.place(native.graph_of(function, *inputs), Options()).main.all_steps()
    return {x.shape for step in steps if isinstance(step, Kernel) for x in step.writer_of}


@pytest.mark.parametrize(
    ("function", "width", "has_gaps"),
    [
        (two_layers, 512, True),
        (two_layers, 1024, True),
        (two_layers, 480, False),
        (in_a_loop, 512, True),
        (also_summed, 512, True),
        (also_gathered, 512, False),
        (also_returned, 512, False),
        (also_flattened, 512, False),
    ],
)
def test_only_conflicting_rows_of_a_private_temporary_are_padded(function, width, has_gaps):
    inputs = small_integers(70, 48), small_integers(48, width), small_integers(width, 48)
    assert ((70, width + 16) in check(function, *inputs)) == has_gaps


@pytest.mark.parametrize(("channels", "stride"), [(512, 1), (256, 2)])
def test_the_pixels_of_an_image_with_a_halo_are_padded(channels, stride):
    def convolve(x, kernel, stride):
        return lax.conv(x, kernel, (stride, stride), "SAME")

    def network(x, first, second):
        return convolve(jnp.clip(convolve(x, first, 1), 0, 3), second, stride)

    kernels = small_integers(channels, 3, 1, 1), small_integers(32, channels, 3, 3)
    shapes = check(network, small_integers(1, 3, 13, 13), *kernels)
    assert (15 * 15, channels + 16) in shapes
