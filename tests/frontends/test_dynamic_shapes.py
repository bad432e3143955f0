"""Dynamic dimensions, which each call gives, and bounded ones, which data sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import tensorweld as tw
from support.onnx_text import count_compiles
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


def attention(x):
    heads = x.reshape(*x.shape[:2], 2, 2)
    return jax.nn.dot_product_attention(heads, heads / 2, heads + 1, is_causal=True)


def strided_layers(x):
    kernel = np.float32(numbers(3, 4, 4) / 50)
    x = lax.conv_general_dilated(x, kernel, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")


def recurrent(x):
    def step(state, row):
        return jnp.tanh(state / 2 + row), state.mean(0)

    return lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)


def training_step(x):
    def loss(kernel):
        y = lax.conv(x.reshape(-1, 1, 4), kernel, (1,), "SAME")
        return (lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID") ** 2).mean()

    return jax.grad(loss)(numbers(2, 1, 3) / f32(6))


def scattered_windows(x):
    """The last two windows are partly outside, and so are dropped."""
    starts, axes = (
        jnp.int32([[1], [0], [2], [-1]]),
        lax.ScatterDimensionNumbers((0, 1, 2), (), (1,)),
    )
    blocks = x[:, 1:, :3, None] * jnp.arange(1, 5, dtype=f32)
    return lax.scatter_add(x, starts, blocks, axes, mode="promise_in_bounds"), x.at[1:].mul(x[:-1])


SWEPT = {
    "training step": training_step,
    "scattered windows": scattered_windows,
    "attention": attention,
    "strided layers": strided_layers,
    "scan": recurrent,
    "order": lambda x: (jnp.cumsum(x, 1), jnp.sort(x[..., 0], 1), x.argmax(1), x[:, ::-1]),
    "merge": lambda x: (jnp.arctan(x).reshape(-1, 4) - x.mean((0, 1)), x.swapaxes(1, 2).ravel()),
}


@pytest.mark.parametrize("name", SWEPT)
def test_one_compile_serves_a_bucket_of_an_export(name, monkeypatch):
    compiles = count_compiles(monkeypatch)
    executable = tw.compile(exported(SWEPT[name], "b, n, 4"), checked=True)
    reference = tw.compile(exported(SWEPT[name], "b, n, 4"), "reference")
    calls = [np.sin(numbers(*shape, 4)) for shape in [(3, 9), (2, 64), (64, 10), (5, 63), (7, 12)]]
    results = [executable(x) for x in calls]
    assert len(compiles) == 1
    calls += [np.sin(numbers(*shape, 4)) for shape in [(2, 2), (1, 65)]]
    results += [executable(x) for x in calls[len(results) :]]
    for x, found in zip(calls, results):
        for result, wanted in zip(found, reference(x), strict=True):
            np.testing.assert_allclose(result, wanted, 1e-5, 1e-5, strict=True)


@on_both_targets
def test_shape_assertions_give_their_own_message(target):
    executable = tw.compile(exported(jnp.add, "n", "n"), target)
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


def test_a_dimension_argument_gives_shapes_inside_loops_too(monkeypatch):
    body = """
      %zero = stablehlo.constant dense<0> : i32[]
      %r:2 = stablehlo.while(%i = %zero, %sum = %zero) : i32[], i32[] cond {
        %more = stablehlo.compare LT, %i, %n : (i32[], i32[]) -> i1[]
        stablehlo.return %more : i1[]
      } do {
        %one = stablehlo.constant dense<1> : i32[]
        %shape = stablehlo.reshape %n : (i32[]) -> i32[1]
        %all = stablehlo.dynamic_iota %shape, dim = 0 : (i32[1]) -> i32[?]
        %more = stablehlo.reduce(%all init: %sum) applies stablehlo.add across dimensions = [0]
          : (i32[?], i32[]) -> i32[]
        %next = stablehlo.add %i, %one : i32[]
        stablehlo.return %next, %more : i32[], i32[]
      }
      return %r#1 : i32[]"""
    compiles, module = count_compiles(monkeypatch), tw.parse(main("%n: i32[]", "i32[]", body))
    executable = tw.compile(module, checked=True)
    for n in (0, 1, 2, 7, 64, 65, 512):
        assert executable(n)[0] == n * sum(range(n))
    assert len(compiles) == 3
    with pytest.raises(tw.ArgumentError, match=r"dynamic_iota is given the negative shape \(-3,"):
        executable(-3)
    with pytest.raises(tw.ArgumentError, match=r"@main: its shapes depend on the values of %n"):
        module.graph()


