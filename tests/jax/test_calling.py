"""`jit` is called as `jax.jit` is."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import tensorweld as tw
from support.jitting import assert_same, ops_left_to_xla, record_compiles
from support.native_programs import run_script
from tensorweld.jax import call_site

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


@tw.jit
def doubled(x):
    """Doubles."""
    return x * 2


def test_the_whole_function_is_one_ffi_call():
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: y * x + 1, x).sum(axis=0)

    fast = tw.jit(function)
    assert fast.stats is None
    assert_same(fast(X), jax.jit(function)(X))
    assert ops_left_to_xla(fast, X) == ["tensorweld"]
    assert fast.stats.kernels > 0
    assert fast.stats.host_calls == 0


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_pytrees_keywords_static_arguments_and_weak_types(backend):
    def function(tree, power, *, scale, mode="add", unused=None):
        y = tree["x"] ** power
        y = y + scale if mode == "add" else y * scale
        return {"y": y, "weak": scale * 2, "same": tree["x"], "none": None, "fixed": (1.5, [])}

    static = {"static_argnums": 1, "static_argnames": "mode"}
    fast, reference = tw.jit(function, backend=backend, **static), jax.jit(function, **static)
    for power, mode in [(2, "add"), (3, "multiply")]:
        keywords = {"scale": 0.5, "mode": mode, "unused": X}
        assert_same(fast({"x": X}, power, **keywords), reference({"x": X}, power, **keywords))


def test_decorator_forms_and_methods():
    class Scaler:
        factor = 3

        @tw.jit(static_argnums=0, threads=1)
        def scale(self, x):
            return x * self.factor

    halve = partial(tw.jit, numerics="strict")(lambda x: x / 2)
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Doubles.")
    np.testing.assert_array_equal(Scaler().scale(halve(doubled(X))), X * 3)


def test_pickling_and_copying_keep_the_options():
    fast = tw.jit(np.sum, static_argnames="axis", numerics="strict")
    for again in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        np.testing.assert_allclose(again(X, axis=1), X.sum(axis=1), rtol=1e-6)
        assert "native, strict" in str(again.trace(X, axis=1).jaxpr)
    assert copy.deepcopy(doubled) is doubled


def test_tokens_pass_through():
    token, x = tw.jit(lambda token, x: (jax.lax.after_all(token), -x))(jax.lax.create_token(), X)
    assert isinstance(token, jax.extend.core.Token)
    np.testing.assert_array_equal(x, -X)


def test_lowering_ahead_of_time():
    fast = tw.jit(lambda x: x - 1)
    spec = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert fast.eval_shape(spec).shape == fast.trace(spec).out_info.shape == X.shape
    compiled = fast.lower(spec).compile()
    del fast
    jax.clear_caches()
    gc.collect()
    np.testing.assert_array_equal(compiled(X), X - 1)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda: jnp.arange(3), ()),
        (lambda x: None, (X,)),
        (lambda x: (x, x), (X,)),
        (lambda x, y: (x + 1, y.sum()), (X[:0], X[:, :0])),
    ],
)
def test_functions_without_arguments_results_or_elements(function, args):
    assert_same(tw.jit(function)(*args), jax.jit(function)(*args))


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "int2", "uint2", "int4", "uint4", "int8", "uint16", "int64", "float4_e2m1fn"),
        *("float8_e5m2", "bfloat16", "float16", "float64", "complex64", "complex128"),
    ],
)
def test_every_element_type_crosses_the_call(dtype):
    x = np.array([[1, 0, -2, 1, 3], [0, -1, 1, 1, 0], [1, 1, 0, -2, -1]]).astype(jnp.dtype(dtype))
    with jax.enable_x64():
        result = tw.jit(lambda x: x.T[::-1])(x)
    assert result.dtype == x.dtype
    assert np.asarray(result).tolist() == x.T[::-1].tolist()


def test_random_keys_go_in_and_out():
    closed_over = jax.random.key(3)

    def function(key):
        return jax.random.split(key), jax.random.bits(closed_over, (3,))

    key = jax.random.key(7)
    assert_same(tw.jit(function)(key), jax.jit(function)(key))


def test_small_closed_over_arrays_are_constants_and_large_ones_operands(monkeypatch):
    compiles = record_compiles(monkeypatch)
    small, large = np.arange(2000, dtype=np.float32), jnp.arange(50_000, dtype=np.float32)
    result = tw.jit(lambda x: (x * small, x * large))(np.float32(2))
    assert_same(result, (jnp.asarray(small) * 2, large * 2))
    ((graph, _),) = compiles
    assert sorted(x.size for x in graph.main.params if x in graph.main.nodes) == [1, 50_000]


@pytest.mark.parametrize("specialize", [(), (1,)])
def test_a_donated_argument_is_updated_in_place(specialize):
    def update(buffer, at, other):
        return other * 2, buffer.at[at].set(buffer[at - 1] + 5)

    fast = tw.jit(update, donate_argnames="buffer", specialize_argnums=specialize)
    buffer, other = jnp.ones(1000), jnp.ones(3)
    address = buffer.unsafe_buffer_pointer()
    _, updated = fast(buffer, 4, other)
    assert buffer.is_deleted()
    assert not other.is_deleted()
    assert updated.unsafe_buffer_pointer() == address
    assert updated[3:6].tolist() == [1, 6, 1]
    assert "output_operand_alias" in fast.lower(updated, 4, other).as_text()


@pytest.mark.parametrize("specialize", [(), (2,)])
def test_donated_arguments_that_cannot_be_overwritten_are_still_right(specialize):
    def tangle(a, b, n):
        return b[::-1] * n + a, a.at[n].set(b[0]), a.sum()

    fast = tw.jit(tangle, donate_argnums=(0, 1), specialize_argnums=specialize)
    a, b = np.arange(999.0, dtype=np.float32), np.arange(999.0, dtype=np.float32) * 3 + 1
    assert_same(fast(jnp.array(a), jnp.array(b), 2), jax.jit(tangle)(a, b, 2))
    twice = jax.jit(lambda call, a: call(a + 1, a + 1, 2), static_argnums=0)
    assert_same(twice(fast, a), twice(tangle, a))


def test_stats_follow_the_latest_call():
    fast = tw.jit(lambda x: jax.pure_callback(np.sin, x, x) if x.size > 4 else x + 1)
    counts = []
    for size in (4, 8, 4):
        fast(np.ones(size, np.float32)).block_until_ready()
        counts.append(fast.stats.host_calls)
    assert counts == [0, 1, 0]


@pytest.mark.parametrize("numerics", ["strict", "default"])
def test_subnormals_survive_strict_numerics_even_when_nested(numerics):
    tiny = np.full(4, np.finfo(np.float32).tiny)
    halve = tw.jit(lambda x: x * 0.5, numerics="strict")
    nested = tw.jit(lambda x: halve(x), numerics=numerics)
    assert ops_left_to_xla(nested, tiny) == ["tensorweld"]
    assert np.asarray(nested(tiny)).view(np.int32).tolist() == [1 << 22] * 4


def test_calls_from_many_threads():
    fast = tw.jit(lambda x, n: jnp.where(jnp.arange(64) < n, x, 0).sum())
    with ThreadPoolExecutor(4) as callers:
        sums = callers.map(lambda n: float(fast(jnp.ones(64), n % 3)), range(60))
    assert list(sums) == [0, 1, 2] * 20


def test_programs_are_freed_with_their_function(monkeypatch):
    sites, create = [], call_site.CallSite.__init__

    def recording(self, *args):
        sites.append(weakref.ref(self))
        create(self, *args)

    monkeypatch.setattr(call_site.CallSite, "__init__", recording)
    fast = tw.jit(lambda x: x + 3)
    fast(X).block_until_ready()
    gc.collect()
    assert sites[0]() is not None
    del fast
    gc.collect()
    jnp.add(X, X).block_until_ready()  # JAX drops references to Python objects on its next call
    gc.collect()
    assert sites[0]() is None


def test_the_persistent_compilation_cache_never_serves_another_process(tmp_path):
    script = """
        import os, jax, tensorweld as tw
        factor = int(os.environ["FACTOR"])
        print(jax.jit(lambda x: tw.jit(lambda y: y * factor)(x) + 1)(2))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [int(run_script(script, FACTOR=factor, **cache)) for factor in "35"] == [7, 11]


