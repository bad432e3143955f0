"""`enable`: JAX's own `jit`, compiled by tensorweld."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback, serialize_executable

import tensorweld as tw
from support.jitting import assert_same
from support.native_programs import run_script
from tensorweld.jax import executables, whole_program
from tensorweld.jax_compat import compiler, pxla

X = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)


def decay(x):
    return lax.fori_loop(0, 10, lambda i, x: 0.5 * x + i, x)


def native(report):
    return [program.name for program in report.programs if program.native]


@pytest.fixture
def report():
    with tw.enable(programs="all") as report:
        yield report


def test_a_function_keeps_an_executable_for_each_mode():
    function = jax.jit(decay)
    expected = function(X)
    with tw.enable() as report:
        assert_same(function(X), expected)
        with tw.enable(numerics="strict") as inner:
            function(X)
        assert "tensorweld" in function.lower(X).compile().as_text()
    assert native(report) == native(inner) == ["decay"]
    assert 'custom_call_target="tensorweld"' not in function.lower(X).compile().as_text()
    again = tw.enable()
    function(X)
    tw.disable()
    jax.jit(lambda x: decay(x))(X)
    assert again.programs == []


def test_the_report_says_what_stayed_with_xla_and_why(monkeypatch):
    with tw.enable() as report:
        jax.jit(lambda x: x + 1)(X)
        jax.random.normal(jax.random.key(0), (300, 300))
        lax.scan(lambda c, x: (c + x, None), X[0], X)
        tw.jit(decay)(X)
        jax.jit(decay, compiler_options={"xla_cpu_enable_fast_math": False})(X)
        with pytest.raises(jax.errors.JaxRuntimeError, match="nobody"):
            jax.jit(lambda x: jax.ffi.ffi_call("nobody", x)(decay(x)))(X)
        monkeypatch.setattr(whole_program, "NativeSource", None)
        assert_same(jax.jit(jax.vmap(decay))(X), jnp.asarray(X / 1024 + 16 + 1 / 256))
    assert native(report) == ["scan"]
    for reason in "little to fuse", "_normal", "tensorweld.jit", "compiler_options", "internal":
        assert reason in str(report)


@pytest.mark.parametrize("option", [{"programs": "some"}, {"numerics": "no"}, {"threads": 0}])
def test_a_wrong_option_is_refused(option):
    with pytest.raises(tw.ArgumentError, match=next(iter(option))):
        tw.enable(**option)


def test_donated_arguments_are_updated_in_place(report):
    a, b = jnp.array(X), jnp.array(X)
    addresses = a.unsafe_buffer_pointer(), b.unsafe_buffer_pointer()
    results = jax.jit(lambda a, b: (a * b, a - b), donate_argnums=(0, 1))(a, b)
    assert tuple(x.unsafe_buffer_pointer() for x in results) == addresses
    np.testing.assert_array_equal(results, (X * X, 0 * X))
    assert a.is_deleted() and native(report)[-1] == "<lambda>"


def test_ordered_callbacks_refs_and_narrow_types(report):
    seen, counter = [], jax.new_ref(jnp.int32(0))

    @jax.jit
    def function(x, key):
        lax.fori_loop(0, 3, lambda i, _: io_callback(seen.append, None, i, ordered=True), None)
        counter[...] += 2
        return x + x, jax.random.key_data(jax.random.fold_in(key, 1)), jnp.zeros((0, 2))

    arguments = jnp.array([-3, 1, 2], jnp.int4), jax.random.key(0)
    got = function(*arguments)
    jax.effects_barrier()
    assert (seen, counter[...]) == ([0, 1, 2], 2) and "function" in native(report)
    tw.disable()
    assert_same(got, function(*arguments))


def test_errors_reach_the_caller_as_under_xla(report):
    def fail(x):
        raise ValueError("no good")

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="ValueError: no good"):
        jax.jit(lambda x: jax.pure_callback(fail, x, x))(X).block_until_ready()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        jax.jit(lambda x: jnp.log(x - 1))(X)
    error, _ = jax.jit(checkify.checkify(lambda x, i: x[i], checkify.index_checks))(X, 5)
    assert "out-of-bounds" in error.get()
    assert all(program.native for program in report.programs)


def test_large_constants_are_no_part_of_the_code(report, monkeypatch):
    from tensorweld.compiler import pipeline

    def weighted(table):
        return jax.jit(lambda i: table[i] * 2 + table.sum())(7)

    ramp = np.arange(20000)
    for dtype in np.int8, jnp.bfloat16:
        assert weighted(jnp.asarray((ramp == 7).astype(dtype))) == 3
        if dtype is np.int8:
            monkeypatch.setattr(pipeline, "lower", None)
        assert weighted(jnp.asarray((ramp == 8).astype(dtype))) == 1
        assert [x.native for x in report.programs if x.name == "<lambda>"][-2:] == [True, True]
        monkeypatch.undo()


def test_threads_compile_and_run_at_once(report):
    barrier = threading.Barrier(3)

    def work(n):
        barrier.wait()
        return jax.jit(lambda x: decay(x) * n)(X)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, range(3)))
    np.testing.assert_allclose(results, [(X / 1024 + 16 + 1 / 256) * n for n in range(3)], 1e-6)
    assert native(report) == ["<lambda>"] * 3


def test_a_dropped_function_frees_its_code(report):
    before = set(executables._SITES)
    function = jax.jit(lambda x: decay(x))
    function(X).block_until_ready()
    (site,) = (weakref.ref(x) for key, x in executables._SITES.items() if key not in before)
    del function
    gc.collect()
    jax.device_put(X).block_until_ready()  # JAX drops Python objects at its next call
    assert site() is None


def test_a_stored_executable_is_xlas(report):
    compiled = jax.jit(decay).lower(X).compile()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    exported = jax.export.deserialize(jax.export.export(jax.jit(decay))(X).serialize())
    np.testing.assert_allclose(loaded(X), compiled(X), 1e-6)
    assert_same(exported.call(X), compiled(X))
    target = 'custom_call_target="tensorweld"'
    assert target in compiled.as_text() and target not in loaded.as_text()


@pytest.mark.parametrize("jit", [jax.jit, tw.jit], ids=["enable", "jit"])
def test_cost_and_memory_are_those_of_the_native_code(report, jit):
    def function(x):
        return lax.fori_loop(0, 5, lambda _, y: (y @ x).T @ x, x)

    x = np.ones((64, 64), np.float32)
    compiled = jit(function).lower(x).compile()
    costs, memory = compiled.cost_analysis(), compiled.memory_analysis()
    assert costs["flops"] == 5 * 2 * 2 * 64**3 and costs["bytes accessed"] >= 10 * x.nbytes
    stats = tw.compile(tw.parse(jax.jit(function).lower(x).as_text())).stats
    assert memory.temp_size_in_bytes == stats.temp_bytes >= x.nbytes
    assert memory.argument_size_in_bytes == memory.output_size_in_bytes == x.nbytes


def test_small_programs_load_from_the_disk_cache(monkeypatch):
    def shifted(by):
        return jax.jit(lambda x: x + by)(X)

    with tw.enable() as report:
        shifted(1)
        np.testing.assert_array_equal(shifted(2), X + 2)
        monkeypatch.setattr(compiler, "backend_compile_and_load", None)
        np.testing.assert_array_equal(shifted(1), X + 1)
    assert len(report.programs) == 3 and not native(report)


@pytest.mark.parametrize("jit", [jax.jit, tw.jit], ids=["enable", "jit"])
def test_a_compiled_function_is_dispatched_in_cpp(report, jit, monkeypatch):
    compiled = jit(decay).lower(X).compile()
    expected = compiled(X)
    monkeypatch.setattr(pxla.ExecuteReplicated, "__call__", None)
    assert_same(compiled(X), expected)


def test_the_variable_reaches_an_unchanged_script(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_ENABLE", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    output = run_script(f"""
        import os, sys, warnings, jax, numpy as np
        warnings.simplefilter("error")
        jax.config.update("jax_compilation_cache_dir", folder := {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        x = jax.numpy.sin(np.zeros(4, "f"))
        print("tensorweld.compiler.cache" in sys.modules)
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda i, x: x + i, x))
        mesh = jax.make_mesh((2,), ("x",))
        for place in *jax.devices(), jax.NamedSharding(mesh, jax.P("x")):
            y, stored = jax.device_put(x, place), len(os.listdir(folder))
            total, text = np.asarray(loop(y)).sum(), loop.lower(y).compile().as_text()
            print('target="tensorweld"' in text, total, len(os.listdir(folder)) > stored)
        """)
    assert output.splitlines() == ["False", "True 12.0 False", "True 12.0 False", "False 12.0 True"]


def test_without_the_variable_jax_loads_none_of_tensorweld(monkeypatch):
    monkeypatch.delenv("TENSORWELD_ENABLE", raising=False)
    output = run_script("""
        import sys, jax
        jax.devices()
        print([name for name in sys.modules if "tensorweld" in name])
        """)
    assert output.strip() == "['jax_plugins.tensorweld']"
