"""Dynamic dimensions, which each call fixes, and bounded ones, which data sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import tensorweld as tw
from support.stablehlo_text import assert_gives, main, numbers, on_both_targets, one_op, run

f32 = np.float32

FUNCTIONS = {
    "views": lambda x: jnp.concatenate(
        [x.reshape(-1), x[1:, ::2].T.ravel(), jnp.arange(len(x[0]))]
    ),
    "mean": lambda x: jax.nn.softmax(x) @ x.T - x.mean(),
    "pad": lambda x: jnp.pad(x, ((x.shape[0], 1), (0, 2))),
    "gather": lambda x: x.T[jnp.argsort(x[0])],
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total * x.shape[0]), x[0], x)[1],
    "loop": lambda x: lax.fori_loop(0, x.shape[0], lambda i, y: y + jnp.ones_like(x) * x[i], x),
    "slice at data": lambda x: lax.dynamic_slice(x, (0, x[0].argmin()), (x.shape[0], 1)),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "top_k": lambda x: lax.top_k(x.T, x.shape[0] - 1)[0],
    "approx_max_k": lambda x: lax.approx_max_k(x.T, x.shape[0] - 1)[1],
    "pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), "SAME"),
    "convolution": lambda x: lax.conv(x.T[None], jnp.ones((1, 3, 3), f32), (2,), "SAME"),
    "chlo": lambda x: jnp.arctan(x) + lax.erf(x / 9),
    "random": lambda x: jax.random.uniform(jax.random.key(0), x.shape, f32),
    "lapack": lambda x: jnp.linalg.cholesky(x @ x.T + 1000 * jnp.eye(x.shape[0], dtype=f32)),
}


def exported(function, *shapes):
    scope = export.SymbolicScope(["n >= 2"])
    specs = [jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), f32) for s in shapes]
    return tw.parse(export.export(jax.jit(function))(*specs).mlir_module_serialized)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_polymorphic_export_runs_at_each_shape(name):
    executable = tw.compile(exported(FUNCTIONS[name], "n, 3"), "reference")
    for x in (numbers(2, 3), numbers(5, 3)):
        np.testing.assert_allclose(executable(x)[0], jax.jit(FUNCTIONS[name])(x), 1e-5, 1e-5)


def test_shape_assertions_give_their_own_message():
    executable = tw.compile(exported(jnp.add, "n", "n"), "reference")
    with pytest.raises(tw.ArgumentError, match=r"args\[1\].shape\[0\] \(= 4\)"):
        executable(numbers(3), numbers(4))


@on_both_targets
def test_dynamic_dimensions_must_fit_each_other(target):
    executable = tw.compile(tw.parse(one_op("add", "f32[?] f32[?]", "f32[?]")), target)
    with pytest.raises(tw.ArgumentError, match="no stats until"):
        _ = executable.stats
    for size in (3, 0, 70):
        np.testing.assert_array_equal(
            executable(numbers(size), numbers(size))[0], 2 * numbers(size)
        )
    with pytest.raises(tw.ArgumentError, match=r"<input>:2:\d+: Add\(f32\[3\], f32\[4\]\)"):
        executable(numbers(3), numbers(4))


def test_a_declared_extent_is_checked():
    with pytest.raises(tw.ArgumentError, match=r"yields f32\[4\], but is declared as f32\[3\]"):
        run(one_op("negate", "f32[?]", "f32[3]"), numbers(4))


def test_a_graph_needs_the_dynamic_sizes():
    with pytest.raises(tw.ArgumentError, match=r"dynamic shape f32\[\?\]"):
        tw.parse(one_op("negate", "f32[?]", "f32[?]")).graph()


def test_a_shape_that_depends_on_data_is_refused():
    with pytest.raises(tw.UnsupportedError, match=r"dynamic_iota .* shape does not depend on data"):
        run(one_op("dynamic_iota", "i64[1]", "i32[?]", "iota_dimension = 0"), [3])


def test_a_bounded_parameter_takes_any_size_up_to_its_bound():
    text = one_op("negate", "f32[<=4]", "f32[<=4]")
    assert_gives(text, [numbers(3)], [-numbers(3)], "reference")
    with pytest.raises(tw.ArgumentError, match=r"must be f32\[<=4\], not f32\[5\]"):
        run(text, numbers(5))


SET_SIZE = "%b = stablehlo.set_dimension_size %x, %n, dim = 0 : (f32[4,2], i32[]) -> f32[<=4,2]\n"


@on_both_targets
def test_elements_past_a_run_time_size_do_not_count(target):
    body = f"""{SET_SIZE}
      %one = stablehlo.constant dense<1.0> : f32[]
      %a = stablehlo.add %b, %b : f32[<=4,2]
      %t = stablehlo.transpose %a, dims = [1, 0] : (f32[<=4,2]) -> f32[2,<=4]
      %sum = stablehlo.reduce(%t init: %one) applies stablehlo.add across dimensions = [1]
        : (f32[2,<=4], f32[]) -> f32[2]
      %dot = stablehlo.dot %t, %b : (f32[2,<=4], f32[<=4,2]) -> f32[2,2]
      %size = stablehlo.get_dimension_size %t, dim = 1 : (f32[2,<=4]) -> i32[]
      return %t, %sum, %dot, %size : f32[2,<=4], f32[2], f32[2,2], i32[]"""
    text = main("%x: f32[4,2], %n: i32[]", "f32[2,<=4], f32[2], f32[2,2], i32[]", body)
    executable = tw.compile(tw.parse(text), target)
    for size in (0, 3, 4):
        x = numbers(4, 2)
        x[size:] = np.nan
        live = x[:size]
        expected = 2 * live.T, 2 * live.sum(0) + 1, 2 * live.T @ live, size
        for result, wanted in zip(executable(x, size), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_a_run_time_size_passes_through_a_branch():
    body = f"""{SET_SIZE}
      %r = "stablehlo.case"(%n) ({{ stablehlo.return %b : f32[<=4,2] }}, {{
        %m = stablehlo.negate %b : f32[<=4,2]
        stablehlo.return %m : f32[<=4,2] }}) : (i32[]) -> f32[<=4,2]
      return %r : f32[<=4,2]"""
    x = numbers(4, 2)
    assert_gives(main("%x: f32[4,2], %n: i32[]", "f32[<=4,2]", body), [x, 2], [-x[:2]], "reference")


def test_an_op_that_would_read_past_a_run_time_size_is_refused():
    body = f"{SET_SIZE}%r = stablehlo.reverse %b, dims = [0] : f32[<=4,2]\nreturn %r : f32[<=4,2]"
    with pytest.raises(tw.UnsupportedError, match=r"3:6: stablehlo.reverse .* set at run time"):
        run(main("%x: f32[4,2], %n: i32[]", "f32[<=4,2]", body), numbers(4, 2), 2)
