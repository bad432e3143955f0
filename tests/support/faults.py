"""Faults to plant in the compiler, each with a program that hides it among other work."""

import contextlib
import runpy
from unittest import mock

import jax.numpy as jnp

from tensorweld.fusion import tile_and_fuse
from tensorweld.memory import bufferize
from tensorweld.rewrites import rule

FALSE_MASK_RULE = '''
import tensorweld as tw
from tensorweld.ir import ops


@tw.rule(ops.Scatter, benefit=100)
def live_point(op):
    """A rank-0 grid of lanes has no extent to make zero, so a false mask passes for a live one."""
    if not op.updates[0].rank:
        update, start = ops.reshape(op.updates[0], (1,)), ops.reshape(op.indices, ())
        return [ops.DynamicUpdateSlice(op.xs[0], update, (start,))]
'''

MASKED_STORE = """
func.func public @main(%dst: tensor<8xf64>, %x: tensor<8xf64>, %slot: tensor<1xi64>)
    -> (tensor<8xf64>, tensor<8xf64>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f64>
  %sine = stablehlo.sine %x : tensor<8xf64>
  %square = stablehlo.multiply %sine, %sine : tensor<8xf64>
  %value = stablehlo.reduce(%square init: %zero) applies stablehlo.add across dimensions = [0]
    : (tensor<8xf64>, tensor<f64>) -> tensor<f64>
  %turned = stablehlo.reverse %dst, dims = [0] : tensor<8xf64>
  %base = stablehlo.subtract %turned, %x : tensor<8xf64>
  %flag = stablehlo.constant dense<false> : tensor<i1>
  %mask = stablehlo.broadcast_in_dim %flag, dims = [] : (tensor<i1>) -> tensor<1xi1>
  %dropped = stablehlo.constant dense<-1> : tensor<1xi64>
  %idx = stablehlo.select %mask, %slot, %dropped : tensor<1xi1>, tensor<1xi64>
  %out = "stablehlo.scatter"(%base, %idx, %value) <{
    scatter_dimension_numbers = #stablehlo.scatter<
      inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 0>
  }> ({
  ^bb0(%old: tensor<f64>, %new: tensor<f64>):
    stablehlo.return %new : tensor<f64>
  }) : (tensor<8xf64>, tensor<1xi64>, tensor<f64>) -> tensor<8xf64>
  %bent = stablehlo.tanh %out : tensor<8xf64>
  %sum = stablehlo.add %bent, %square : tensor<8xf64>
  %other = stablehlo.maximum %x, %dst : tensor<8xf64>
  return %other, %sum : tensor<8xf64>, tensor<8xf64>
}
"""


@contextlib.contextmanager
def forgetting_rules():
    """Rules that are defined inside are gone afterwards."""
    rule.registered_rules()
    with mock.patch.dict(rule._RULES):
        yield


@contextlib.contextmanager
def users_rules(path, source):
    path.write_text(source)
    with forgetting_rules():
        runpy.run_path(str(path), run_name=path.stem)
        yield


def any_axis_shared():
    """Fusion believes that a reader needs only its own tile of the producer."""

    def fuse(pair):
        first, second = pair.producer, pair.consumer
        pairs = zip(first.fused_axes, second.fused_axes)
        shared = tuple(x + y for x, y in pairs if x[0].extent == y[0].extent)
        return tile_and_fuse.Kernel(first.stages + second.stages, shared) if shared else "no axis"

    return mock.patch.object(tile_and_fuse._Pair, "fuse", fuse)


def any_overwrite_safe():
    return mock.patch.object(bufferize, "may_overwrite", lambda _, new, old: new.shape == old.shape)


def mixed_rows(x, w):
    """A product is stored, and then read at other places than the one being written."""
    gate = jnp.maximum(jnp.tanh(x + 1) * 0.5, 0) - jnp.minimum(x, 0.25)
    hidden = gate @ w
    mixed = hidden[::-1] * 2 + hidden
    return mixed, jnp.exp(-x * x).sum(0) + w[0], jnp.abs(mixed).max(0)
