"""What the host does in a call, counted on the stand-in: replays, waits and transfers."""

import contextlib
import contextvars
import gc
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from examples import poisson
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from support import gpus
from support.native import normal
from support.stand_in.libraries import stand_in
from support.stand_in.neighbours import Neighbour
from support.toolchains import need_opencl
from tensorweld.backends.gpu import library
from tensorweld.compiler import gpu_pipeline
from tensorweld.jax import ffi
from tensorweld.runtime.gpu.arrays import allocator
from tensorweld.runtime.gpu.device import Memory
from tensorweld.runtime.gpu.devices import open_device

X = normal(6, 4)


@pytest.fixture(params=["cuda", "hip"])
def target(request):
    return request.param


@pytest.fixture
def api(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    with stand_in(target) as api:
        yield api


def compiled(function, target, *arrays, **options):
    text = jax.jit(function, keep_unused=True).lower(*arrays).as_text()
    return tw.compile(tw.parse(text), target, **options)


def calls_in(api, function, *arguments):
    """Its result, and the driver's calls, apart from those that only choose the device."""
    gc.collect()
    api.machine.calls.clear(), api.machine.bytes_moved.clear()
    result, chooses = function(*arguments), ("push", "pop", "get_device", "set_device")
    counts = {x: api.machine.calls[name] for x, name in api.NAMES.items() if x not in chooses}
    return result, {x: count for x, count in counts.items() if count}


def step(x):
    return jnp.roll(x, 1, 0) + 1


def test_a_repeated_call_on_device_arrays_is_one_replay(target, api):
    run, x = compiled(step, target, X), tw.device_put(X, target)
    for _ in range(6):
        (x,) = run(x)
    for _ in range(6):
        (x,), calls = calls_in(api, run, x)
        assert calls == {"launch_graph": 1}
    assert_allclose(x, X + 12, rtol=1e-5)


def test_addresses_that_never_return_are_not_recorded(target, api):
    run, x = compiled(step, target, X), tw.device_put(X, target)
    kept, calls = calls_in(api, lambda: [run(x)[0] for _ in range(5)])
    assert calls["instantiate"] == 1
    assert_array_equal([*map(np.asarray, kept)], [step(X)] * 5)


def test_dlpack_arrays_come_and_go_in_stream_order(target, api):
    run = compiled(step, target, X)
    with Neighbour(api, open_device(target)) as other:
        (y,) = run(other.shared(other.array(X)))
        (z,) = run(y)
        view, capsule = other.from_dlpack(z)
        seen = other.read(view)
        del z, capsule  # Its memory is free again, but the other stream has yet to read it.
        run(run(y)[0]), np.asarray(y)
        other.wait()
        assert_array_equal(seen, step(step(X)))
        assert api.machine.bytes_moved == {"DtoH": X.nbytes}
        wide = other.array(values := normal(5, 13))
        (y,) = run(other.shared(wide[1:, ::-2][:, 1:].T))
        assert_array_equal(y, step(values[1:, ::-2][:, 1:].T))
        with pytest.raises(tw.ArgumentError, match=r"must be f32\[6,4\], not f32\[5,13\]"):
            run(other.shared(wide))
        with pytest.raises(tw.ArgumentError, match=r"argument 0 .* DLPack device \(\d+, 1\)"):
            run(other.shared(wide, number=1))
    assert_array_equal(compiled(step, "cpu", X)(y)[0], step(np.asarray(y)))


_DYNAMIC = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 17]> g (float[n, m] x) => (float[n, m] y) '
    "{ y = Softmax(x) }"
)


def _softmaxes(target):
    session = tw.onnx.InferenceSession(_DYNAMIC, target=target)
    arrays = [normal(rows, columns) for rows, columns in ((5, 21), (6, 22), (6, 23), (5, 22))]
    given = [tw.device_put(x, target) for x in arrays]
    return arrays, lambda: [session.run(None, {"x": x})[0] for x in given]


def test_device_arrays_of_like_sizes_share_code_and_stay_on_the_device(target, api):
    arrays, run = _softmaxes(target)
    with mock.patch.object(gpu_pipeline, "lower", wraps=gpu_pipeline.lower) as lower:
        found, _ = calls_in(api, run)
    assert lower.call_count == 1
    assert api.machine.bytes_moved.keys() == {"HtoD"} and api.machine.bytes_moved["HtoD"] <= 4 * 16
    for y, x in zip(found, arrays):
        assert_allclose(y, jax.nn.softmax(x), rtol=1e-5)
    del found, y
    assert "allocate" not in calls_in(api, run)[1]


def test_opencl_pads_its_arrays_too():
    need_opencl()
    arrays, run = _softmaxes("opencl")
    for y, x in zip(run(), arrays):
        assert isinstance(y, tw.DeviceArray)
        assert_allclose(y, jax.nn.softmax(x), rtol=1e-5)


def test_a_framework_lends_its_memory_and_its_stream_so_that_nothing_waits(target, api):
    run, device = compiled(step, target, X), open_device(target)
    with Neighbour(api, device) as other:

        def lent(view):
            return tw.DeviceArray(
                Memory(device, view.ctypes.data, X.nbytes, view), X.shape, X.dtype
            )

        def call(x):
            with device.behind(other.stream):
                return run(x)[0]

        x, results = lent(other.array(X)), [lent(other.array(0 * X)) for _ in range(2)]
        context = contextvars.copy_context()
        context.run(allocator.set, lambda *_: results.pop())
        y, calls = calls_in(api, context.run, lambda: call(call(x)))
        assert not calls.keys() & {"synchronize", "synchronize_all", "allocate"}
        seen = other.read(y.memory.owner)
        other.wait()
        assert_array_equal(seen, step(step(X)))


