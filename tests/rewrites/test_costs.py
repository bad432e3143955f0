from support.rewriting import arg
from tensorweld.ir import ops
from tensorweld.ir.types import F32
from tensorweld.rewrites.costs import cost_of, is_speculable, work


def test_a_contraction_counts_every_term():
    image, kernel = arg("f32[1,3,8]"), arg("f32[5,3,2]")
    dims = ops.ConvDims((0, 1, 2), (0, 1, 2), (0, 1, 2))
    convolution = ops.Convolution(image, kernel, dims, (ops.WindowAxis(2),), F32)
    assert work(convolution) == cost_of([convolution]).work == 5 * 7 * 3 * 2
    assert work(ops.Dot(arg("f32[2,3]"), arg("f32[3,5]"), ops.DotDims((1,), (0,)), F32)) == 30


def test_a_function_outweighs_an_addition_and_a_view_is_free():
    x = arg("f32[4,6]")
    assert work(ops.Transpose(x, (1, 0))) == 0 < work(x + x) < work(ops.Exp(x))


def test_a_loop_counts_every_trip_and_is_speculated_only_if_it_ends():
    x = arg("f32[100]")
    (result,) = ops.fori_loop(7, [x], [], lambda i, xs, _: [-xs[0]])
    assert work(result.op) == 7 * (100 + 1)
    assert is_speculable(result.op)
    open_ended = ops.While.of([arg("f32")], [], lambda y: y < 1, lambda y: [-y])
    assert work(open_ended) > 0
    assert not is_speculable(open_ended)