def test_an_executable_whose_program_is_unknown_is_refused():
    tw.jit(lambda x: x + 1)(X)
    stale = jax.ffi.ffi_call(call_site.TARGET, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(Exception, match="another process compiled"):
        stale(X, key=np.int64(5 << 30)).block_until_ready()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "backend must be"),
        ({"numerics": "sloppy"}, "numerics must be"),
        ({"threads": 0}, "threads must be"),
        ({"exclude": "no_such_rule"}, "no rule named"),
        ({"specialize_argnums": "all"}, "specialize_argnums must be positions"),
        ({"specialize_argnums": (1,)}, "takes 1 arguments"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.jit(lambda x: x, **options)


@pytest.mark.parametrize("specialize", [(), (0,)])
def test_a_compile_error_is_ours_and_names_the_line(specialize):
    def function(n):
        return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((), np.int32))(n)

    with pytest.raises(tw.Error, match=r"test_calling\.py:\d+.*no_such_target"):
        tw.jit(function, specialize_argnums=specialize)(1)


def test_an_op_inside_a_library_function_is_placed_at_the_users_line():
    def function(x):
        return jnp.sort(jnp.arange(2**40, dtype=np.float32) * x[0, 0])[5]

    with pytest.raises(tw.LimitError, match=r"test_calling\.py:\d+"):
        tw.jit(function)(X)


def test_native_code_is_neither_exported_nor_lowered_for_other_devices():
    fast = tw.jit(lambda x: x + 1)
    with pytest.raises(tw.UnsupportedError, match="cannot be exported"):
        jax.export.export(jax.jit(fast))(X)
    with pytest.raises(tw.UnsupportedError, match="cannot be stored"):
        serialize(fast.lower(X).compile())
    with pytest.raises(tw.UnsupportedError, match=r'not on tpu; .* use jit\(backend="xla"'):
        fast.trace(X).lower(lowering_platforms=("tpu",))


def test_tracing_errors_name_the_argument():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument flag"):
        tw.jit(lambda x, flag: x if flag > 0 else -x)(X, 1.0)


def test_disable_jit_runs_the_python_function():
    with jax.disable_jit():
        assert tw.jit(lambda x: x if x > 0 else -x)(jnp.float32(-2)) == 2


def test_debug_nans_names_the_op():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="encountered in log"):
        tw.jit(jnp.log)(X)