def test_a_bounded_parameter_takes_any_size_up_to_its_bound(monkeypatch):
    text, compiles = one_op("negate", "f32[<=4]", "f32[<=4]"), count_compiles(monkeypatch)
    executable = tw.compile(tw.parse(text))
    for size in (3, 2, 4):
        np.testing.assert_array_equal(executable(numbers(size))[0], -numbers(size))
    assert [graph.main.params[0].shape for graph in compiles] == [(4,)]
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
    for size in (0, 1, 3, 4):
        x = numbers(4, 2)
        x[size:] = np.nan
        live = x[:size]
        expected = 2 * live.T, 2 * live.sum(0) + 1, 2 * live.T @ live, size
        for result, wanted in zip(executable(x, size), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@on_both_targets
def test_branches_may_give_different_sizes(target):
    body = f"""{SET_SIZE}
      %r = "stablehlo.case"(%k) ({{ stablehlo.return %b : f32[<=4,2] }}, {{
        %m = stablehlo.negate %b : f32[<=4,2]
        %c = stablehlo.set_dimension_size %m, %k, dim = 0 : (f32[<=4,2], i32[]) -> f32[<=4,2]
        stablehlo.return %c : f32[<=4,2] }}) : (i32[]) -> f32[<=4,2]
      %s = stablehlo.reverse %r, dims = [0] : f32[<=4,2]
      return %s : f32[<=4,2]"""
    text, x = main("%x: f32[4,2], %n: i32[], %k: i32[]", "f32[<=4,2]", body), numbers(4, 2)
    assert_gives(text, [x, 3, 0], [x[:3][::-1]], target)
    assert_gives(text, [x, 3, 2], [-x[:2][::-1]], target)


@pytest.mark.parametrize("options", [{"target": "reference"}, {"checked": True}])
def test_a_loop_appends_to_a_bounded_carry(options, monkeypatch):
    """Each new element is 1 more than the sum of those before it."""
    body = """
      %zero = stablehlo.constant dense<0> : i32[]
      %none = stablehlo.set_dimension_size %x, %zero, dim = 0 : (f32[6], i32[]) -> f32[<=6]
      %r = stablehlo.while(%list = %none) : f32[<=6] cond {
        %size = stablehlo.get_dimension_size %list, dim = 0 : (f32[<=6]) -> i32[]
        %more = stablehlo.compare LT, %size, %n : (i32[], i32[]) -> i1[]
        stablehlo.return %more : i1[]
      } do {
        %one = stablehlo.constant dense<1> : i32[]
        %start = stablehlo.constant dense<1.0> : f32[]
        %sum = stablehlo.reduce(%list init: %start) applies stablehlo.add across dimensions = [0]
          : (f32[<=6], f32[]) -> f32[]
        %item = stablehlo.reshape %sum : (f32[]) -> f32[1]
        %size = stablehlo.get_dimension_size %list, dim = 0 : (f32[<=6]) -> i32[]
        %next = stablehlo.add %size, %one : i32[]
        %room = stablehlo.set_dimension_size %list, %next, dim = 0 : (f32[<=6], i32[]) -> f32[<=6]
        %new = stablehlo.dynamic_update_slice %room, %item, %size
          : (f32[<=6], f32[1], i32[]) -> f32[<=6]
        stablehlo.return %new : f32[<=6]
      }
      %head = stablehlo.set_dimension_size %x, %n, dim = 0 : (f32[6], i32[]) -> f32[<=6]
      %s = stablehlo.add %r, %head : f32[<=6]
      return %s : f32[<=6]"""
    compiles, x = count_compiles(monkeypatch), numbers(6)
    executable = tw.compile(tw.parse(main("%x: f32[6], %n: i32[]", "f32[<=6]", body)), **options)
    for n in range(7):
        np.testing.assert_array_equal(executable(x, n)[0], x[:n] + 2.0 ** np.arange(n))
    assert len(compiles) == 1
