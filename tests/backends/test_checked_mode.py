"""Planted misuses of memory, each of which checked mode must catch and name."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support import native
from support.stablehlo_text import one_op
from tensorweld.backends.cpu import access, fourier, sorting
from tensorweld.fusion import elements, roots
from tensorweld.memory import arena
from tensorweld.schedule import tasks

X = native.normal(90, 37)
PLACE = r"<input>:\d+:\d+"


def run(function, *arrays, **options):
    graph = native.graph_of(function, *arrays)
    return native.run(graph, arrays, checked=True, **options)


def test_a_load_that_is_wider_than_its_elements_is_caught():
    load = access.MemRef._load_run

    def whole_registers(self, start, count, *rest):
        return load(self, start, access.padded(count), *rest)

    with (
        mock.patch.object(access.MemRef, "_load_run", whole_registers),
        pytest.raises(
            tw.CheckError,
            match=rf"for {PLACE}.* reads element \d+ of argument 0, f32\[37\], which has only 37",
        ),
    ):
        run(lambda x: x * 2, X[0])


def test_a_store_that_is_wider_than_its_elements_is_caught():
    store = access.MemRef._store_run
    with (
        mock.patch.object(
            access.MemRef, "_store_run", lambda self, at, _, x: store(self, at, x.width, x)
        ),
        pytest.raises(
            tw.CheckError, match=rf"writes element \d+ of the tensor f32\[301\] from {PLACE}"
        ),
    ):
        run(lambda x: jnp.full(301, x), X[0, 0, ...])


def test_a_gather_that_does_not_clamp_is_caught_and_touches_nothing():
    def take(x, at):
        return x.at[at].get(mode="promise_in_bounds") * 2

    at = np.int32([3] * 40 + [2**30] + [5] * 23)
    assert run(take, X[0], at)[0][40] == 2 * X[0, -1]
    with (
        mock.patch.object(elements, "clip", lambda x, low, high: x),
        pytest.raises(tw.CheckError, match=f"reads element {2**30} of argument 0"),
    ):
        run(take, X[0], at)


def without_the_last_piece():
    spans = roots.concat_spans
    return mock.patch.object(roots, "concat_spans", lambda op: spans(op)[:-1])


@pytest.mark.parametrize("finish", [lambda y: y, jnp.cumsum, lambda y: y @ y.T, jnp.sort])
def test_a_read_of_memory_that_was_never_written_is_caught(finish):
    def joined(x):
        return finish(jax.lax.optimization_barrier(jnp.concatenate([x * 2, -x[:5]])))

    run(joined, X)
    words = rf"element \d+ of the tensor f32\[95,37\] from {PLACE}.*, which was never written"
    with without_the_last_piece(), pytest.raises(tw.CheckError, match=words):
        run(joined, X)


def test_what_an_earlier_trip_wrote_does_not_count_as_written():
    def looped(x):
        def step(i, y):
            whole = jax.lax.optimization_barrier(y + 1).sum(0)
            pieces = jnp.concatenate([y[1:] * whole, y[:1]])
            return jax.lax.optimization_barrier(pieces)[::-1]

        return jax.lax.fori_loop(0, 3, step, x)

    with without_the_last_piece(), pytest.raises(tw.CheckError, match="never written"):
        run(looped, X)


def test_scratch_is_checked_tile_by_tile():
    def softmax(x):
        return (y := jnp.exp(x)) / y.sum(1, keepdims=True)

    tall, on_tile = native.normal(4000, 37), tasks._on_tile

    def one_row_short(kernel, position, tile):
        stage = on_tile(kernel, position, tile)
        is_later = tile and next(iter(tile.values()))[0].lo > 0
        if is_later and stage.writes[0].tensor in kernel.scratch:
            return next(stage.peel(stage.axes[0], stage.axes[0].extent - 1))[0]
        return stage

    run(softmax, tall, threads=3)
    with (
        mock.patch.object(
            tasks, "_alike_tiles", lambda k, _, at: [(0, 0, k.tile[at]), (1, 1, k.tile[at])]
        ),
        mock.patch.object(tasks, "_on_tile", one_row_short),
        pytest.raises(tw.CheckError, match=r"of a tile of the tensor .* never written"),
    ):
        run(softmax, tall, threads=1)


def test_buffers_that_overlap_are_caught():
    def chain(x):
        y = jax.lax.optimization_barrier(x + 1)
        return y * jax.lax.optimization_barrier(x - 1)[::-1]

    pack = arena._pack
    with (
        mock.patch.object(arena, "_pack", lambda xs, *rest: ([0] * len(xs), pack(xs, *rest)[1])),
        pytest.raises(tw.CheckError, match="which another tensor has overwritten"),
    ):
        run(chain, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.fft.fft(x[:, :30]).real,
        lambda x: jnp.fft.fft(x, axis=0).imag,
        lambda x: jnp.argsort(x.ravel()),
        lambda x: jax.lax.top_k(x.ravel(), 3)[0],
    ],
)
def test_sorts_and_transforms_are_checked_inside(function):
    np.testing.assert_allclose(run(function, X, rewrites=True)[0], function(X), atol=1e-4)
    planes = sorting._Sorter._planes
    with (
        mock.patch.object(
            fourier._Emitter,
            "lanes_before",
            lambda self, end, first: self._out.binary(
                "icmp sge", self._out.splat(first, self._lanes), 0
            ),
        ),
        mock.patch.object(
            sorting._Sorter,
            "_planes",
            lambda self, at: planes(self, self.out.binary("add", sorting._i64(at), self.plane)),
        ),
        mock.patch.object(sorting, "scratch_offsets", lambda *_: [64]),
        pytest.raises(tw.CheckError, match=rf"for {PLACE} .* which has only"),
    ):
        run(function, X, rewrites=True)


def test_checked_code_and_plain_code_are_cached_apart():
    module = tw.parse(one_op("concatenate", "f32[3] f32[2]", "f32[5]", "dimension = 0 : i64"))
    arguments = X[0, :3], X[1, :2]
    with without_the_last_piece():
        tw.compile(module)(*arguments)
        executable = tw.compile(module, checked=True)
        for _ in range(2):
            with pytest.raises(tw.CheckError, match="never written"):
                executable(*arguments)
        assert "never written" in tw.verify(module, checked=True).problem
