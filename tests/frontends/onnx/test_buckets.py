"""How often a model with dynamic dimensions is compiled, and what the tools say of them."""

import json

import numpy as np
import pytest

import tensorweld as tw
from support.onnx_text import assert_agrees, assert_same, count_compiles, model
from tensorweld.diagnose.jobs import module_job
from tensorweld.frontends.dynamic import padder
from tensorweld.ir import ops

_RNG = np.random.default_rng(0)
_ENCODER = """(float[batch, length, 8] x) => (float[batch, 8] y) {
  size = Shape<end=2>(x)  eight = Constant<value_ints=[8]>()  rows = Constant<value_ints=[-1, 8]>()
  merged = Reshape(x, rows)  projected = MatMul(merged, w)
  shape = Concat<axis=0>(size, eight)  q = Reshape(projected, shape)
  k = Transpose<perm=[0, 2, 1]>(q)  scores = MatMul(q, k)  p = Softmax(scores)  mixed = MatMul(p, x)
  axes = Constant<value_ints=[1]>()  y = ReduceMean<keepdims=0>(mixed, axes)
}"""
_DECODER = """(float[1, new, 8] x, float[1, old, 8] past)
  => (float[1, new, 8] y, float[1, all, 8] now) {
  now = Concat<axis=1>(past, x)  k = Transpose<perm=[0, 2, 1]>(now)
  scores = MatMul(x, k)  p = Softmax(scores)  y = MatMul(p, now)
}"""
_EXACT = (
    """(float[n, 4, 9] x, float[2, 4, k] w) => (float[n, 2, m] y) { [filter] y = Conv(x, w) }"""
)


def _normal(*shape):
    return _RNG.standard_normal(shape, np.float32) / 2


def _encoder():
    return model(_ENCODER, w=_normal(8, 8))


def test_a_few_compiles_serve_every_batch_and_length(monkeypatch):
    compiles = count_compiles(monkeypatch)
    sizes = [(b, n) for b in (1, 2, 7, 32) for n in (1, 2, 3, 63, 64, 65, 300, 511, 512)]
    assert_agrees(_encoder(), *({"x": _normal(*size, 8)} for size in sizes))
    assert len(compiles) <= 8


def test_a_growing_past_is_compiled_for_once(monkeypatch):
    compiles = count_compiles(monkeypatch)
    session, past = tw.onnx.InferenceSession(model(_DECODER)), _normal(1, 5, 8)
    kept = []
    for _ in range(40):
        x = _normal(1, 1, 8)
        expected = np.concatenate([past, x], 1)
        _, past = session.run(None, {"x": x, "past": past})
        kept.append((past, expected))
    assert len(compiles) == 1
    for now, expected in kept:  # No later call wrote into an earlier result.
        np.testing.assert_array_equal(now, expected, strict=True)


@pytest.mark.parametrize("new", [1, 3])
def test_a_present_that_comes_back_as_a_past_is_not_copied_in(new):
    module = tw.parse(model(_DECODER.replace("[1, ", "[2, ")).SerializeToString())
    _, past = tw.compile(module)(_normal(2, new, 8), _normal(2, 5, 8))
    assert np.shares_memory(module_job(module, _normal(2, new, 8), past).arrays[1], past)


@pytest.mark.parametrize("old", [510, 511, 512])
def test_a_past_grows_across_the_edge_of_its_bucket(old):
    executable, past = tw.compile(tw.parse(model(_DECODER)), checked=True), _normal(1, old, 8)
    arguments = _normal(1, 1, 8), past
    expected = tw.compile(tw.parse(model(_DECODER)), "reference")(*arguments)
    assert_same(list(executable(*arguments)), list(expected))


def test_two_continuations_of_one_past_stay_apart():
    session = tw.onnx.InferenceSession(model(_DECODER))
    _, past = session.run(None, {"x": _normal(1, 1, 8), "past": _normal(1, 5, 8)})
    tokens = _normal(1, 1, 8), _normal(1, 1, 8)
    results = [session.run(None, {"x": x, "past": past})[1] for x in tokens]
    for x, now in zip(tokens, results):
        np.testing.assert_array_equal(now, np.concatenate([past, x], 1), strict=True)


def test_an_op_that_works_at_capacity_gets_a_finer_bucket():
    text = """(float[n, 3000] x, float[m] other) => (float[n, 3] y, int64[n, 3] at, float[m] z) {
      k = Constant<value_ints=[3]>()  y, at = TopK(x, k)  z = Neg(other) }"""
    assert_agrees(model(text), *({"x": _normal(n, 3000), "other": _normal(5)} for n in (3, 8, 9)))
    explanation = tw.explain(
        tw.parse(model(text).SerializeToString()), _normal(9, 3000), _normal(5)
    )
    capacities = [
        line.rpartition("capacity ")[2] for line in json.loads(explanation.json())["dynamic"]
    ]
    assert capacities == ["[16, 3000]", "[512]"]


def test_explain_names_the_op_that_needs_an_exact_size():
    module = tw.parse(model(_EXACT).SerializeToString())
    explanation = tw.explain(module, _normal(5, 4, 9), _normal(2, 4, 3))
    padding, exact = json.loads(explanation.json())["dynamic"]
    assert padding.startswith("x is padded from [5, 4, 9] to the capacity")
    assert exact.startswith("k is specialized by")
    assert "filter" in exact
    assert "exact kernel" in explanation.text(width=200)
    assert "exact kernel" in explanation.html()


@pytest.mark.parametrize("checked", [False, True])
def test_verify_passes_on_padded_code(checked):
    assert tw.verify(tw.parse(_encoder().SerializeToString()), _normal(3, 20, 8), checked=checked)


def test_verify_blames_padding_that_reaches_a_result(monkeypatch):
    def unmasked(op, pad):
        return op.with_operands(map(pad, op.operands))

    module = tw.parse(_encoder().SerializeToString())
    tw.compile(module)(_normal(2, 2, 8))  # It loads the rules.
    monkeypatch.setitem(padder.RULES, ops.Dot, unmasked)
    verification = tw.verify(module, _normal(3, 20, 8), checked=True, bisect=True)
    assert not verification
    assert "padding" in verification.culprit.description
