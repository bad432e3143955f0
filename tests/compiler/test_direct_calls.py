"""A call that is like an earlier one skips binding and guards, and no other call does."""

import numpy as np
import pytest

import tensorweld as tw
from support.onnx_text import model

X = np.arange(40, dtype=np.float32).reshape(10, 4)


def counting_binds(executable, monkeypatch):
    program, calls = executable._program, []
    bind = program.bind
    monkeypatch.setattr(program, "bind", lambda arguments: calls.append(0) or bind(arguments))
    return calls


def test_each_shape_is_bound_once_and_other_layouts_each_time(monkeypatch):
    executable = tw.compile(tw.parse(model("(float[n,4] x) => (y) { y = Neg(x) }")))
    binds = counting_binds(executable, monkeypatch)
    results = [(executable(x)[0], -x) for x in (X[:3], X[3:6], X[:5], X[5:], X[6:9])]
    assert len(binds) == 2
    results += [(executable(x)[0], -x) for x in (X[:6:2], X[1:7:2], np.asfortranarray(X[:3]))]
    assert len(binds) == 5
    for got, wanted in results:
        np.testing.assert_array_equal(got, wanted, strict=True)
    with pytest.raises(tw.ArgumentError, match="must be f32"):
        executable(X[:3].view(np.int32))


def test_a_size_that_comes_from_values_is_read_in_every_call():
    text = "(float[10,4] x, int64[1] s, int64[1] e) => (y) { y = Slice(x, s, e) }"
    executable = tw.compile(tw.parse(model(text)))
    for end in 5, 7, 5:
        np.testing.assert_array_equal(executable(X, np.int64([1]), np.int64([end]))[0], X[1:end])