def test_jit_runs_on_xlas_buffers_behind_its_stream(target, api):
    platform = {"cuda": "cuda", "hip": "rocm"}[target]
    function = tw.jit(lambda x: step(x) + jnp.linalg.cholesky(x[:1, :1] ** 2), target=target)
    lowered = function.trace(X).lower(lowering_platforms=(platform,))
    key = int(re.search(r"@tensorweld_device.*key = (\d+)", lowered.as_text())[1])
    with Neighbour(api, open_device(target)) as xla:
        buffers = [xla.array(X)], [xla.array(0 * X)]
        for _ in range(2):
            error, calls = calls_in(api, xla.call_as_xla, key, *buffers)
        assert not error and calls == {"launch_graph": 1}
        seen = xla.read(buffers[1][0])
        xla.wait()
        assert_allclose(seen, step(X) + abs(X[0, 0]), rtol=1e-6)
        with Neighbour(api, open_device(target)) as other:
            assert "TENSORWELD_DEVICE=1" in other.call_as_xla(key, *buffers, ordinal=1)
        assert "lower the function again" in xla.call_as_xla(key + 1, *buffers)
    del function, lowered
    tw.jax.failures.recent.clear()
    jax.clear_caches()


def test_the_ffi_records_have_the_offsets_of_xlas_header():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    functions = re.findall(r"  _XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)
    for name, field in ("Stream_Get", "get_stream"), ("DeviceOrdinal_Get", "get_device_ordinal"):
        assert getattr(ffi.Api, field).offset == ffi.Api.create_error.offset + 8 * functions.index(
            name
        )


def test_a_jit_for_the_cpu_says_what_to_set_when_jax_has_a_gpu():
    with pytest.raises(tw.UnsupportedError, match=r"JAX_PLATFORMS=cpu .*target='cuda'"):
        tw.jit(step).trace(X).lower(lowering_platforms=("cuda",))


def test_the_poisson_solve_seldom_waits(target, api, monkeypatch):
    function, arrays = poisson.problem(2, 6)
    loop = lax.while_loop

    def counting(test, body, start):
        *end, iterations = loop(test, body, start)
        return [(end[0], iterations)]

    monkeypatch.setattr(lax, "while_loop", counting)
    with jax.enable_x64(), gpus.as_if_large():
        run, wanted = compiled(function, target, *arrays), function(*arrays)
    given = [tw.device_put(x, target) for x in arrays]
    run(*given)
    (solution, iterations), calls = calls_in(api, run, *given)
    assert_allclose(solution, wanted[0], atol=1e-10)
    assert calls.get("synchronize", 0) <= int(iterations.item()) // 16 and "launch" not in calls
    assert target == "hip" or calls == {"launch_graph": 1}


@pytest.mark.parametrize("is_large", [False, True])
def test_a_long_counted_loop_takes_few_calls(target, api, is_large):
    def count(x):
        return lax.fori_loop(0, 1001, lambda i, y: jnp.roll(y, 1) ^ i, x)

    x = np.arange(260, dtype=np.int32)
    with gpus.as_if_large() if is_large else contextlib.nullcontext():
        run = compiled(count, target, x)
    run(given := tw.device_put(x, target))
    (y,), calls = calls_in(api, run, given)
    assert_array_equal(y, count(x))
    assert set(calls) == {"launch_graph"}
    assert calls["launch_graph"] <= (20 if is_large and target == "hip" else 1)


def test_large_products_are_the_librarys(target, api, monkeypatch):
    def products(a, b, c):
        half, other = a.astype(jnp.float16), a.astype(jnp.bfloat16)
        return (
            jnp.tanh(a[0] @ b[0]),
            jnp.einsum("bkm,bnk->bmn", a, c),
            jnp.einsum("bmk,bnk->bmn", half, b.astype(jnp.float16).mT),
            jnp.einsum("bkm,bkn->bmn", other, other, preferred_element_type=jnp.float32),
            a[0, :2] @ b[1],
        )

    monkeypatch.setattr(library, "_LEAST_SIDE", 3)
    monkeypatch.setattr(library, "_LEAST_MULTIPLIES", 1)
    inputs = normal(2, 5, 7), normal(2, 7, 3), normal(2, 4, 5)
    run = compiled(products, target, *inputs)
    for actual, wanted in zip(run(*inputs), products(*inputs), strict=True):
        assert_allclose(actual, wanted, atol=8 * float(ml_dtypes.finfo(wanted.dtype).eps))
    assert run.stats.library_calls == api.machine.calls["a product in f32"] == 4
    assert compiled(products, target, *inputs, numerics="strict").stats.library_calls == 0
    text = jax.jit(products).lower(*inputs).as_text()
    assert "BLASLt: 2 of 7x5 by 5x4 in f32" in tw.explain(tw.parse(text), target=target).text()


@pytest.mark.parametrize("target", ["cuda"])
@pytest.mark.parametrize(("name", "used"), [("TF32_TF32_F32", "tf32"), ("TF32_TF32_F32_X3", "f32")])
def test_only_an_algorithm_that_names_tf32_gets_it(target, api, name, used):
    a, algorithm = normal(256, 256), lax.DotAlgorithmPreset[name]
    traced = jax.jit(lambda a: lax.dot(a, a, precision=algorithm)).trace(a)
    tw.compile(tw.parse(traced.lower(lowering_platforms=("cuda",)).as_text()), target)(a)
    assert api.machine.calls[f"a product in {used}"] == 1


def test_only_cublas_gets_products_in_f64(target, api):
    with jax.enable_x64():
        run = compiled(jnp.matmul, target, a := normal(256, 256, dtype=np.float64), a)
    assert run.stats.library_calls == (target == "cuda")
    if target == "cuda":
        assert_allclose(run(a, a)[0], a @ a, atol=1e-12)
