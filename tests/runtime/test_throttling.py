"""How many threads a loop settles on, given what its trips would take on each number."""

import ctypes
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.runtime.abi import THROTTLE_WORDS
from tensorweld.runtime.native.throttling import Throttle, note_trip


def threads_of_trips(microseconds, trips, throttle=None):
    throttle, most, used = throttle or Throttle(jobs=2), max(microseconds), []
    for _ in range(trips):
        used.append(threads := max(most >> throttle.shift, 1))
        note_trip(throttle, 1000 * microseconds[threads], most)
    return used


@pytest.mark.parametrize(
    ("microseconds", "best"),
    [
        ({16: 75, 4: 78, 1: 10}, 1),
        ({16: 15, 4: 10, 1: 36}, 4),
        ({16: 20, 4: 70, 1: 260}, 16),
        ({16: 40, 4: 39, 1: 41}, 16),
        ({2: 56, 1: 10}, 1),
        ({2: 30, 1: 58}, 2),
    ],
)
def test_a_loop_takes_little_more_than_it_would_on_the_best_number(microseconds, best):
    used = threads_of_trips(microseconds, 20_000)
    assert Counter(used).most_common(1)[0][0] == best
    assert sum(map(microseconds.get, used)) < 1.04 * 20_000 * microseconds[best]


def test_long_kernels_and_short_loops_are_never_tried_on_fewer_threads():
    assert set(threads_of_trips({16: 400, 4: 400, 1: 400}, 1000)) == {16}
    assert set(threads_of_trips({16: 20, 4: 70, 1: 260}, 50)) == {16}


def test_threads_come_back_soon_after_the_trips_grow():
    throttle = Throttle(jobs=2)
    assert threads_of_trips({16: 75, 4: 78, 1: 10}, 100, throttle)[-1] == 1
    assert threads_of_trips({16: 200, 4: 700, 1: 2600}, 100, throttle).count(16) > 90


def test_only_loops_whose_trips_are_alike_are_throttled():
    def trip(at, x):
        return jnp.sin(jnp.roll(x, at)) + x

    def alike(x):
        return lax.fori_loop(0, 300, trip, x)

    def unlike(x):
        return lax.fori_loop(0, 9, lambda at, x: lax.cond(x[0] > 0, trip, lambda _, x: x, at, x), x)

    x = np.linspace(0, 1, 20_000, dtype=np.float32)
    modules = [tw.parse(jax.jit(f).lower(x).as_text()) for f in (alike, unlike)]
    codes = [lower(x.graph(), Options()).llvm for x in modules]
    assert ["@throttle." in code for code in codes] == [True, False]
    assert ctypes.sizeof(Throttle) == 8 * THROTTLE_WORDS
    np.testing.assert_array_equal(*(tw.compile(modules[0], threads=n)(x) for n in (1, 9)))
