"""Work on weights alone is done once, when a program is loaded."""

import mmap

import numpy as np
import pytest

from support import native
from support.quantized import graph_on
from tensorweld.compiler import pipeline
from tensorweld.compiler.cache import compile_graph
from tensorweld.compiler.options import Options
from tensorweld.ir import ops
from tensorweld.ir.types import F32
from tensorweld.runtime.linking import release_pages
from tensorweld.runtime.program import LoadedProgram


def layer(weights, rows):
    def forward(x):
        w = ops.weight("w", weights)
        peaks = ops.Reduce(ops.combiner(ops.Max, F32), (w,), (ops.scalar(0, F32),), (1,))
        scaled = w / ops.broadcast(peaks.results[0], w.shape, (0,))
        return ops.Dot(x, scaled, ops.DotDims((1,), (1,)), F32)

    x = native.normal(rows, weights.shape[1])
    return graph_on(forward, x), x, x @ (weights / weights.max(1, keepdims=True)).T


def test_scaling_and_packing_leave_the_program():
    graph, x, expected = layer(native.normal(256, 192), 24)
    program = native.load(graph)
    np.testing.assert_allclose(program(x)[0], expected, atol=1e-4)
    assert (program.stats.kernels, program.stats.temp_bytes) == (1, 0)


def test_cached_code_serves_other_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    weights = native.normal(256, 192)
    compile_graph(layer(weights, 24)[0], Options())
    monkeypatch.setattr(pipeline, "lower", lambda *_: pytest.fail("it was compiled again"))
    graph, x, expected = layer(weights[::-1].copy(), 24)
    program = LoadedProgram(compile_graph(graph, Options()))
    np.testing.assert_allclose(program(x)[0], expected, atol=1e-4)


def test_programs_share_what_is_made_from_the_same_weights():
    weights = native.normal(256, 192)
    first, second, other = (native.load(layer(w, 24)[0]) for w in (weights, weights, -weights))
    assert first._linked[0] is second._linked[0] is not other._linked[0]


def test_what_was_made_with_subnormals_flushed_does_not_serve_a_strict_program():
    tiny = np.full((256, 192), 1e-40, np.float32)
    graph = graph_on(lambda: ops.Sqrt(ops.weight("w", tiny)))
    flushing, strict = (native.load(graph, numerics=mode) for mode in ("default", "strict"))
    assert flushing._linked
    np.testing.assert_array_equal(strict()[0], np.sqrt(tiny))


def test_only_read_only_mappings_are_released():
    private = np.frombuffer(mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE), np.uint8)
    private[:] = 7
    release_pages(private)
    assert private.min() == 7
