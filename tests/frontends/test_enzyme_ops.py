"""The ops that Reactant writes among StableHLO's."""

import numpy as np
import pytest

import tensorweld as tw

X = np.arange(12, dtype=np.float32).reshape(3, 4)
T = "tensor<3x4xf32>"

HALOS = f"""func.func @main(%x: {T}) -> ({T}, {T}, tensor<3x7xf32>, tensor<5x4xf32>) {{
  %a = "enzymexla.rotate"(%x) <{{amount = 1 : si32, dimension = 1 : si32}}> : ({T}) -> {T}
  %b = "enzymexla.rotate"(%x) {{amount = -1 : i32, dimension = 0 : i32}} : ({T}) -> {T}
  %c = "enzymexla.wrap"(%x) <{{dimension = 1 : i64, lhs = 2 : i64, rhs = 1 : i64}}>
    : ({T}) -> tensor<3x7xf32>
  %d = "enzymexla.extend"(%x) <{{dimension = 0 : i64, lhs = 0 : i64, rhs = 2 : i64}}>
    : ({T}) -> tensor<5x4xf32>
  return %a, %b, %c, %d : {T}, {T}, tensor<3x7xf32>, tensor<5x4xf32>
}}"""

BATCHES = f"""module @"reactant_f!" {{
  func.func private @"*_scalar"(%a: tensor<f32>, %b: tensor<f32>) -> (tensor<f32>, tensor<f32>) {{
    %one = stablehlo.constant dense<1.0> : tensor<f32>
    %p = stablehlo.multiply %a, %b : tensor<f32>
    return %p, %one : tensor<f32>, tensor<f32>
  }}
  func.func private @halve(%row: tensor<4xf32>) -> tensor<4xf32> {{
    %r = stablehlo.while(%v = %row) : tensor<4xf32> cond {{
      %last = stablehlo.slice %v [3:4] : (tensor<4xf32>) -> tensor<1xf32>
      %s = stablehlo.reshape %last : (tensor<1xf32>) -> tensor<f32>
      %two = stablehlo.constant dense<2.0> : tensor<f32>
      %more = stablehlo.compare GT, %s, %two : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    }} do {{
      %half = stablehlo.constant dense<0.5> : tensor<4xf32>
      %next = stablehlo.multiply %v, %half : tensor<4xf32>
      stablehlo.return %next : tensor<4xf32>
    }}
    return %r : tensor<4xf32>
  }}
  func.func @f(%x: {T}) -> ({T}, {T}, {T}) {{
    // enzyme.autodiff @f(%x) was here
    %p:2 = enzyme.batch @"*_scalar"(%x, %x) {{batch_shape = array<i64: 3, 4>}}
      : ({T}, {T}) -> ({T}, {T})
    %h = "enzyme.batch"(%x) <{{batch_shape = array<i64: 3>, fn = @halve}}> : ({T}) -> {T}
    return %p#0, %p#1, %h : {T}, {T}, {T}
  }}
}}"""


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            HALOS,
            [X[:, [1, 2, 3, 0]], X[[2, 0, 1]], X[:, [2, 3, 0, 1, 2, 3, 0]], X[[0, 1, 2, 1, 2]]],
        ),
        (BATCHES, [X * X, X * 0 + 1, X / [[2], [4], [8]]]),
    ],
    ids=["halos", "batches"],
)
def test_they_run_and_are_optimized_to_plain_stablehlo(text, wanted):
    better = str(tw.optimize(tw.parse(text)))
    assert "enzyme" not in better
    for source in text, better:
        for got, want in zip(tw.compile(tw.parse(source), "reference")(X), wanted, strict=True):
            np.testing.assert_array_equal(got, want)


def test_a_batch_of_the_wrong_shape_is_named():
    with pytest.raises(tw.ShapeError, match=r":23:.*@\*_scalar takes 2 operands .* \[4, 3\]"):
        tw.compile(tw.parse(BATCHES.replace("i64: 3, 4", "i64: 4, 3")))


@pytest.mark.parametrize("op", ["enzyme.autodiff @main(%x)", '"enzyme.fwddiff"(%x) <{fn = @main}>'])
def test_differentiation_is_refused_by_name(op):
    text = f"""func.func @main(%x: {T}) -> {T} {{
      %y = {op} {{activity = [#enzyme<activity enzyme_active>]}} : ({T}) -> {T}
      %z = stablehlo.abs %y : {T}
      return %z : {T} }}"""
    with pytest.raises(tw.UnsupportedError, match=r":2.*enzyme.(auto|fwd)diff is not supported"):
        tw.compile(tw.parse(text))
