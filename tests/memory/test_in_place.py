import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support import native
from support.native import check, graph_of, normal
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.ir.steps import Loop
from tensorweld.memory.buffers import SMALL, Copy

BUFFER = normal(300, 70)
STEPS = np.int32(9)


def bytes_copied_by_a_trip(function, *arrays):
    check(function, *arrays)
    steps = place(graph_of(function, *arrays), Options()).main.all_steps()
    bodies = [step.body for step in steps if isinstance(step, Loop)]
    assert bodies
    sizes = [s.source.nbytes for body in bodies for s in body.all_steps() if isinstance(s, Copy)]
    return sum(size for size in sizes if size > SMALL)


def swap_rows(i, x):
    first, second = x[i], x[3 * i + 1]
    return x.at[i].set(second).at[3 * i + 1].set(first)


@pytest.mark.parametrize(
    "body",
    [
        lambda i, x: x.at[i].set(x[i + 1] * x[0]),
        lambda i, x: x.at[jnp.array([1, 5, 1]) * i].add(x[:3]),
        lambda i, x: x.at[i].set(x.sum(0) / 300),
        swap_rows,
        lambda i, x: lax.cond(i % 2 == 0, lambda: x.at[i].mul(x[1]), lambda: x),
        lambda i, x: lax.fori_loop(0, i, lambda j, y: y.at[i, j].add(y[j, i]), x),
        lambda i, x: jnp.roll(x, 1, axis=0) * 0.5 + x[::-1],
        lambda i, x: x.at[1:-1].set(x[:-2] - x[2:]),
    ],
)
def test_a_loop_never_copies_its_large_carry(body):
    assert bytes_copied_by_a_trip(lambda x, n: lax.fori_loop(0, n, body, x), BUFFER, STEPS) == 0


def test_carries_that_trade_places_swap_pointers():
    def rotate(a, b, c, n):
        return lax.fori_loop(0, n, lambda _, s: (s[1], s[2], s[0][::-1] + s[1]), (a, b, c))

    assert bytes_copied_by_a_trip(rotate, BUFFER, -BUFFER, BUFFER * 2, STEPS) == 0


def test_one_value_given_to_two_carries_is_copied_once():
    def fork(a, b, n):
        return lax.fori_loop(0, n, lambda i, s: (t := s[0].at[i].add(s[1][i + 1]), t), (a, b))

    assert bytes_copied_by_a_trip(fork, BUFFER, -BUFFER, STEPS) <= BUFFER.nbytes


@pytest.mark.parametrize(
    "function",
    [lambda x: jnp.exp(x) + 1, lambda x: x.at[4].set(0), lambda x: x / abs(x).sum(1)[:, None]],
)
def test_a_donated_argument_becomes_the_result(function):
    stats = check(function, BUFFER, donate=[0])
    argument = BUFFER.copy()
    (result,) = native.load(graph_of(function, BUFFER), donate=[0])(argument)
    assert np.shares_memory(result, argument)
    assert stats.copies == 0


def test_a_donated_argument_that_no_result_can_take_is_left_alone():
    argument = BUFFER.copy()
    native.load(graph_of(lambda x: x.at[3].set(1).sum(), BUFFER), donate=[0])(argument)
    np.testing.assert_array_equal(argument, BUFFER)


def test_the_arena_is_reused_as_tensors_die():
    def chain(x):
        for _ in range(8):
            x = jnp.tanh(x)
            x = x[::-1, ::-1] + x
        return x

    assert check(chain, BUFFER).temp_bytes < 3 * BUFFER.nbytes


def test_a_plan_larger_than_the_machine_names_its_largest_tensor():
    text = """func.func @main(%x: tensor<f32>) -> tensor<1000000x1000000xf32> {
      %0 = stablehlo.broadcast_in_dim %x, dims = [] : (tensor<f32>) -> tensor<1000000x1000000xf32>
      return %0 : tensor<1000000x1000000xf32>
    }"""
    with pytest.raises(tw.LimitError, match=r"f32\[1000000, 1000000\].*:2:"):
        tw.compile(tw.parse(text))(np.float32(1))
